"""Whether a call may go around the dispatcher."""

import torch


def is_unwatched(x: object) -> bool:
    """Whether `x` is an ordinary tensor, and no mode, transform or tracer waits to see the ops on it."""
    return (
        not torch.compiler.is_dynamo_compiling()
        and type(x) is torch.Tensor
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x))
        and not (torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())
        and not (torch._C._are_functorch_transforms_active() or torch._C._is_tracing())
    )
