"""Telling a `GradScaler` of an overflow that it has not seen itself."""

from __future__ import annotations

import sys
import traceback

import torch


def report_overflow(found: bool) -> None:
    """Inside an optimizer's step: if a scaler called it, let its next `update` go by `found`.

    A scaler hands the optimizer only a copy of its verdict, and no longer itself, so it is looked for on the stack.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code is torch.amp.GradScaler.step.__code__:
            scaler, optimizer = frame.f_locals["self"], frame.f_locals["optimizer"]
            verdict = torch.full_like(scaler._scale, found)
            scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {verdict.device: verdict}
            return


class HandlesScaling:
    """For an optimizer: a `GradScaler` leaves unscaling and skipping to its `step`."""

    _step_supports_amp_scaling = True
