"""The OpenMP runtime that torch's own ops run on."""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import torch


@cache
def parallel_region() -> Any:
    """`GOMP_parallel(function, data, threads, flags)`, or None where torch has another runtime."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function is not None:
        function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return function
