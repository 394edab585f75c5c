"""Running a meta model's own initialisation again, on shards.

`__init__` can't be run again, only the methods that convention names. A NaN shows a tensor that they have not written.
A meta tensor counts the writes to it, which shows a parameter that `__init__` wrote more often than they do.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from shardplan._torch import autograd
from shardplan.adapters.initialisation import initialisers
from shardplan.api.held import tensor_at
from shardplan.errors import ShardplanError, first_few
from shardplan.ir.names import modules_around

_RESETS = ("reset_parameters", "_reset_parameters")
_CONVENTIONS = (*_RESETS, "_init_weights", "init_weights")
_FIX = "in a reset_parameters method of that module or of one around it"


def initialise(model: nn.Module, writes: Mapping[str, int]) -> None:
    """`writes` has the tensors that need values, each with how often it was written while on the meta device."""
    theirs, tensors = initialisers(model), _Tensors(model, writes)
    for name, module in _children_first(model, writes).items():
        if name in theirs:
            theirs[name](module)
    # What transformers has left unset falls to torch's own methods.
    unset = _children_first(model, tensors.unset())
    wanted = {name: m for name, m in _children_first(model, writes).items() if name not in theirs or name in unset}
    for name, module in wanted.items():
        for convention in _RESETS:
            _call(module, convention, times=max(1, _mentions(module, convention)))
        if name not in theirs:
            inside = (m for each, m in wanted.items() if each not in theirs and _is_inside(each, name))
            _call_init_weights(module, inside)
            _call(module, "init_weights", times=_mentions(module, "init_weights"))
    parameters = dict(model.named_parameters())
    ours = [name for name in writes if name in parameters and name.rpartition(".")[0] not in theirs]
    for name, module in _children_first(model, [*tensors.unset(), *tensors.written_less(ours)]).items():
        if name not in theirs and not _mentions(module, "init_weights"):
            _call(module, "init_weights", times=1)

    if names := tensors.unset():
        raise ShardplanError(
            f"The model is on the meta device, and nothing gives {first_few(names, 4)} values. Set them in a "
            'reset_parameters method of their module, or make a buffer with device="cpu", or pass weights=.'
        )
    if names := tensors.written_less(ours):
        raise ShardplanError(
            f"The model is on the meta device, so what its __init__ or the script wrote to {first_few(names, 4)} is "
            f"lost. Make those writes {_FIX}, or pass weights=."
        )
    _check_no_uncounted_writes(model, ours)
    _check_none_replaced(model, {name: writes[name] for name in ours})


class _Tensors:
    """Those that need values, and what has been written to them since."""

    def __init__(self, model: nn.Module, writes: Mapping[str, int]) -> None:
        self._model, self._writes = model, writes
        self._marked: dict[str, tuple[Tensor, int]] = {}
        for name in writes:
            x = tensor_at(model, name)
            x.fill_(torch.nan if x.is_floating_point() or x.is_complex() else 0)
            self._marked[name] = x, autograd.version(x)

    def _written(self, name: str) -> float:
        x, version = self._marked[name]
        return autograd.version(x) - version if tensor_at(self._model, name) is x else torch.inf

    def _is_unset(self, name: str) -> bool:
        x = tensor_at(self._model, name)
        if x.is_floating_point() or x.is_complex():
            return x.is_meta or bool(x.isnan().any().item())
        return not self._written(name)

    def unset(self) -> list[str]:
        return list(filter(self._is_unset, self._writes))

    def written_less(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self._written(name) < self._writes[name]]


def _children_first(model: nn.Module, names: Collection[str]) -> dict[str, nn.Module]:
    """The modules around these tensors, so ordered that a parent has the last word."""
    around = {each for name in names for each in (*modules_around(name), "")}
    found = [(name, module) for name, module in model.named_modules() if name in around]
    return dict(sorted(found, key=lambda item: -item[0].count(".") - bool(item[0])))


def _is_inside(name: str, outer: str) -> bool:
    return not outer or f"{name}.".startswith(f"{outer}.")


def _names_in_init(module: nn.Module) -> list[tuple[str, ...]]:
    """For each class of the module, the attributes and globals that its `__init__` uses."""
    functions = (inspect.unwrap(vars(kind)["__init__"]) for kind in type(module).__mro__ if "__init__" in vars(kind))
    return [function.__code__.co_names for function in functions if inspect.isfunction(function)]


def _mentions(module: nn.Module, convention: str) -> int:
    return sum(convention in names for names in _names_in_init(module))


def _method(module: nn.Module, name: str, *args: object) -> Callable[..., object] | None:
    """If the module's class has it, and it takes these arguments. A wrapper may answer for what it wraps."""
    if not callable(getattr(type(module), name, None)):
        return None
    try:
        inspect.signature(method := getattr(module, name)).bind(*args)
    except TypeError:
        return None
    return method


def _call(module: nn.Module, convention: str, times: int) -> None:
    if method := _method(module, convention):
        for _ in range(times):
            method()


def _call_init_weights(module: nn.Module, inside: Iterable[nn.Module]) -> None:
    """It is meant for `module.apply`, unless it takes no argument."""
    if method := _method(module, "_init_weights", module):
        for each in inside:
            method(each)
    else:
        _call(module, "_init_weights", times=1)


def _check_none_replaced(model: nn.Module, writes: Mapping[str, int]) -> None:
    """One of torch's layers writes to each parameter that it makes. A copy of a layer has no count of that at all."""
    written = {name.rpartition(".")[0] for name, count in writes.items() if count}
    for name in (name for name, count in writes.items() if not count):
        path, _, leaf = name.rpartition(".")
        layer, *owners = (model.get_submodule(each) for each in dict.fromkeys((*modules_around(name), "")))
        if not type(layer).__module__.startswith("torch.nn.") or any(map(_has_convention, owners)):
            continue
        if path in written or any({"Parameter", leaf} <= set(each) for m in owners for each in _names_in_init(m)):
            raise ShardplanError(
                f"The model is on the meta device, so the values of the Parameter that was assigned to {name} are "
                f"lost. Write them {_FIX}, or pass weights=."
            )


def _has_convention(module: nn.Module) -> bool:
    return any(hasattr(type(module), convention) for convention in _CONVENTIONS)


def _check_no_uncounted_writes(model: nn.Module, parameters: Collection[str]) -> None:
    """Writes through `.data` are not counted, and some functions of `nn.init` skip a meta tensor."""
    modules = _children_first(model, parameters)
    for name, module in modules.items():
        owners = (modules[each] for each in (name, *modules_around(name), ""))
        if any(map(_has_convention, owners)):
            continue
        for names in _names_in_init(module):
            writers = [each for each in names if each.endswith("_") and not each.startswith(("_", "requires_grad"))]
            for writer in writers:
                if hasattr(nn.init, writer) or ("data" in names and hasattr(Tensor, writer)):
                    raise ShardplanError(
                        f"The model is on the meta device, so what {type(module).__name__}.__init__ wrote with "
                        f"{writer} is lost. Make those writes {_FIX}, or pass weights=."
                    )
