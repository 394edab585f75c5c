"""Tensors that have a shape but no data of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

make_wrapper: Any = torch.Tensor._make_wrapper_subclass
"""`make_wrapper(cls, shape, strides, offset, memory_format, dtype, layout, device)`."""

no_torch_function: Any = torch._C._disabled_torch_function_impl

without_torch_function: Any = torch._C.DisableTorchFunctionSubclass

assert_async: Any = torch._assert_async
"""Raises, in its turn among the ops, unless a tensor is true."""


class RefusesStoring:
    """Pickle and `torch.distributed.checkpoint` call `_refuse_storing` when they are given such a tensor."""

    _refuse_storing: Callable[..., Any]

    def __reduce_ex__(self, *args: Any) -> Any:
        return self._refuse_storing()

    __create_write_items__ = __create_chunk_list__ = __get_tensor_shard__ = __reduce_ex__


def sparse_parts(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and the values of a sparse tensor, as they are, even if an index is repeated."""
    return x._indices(), x._values()


def detached_as(cls: type, tensor: torch.Tensor) -> Any:
    """`tensor.detach()`, of class `cls`. It shares the memory and the version counter, but is no view to autograd."""
    return torch.Tensor._make_subclass(cls, tensor)


def set_geometry(wrapper: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> None:
    """Change a wrapper's shape and strides in place, and nothing else about it."""
    with no_dispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            torch.ops.aten.set_.source_Storage_storage_offset(
                wrapper, wrapper.untyped_storage(), offset, shape, strides
            )
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)


def allow_foreach(cls: type) -> None:
    """Let optimizers and gradient clipping pick their foreach forms for tensors of this class."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for types in (for_optimizers, for_clipping):
        if cls not in types:
            types.append(cls)  # type: ignore[arg-type]


def run_flex_attention_with(cls: type, run: Callable[..., Any]) -> None:
    """`run(op, *args, **kwargs)` is to answer its forward and its backward for tensors of this class."""
    from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward

    for op in (flex_attention, flex_attention_backward):
        op.py_impl(cls)(partial(run, op))


_library = torch.library.Library("aten", "IMPL")


def refuse_as_data(cls: type, refuse: Callable[[], object]) -> None:
    """Call `refuse` when a tensor of this class is assigned to a plain one's `data`, which would leave that no memory.

    Only tensors of classes with `__torch_dispatch__` have the key that this is registered for.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def is_compatible(target: torch.Tensor, new: torch.Tensor) -> bool:
        if isinstance(new, cls) and not isinstance(target, cls):
            refuse()
        return op.decompose(target, new)

    _library.impl(op, is_compatible, "PythonTLSSnapshot")


def same_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def storage_at(address: int, size: int, device: torch.device) -> torch.UntypedStorage:
    """For memory that something else owns."""
    return torch._C._construct_storage_from_data_pointer(address, device, size)  # type: ignore[return-value]


def memory_number(x: torch.Tensor) -> int:
    """Equal for tensors that share a storage, even an empty one."""
    return x.untyped_storage()._cdata


def memory_users(x: torch.Tensor) -> int:
    """A number that is higher while more tensors share the memory of `x`."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata)


def has_values(x: torch.Tensor) -> bool:
    """Whether `x` keeps its entries itself, as they are. Wrappers, and fake, meta and quantized tensors, don't."""
    wrapper = torch._C._dispatch_keys(x).has(torch._C.DispatchKey.Python) or torch._is_functional_tensor(x)
    unreadable = x.is_meta or x.is_nested or x.is_quantized or x.is_mkldnn or x._is_zerotensor()
    return not (wrapper or unreadable or torch._C._functorch.is_functorch_wrapped_tensor(x))
