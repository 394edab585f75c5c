"""Global tensors: making them, moving them between layouts, and running any op on them as it comes."""

import shardplan.kernels  # noqa: F401  (it registers rules)
from shardplan._torch.subclass import allow_foreach, refuse_as_data, run_flex_attention_with
from shardplan.eager import dispatch, higher_order
from shardplan.eager.global_tensor import GlobalTensor, refuse_plain_holder

GlobalTensor.__torch_dispatch__ = classmethod(dispatch.dispatch)  # type: ignore[assignment,method-assign,arg-type]
allow_foreach(GlobalTensor)
refuse_as_data(GlobalTensor, refuse_plain_holder)
run_flex_attention_with(GlobalTensor, higher_order.run_whole)
