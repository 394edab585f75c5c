"""Sizes and times, as people write them."""

from __future__ import annotations

import math
import re

from shardplan.errors import ShardplanError, quoted

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(?:([kmgt])(i?))?(?:b|bytes?)?", re.IGNORECASE)
_MOST_BYTES = 1 << 60


def parse_size(size: object, name: str) -> int:
    """Bytes, from a number or from text such as "24GB" (powers of 1000) or "24 GiB" (powers of 1024)."""
    number = size
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number = float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index((match[2] or " ").lower())
    if isinstance(number, bool) or not isinstance(number, int | float) or not 1 <= number < math.inf:
        raise ShardplanError(
            f'{name} must be a number of bytes, or text such as "24GiB" or "1.5 GB", not {quoted(size)}.'
        )
    if number > _MOST_BYTES:
        raise ShardplanError(f'{name} is {quoted(size)}, but the most is 2^60 bytes. Write a size such as "24GiB".')
    return int(number)


def _unit(size: float) -> tuple[int, str]:
    return (2**30, "GiB") if size >= 2**30 else (2**20, "MiB") if size >= 2**20 else (2**10, "KiB")


def size_text(size: float) -> str:
    unit, name = _unit(size)
    return f"{size / unit:.{2 if size < 10 * unit else 1 if size < 100 * unit else 0}f} {name}"


def size_at_least(size: int) -> str:
    """A short text that `parse_size` reads as `size` or a little more."""
    unit, name = _unit(size)
    return f"{math.ceil(size / unit * 100) / 100:g}{name}"


def time_text(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
