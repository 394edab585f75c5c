"""Pointing at a line of the user's code."""

from __future__ import annotations

import importlib.util
import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from types import FrameType


@cache
def is_users(filename: str) -> bool:
    """Whether a file belongs to neither torch, Shardplan nor Python itself."""
    torch = importlib.util.find_spec("torch")
    folders = [os.path.dirname(os.path.dirname(__file__)), *((torch and torch.submodule_search_locations) or ())]
    python = filename.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in filename
    return not python and not filename.startswith(tuple(folder + os.sep for folder in folders))


def at_line(filename: str, number: int | None) -> str:
    """` at train.py:7 (`model(x)`)`."""
    line = linecache.getline(filename, number or 0).strip()
    return f" at {filename}:{number}" + (f" (`{line}`)" if line else "")


def _innermost(frames: Iterable[tuple[FrameType, int]]) -> str:
    return next((at_line(f.f_code.co_filename, number) for f, number in frames if is_users(f.f_code.co_filename)), "")


def where_raised(error: BaseException) -> str:
    """The innermost line of the user's that `error` passed through."""
    return _innermost(reversed(list(traceback.walk_tb(error.__traceback__))))


def where_running(frame: FrameType | None) -> str:
    """The innermost line of the user's that led to `frame`."""
    return _innermost(traceback.walk_stack(frame)) if frame else ""
