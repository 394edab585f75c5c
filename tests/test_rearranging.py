"""Any shard of a function's results, read from its operands' files."""

import pytest
import torch
from safetensors.torch import save_file

from shardplan import Mesh, S
from shardplan.checkpoint.pieces import runs_of
from shardplan.checkpoint.rearranging import rearranged
from shardplan.checkpoint.sources import Computed, are_equal
from shardplan.checkpoint.weights import tensors_in


def write_into(a, b):
    joined = torch.cat([a, b])
    joined[0] += 1
    return joined


READ_IN_PARTS = {
    "stack and cat": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=-2),
    "chunk": lambda a, b: a.chunk(3, dim=1)[1].contiguous(),
    "transpose": lambda a, b: torch.cat([a.T.contiguous(), b.T], 1)[1:, 2:6],
    "unbind": lambda a, b: torch.stack([a, b], 1).unbind(0)[2],
    "narrow to one": lambda a, b: a[1:2, 2:].T,
}
COMPUTED_WHOLE = {
    "interleave": lambda a, b: a.reshape(2, 2, 6).transpose(0, 1).reshape(4, 6),
    "reshape": lambda a, b: a.view(2, 12),
    "step": lambda a, b: a[:, ::2],
    "expand": lambda a, b: a[:1].expand(4, 6),
    "arithmetic": lambda a, b: torch.cat([a, b * 2]),
    "write": write_into,
}


@pytest.fixture
def operands(tmp_path):
    a, b = torch.arange(48.0).view(2, 4, 6)
    save_file({"a": a.clone(), "b": b.half()}, tmp_path / "file")
    stored = tensors_in([tmp_path / "file"])
    return (a, b), (stored["a"], stored["b"])


@pytest.mark.parametrize("name", READ_IN_PARTS | COMPUTED_WHOLE)
def test_each_shard_is_that_of_the_whole_result(operands, name):
    function, (tensors, sources) = (READ_IN_PARTS | COMPUTED_WHOLE)[name], operands
    want = function(*tensors)
    (source,) = rearranged(lambda xs: {"result": function(*xs)}, sources, [torch.float32] * 2).values()
    assert isinstance(source, Computed) == (name in COMPUTED_WHOLE)
    assert torch.equal(source.whole(), want)
    for dim in range(want.ndim):
        for sbp in (S(dim), S(dim, outer=2)) if want.size(dim) % 2 == 0 else (S(dim),):
            for rank in range(3):
                runs = runs_of(source.shape, (sbp,), Mesh(3), (rank,))
                places = torch.tensor([at for run in runs[dim] for at in range(run.start, sum(run))], dtype=torch.int64)
                assert torch.equal(source.part(runs, torch.float32), want.index_select(dim, places))


def test_sources_are_compared_to_their_last_entry(operands, monkeypatch):
    monkeypatch.setattr("shardplan.checkpoint.sources._ENTRIES_AT_ONCE", 18)
    (a, _), (source, _) = operands
    other = Computed(source.shape, a.dtype, lambda: a)
    assert are_equal(source, other, a.dtype)
    a[-1, -1] += 1
    assert not are_equal(source, other, a.dtype)
