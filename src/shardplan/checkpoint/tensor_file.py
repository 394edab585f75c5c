"""safetensors files, written and read in place. The library would copy every tensor first, and gives no checksum."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from shardplan.errors import ShardplanError, printable
from shardplan.layout.rule import TensorSpec

CHUNK_BYTES = 1 << 22
METADATA = "__metadata__"
"""The one name that no tensor can have."""
_MOST_HEADER_BYTES = 100_000_000
CODES = {
    **{
        getattr(torch, f"{kind}{bits}"): f"{kind[0].upper()}{bits}"
        for kind in ("int", "uint")
        for bits in (8, 16, 32, 64)
    },
    **{getattr(torch, f"float{bits}"): f"F{bits}" for bits in (16, 32, 64)},
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.bool: "BOOL",
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}


class Stored(NamedTuple):
    spec: TensorSpec
    offset: int


def as_stored(spec: TensorSpec) -> TensorSpec:
    """The format has no complex128, which is stored as pairs."""
    return TensorSpec((*spec.shape, 2), torch.float64) if spec.dtype == torch.complex128 else spec


def bytes_of(x: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which the caller keeps alive. `numpy()` would forbid resizing it for good."""
    return memoryview((ctypes.c_ubyte * x.nbytes).from_address(x.data_ptr()) if x.numel() else bytearray())


def chunks_of(x: Tensor) -> Iterator[memoryview]:
    """Its bytes in row-major order. Each chunk holds until the next is asked for."""
    if x.nbytes > CHUNK_BYTES:
        rows = CHUNK_BYTES * len(x) // x.nbytes
        for part in x.split(rows) if rows else x:
            yield from chunks_of(part)
    else:
        dense = x.resolve_conj().resolve_neg().contiguous().cpu()
        yield bytes_of(dense)


def checksum(chunks: Iterable[Any]) -> str:
    state = xxhash.xxh3_64()
    for chunk in chunks:
        state.update(chunk)
    return state.hexdigest()


def write(path: Path, specs: Mapping[str, TensorSpec], tensor: Callable[[str], Tensor]) -> str:
    """Write and sync a new file, asking for one tensor at a time. Returns its checksum."""
    names = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # So that each is aligned.
    fields: dict[str, Any] = {METADATA: {"format": "pt"}}
    end = 0
    for name in names:
        spec = as_stored(specs[name])
        start, end = end, end + spec.numel * spec.dtype.itemsize
        fields[name] = {"dtype": CODES[spec.dtype], "shape": spec.shape, "data_offsets": (start, end)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 16)

    def written(file: Any) -> Iterator[Any]:
        data = (chunk for name in names for chunk in chunks_of(tensor(name)))
        for chunk in itertools.chain([len(text).to_bytes(8, "little") + text], data):
            file.write(chunk)
            yield chunk

    with open(path, "xb") as file:
        result = checksum(written(file))
        file.flush()
        os.fsync(file.fileno())
    return result


@contextlib.contextmanager
def opened(path: Path, held: BufferedReader | None = None) -> Iterator[BufferedReader]:
    """The file at its start. One that is `held` open stays so, and can be read even after it has been deleted."""
    if held is None:
        with open(path, "rb") as file:
            yield file
    else:
        held.seek(0)
        yield held


def checksum_of(path: Path, held: BufferedReader | None = None) -> str:
    buffer = memoryview(bytearray(CHUNK_BYTES // 8))  # Small enough to stay in the cache between the two passes.
    with opened(path, held) as file:
        return checksum(buffer[:count] for count in iter(lambda: file.readinto(buffer), 0))


def contents(path: Path, held: BufferedReader | None = None) -> dict[str, Stored]:
    """What a file holds, and where."""
    try:
        with opened(path, held) as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _MOST_HEADER_BYTES):
                raise ValueError("it does not start with a header")
            fields = json.loads(file.read(length))
        found = {}
        for name, each in fields.items():
            if name != METADATA:
                if isinstance(code := each["dtype"], str) and code not in _DTYPES:
                    raise ShardplanError(
                        printable(f"{path} holds {name} as {code}, which can't be read in parts. Save it dequantised.")
                    )
                (start, end), spec = each["data_offsets"], TensorSpec(tuple(each["shape"]), _DTYPES[each["dtype"]])
                if not all(type(x) is int and x >= 0 for x in (start, *spec.shape)) or 8 + length + end > size:
                    raise ValueError(f"{name} lies outside it")
                if end - start != math.prod(spec.shape) * spec.dtype.itemsize:
                    raise ValueError(f"{name} has the wrong size")
                found[name] = Stored(spec, 8 + length + start)
        return found
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        message = f"{path} is not a whole safetensors file ({error}). Save or download it again."
        raise ShardplanError(printable(message)) from None
