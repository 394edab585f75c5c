"""The strategies that restrict a search: by name, or as a layout that is written by hand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from shardplan.checks import check_fields, described
from shardplan.layout.mesh import Mesh

Strategy = Literal["auto", "data", "zero", "tensor", "pipeline", "replicate"]
_Ways = Annotated[int, described("a whole number, 1 or more", ge=1)]


@dataclass(frozen=True)
class Fixed:
    """A layout as people write it by hand, for `strategy=`. It lies on `Mesh((pipeline, data, tensor))`.

    The search is left the cuts, which way each weight is split, and what it takes to fit the memory.
    """

    data: _Ways = 1
    """Into how many parts the batch is split."""
    tensor: _Ways = 1
    """Into how many each weight is split, to be used where it lies. These ranks may split a row, but not the batch."""
    pipeline: _Ways = 1
    """The number of stages."""
    zero: Annotated[Literal[0, 1, 3], described("0, 1 or 3")] = 0
    """With 1, weights and optimizer state are also split over the ranks of `data`, and a weight is gathered once a
    step. With 3, it is gathered for each use."""

    def __post_init__(self) -> None:
        check_fields(self, "Fixed's ")

    @property
    def mesh(self) -> Mesh:
        """The one that it lies on."""
        return Mesh((self.pipeline, self.data, self.tensor))


def has_stages(strategy: Strategy | Fixed, mesh: Mesh) -> bool:
    return mesh.shape[0] > 1 and (strategy == "pipeline" or isinstance(strategy, Fixed))


def by_axis(strategy: Strategy | Fixed, mesh: Mesh) -> tuple[Strategy, ...]:
    """What the search may do on each. On the axis of the stages, it splits nothing."""
    if isinstance(strategy, Fixed):
        return "replicate", "zero" if strategy.zero else "data", "tensor"
    if strategy == "pipeline":
        return tuple("auto" if axis else "replicate" for axis in range(mesh.ndim))
    return (strategy,) * mesh.ndim
