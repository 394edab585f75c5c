"""Partial sums that their owner exchanges by itself, as a compressing optimizer does gradients."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor


class Keeper(Protocol):
    def terms(self) -> list[Tensor]:
        """This rank's terms of the sums."""

    def notice_sending(self, shard: Tensor) -> None:
        """Called when any term of any sum is sent whole."""

    def notice_overwriting(self, shard: Tensor) -> None:
        """Called before any term of any sum is replaced. It may raise."""
