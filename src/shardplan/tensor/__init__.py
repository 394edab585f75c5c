"""Global tensors: making them, moving them between layouts, and running any op on them as it comes."""

import shardplan.kernels  # noqa: F401  (it registers rules)
from shardplan._torch.subclass import allow_foreach
from shardplan.tensor import dispatch
from shardplan.tensor.global_tensor import GlobalTensor

GlobalTensor.__torch_dispatch__ = classmethod(dispatch.dispatch)  # type: ignore[assignment,method-assign,arg-type]
allow_foreach(GlobalTensor)
