"""What a rank has asked of the libraries."""

import contextlib
import ctypes
import itertools
import re
from collections import defaultdict
from typing import NamedTuple

_BYTES = {0: 1, 1: 1, 2: 4, 4: 8, 6: 2, 7: 4, 8: 8, 9: 2}
FLOAT32, BFLOAT16 = 7, 9
"""NCCL's numbers."""
_PRODUCTS = re.compile("matmul|kernel .*(flash|fmha|[gG]emm)")


class Message(NamedTuple):
    call: str
    communicator: str
    size: int
    rank: int
    count: int
    dtype: int
    peer: int
    stream: str
    overlapped: bool
    """Whether a matmul is launched between its start and the wait for it."""

    @property
    def bytes(self):
        return self.count * _BYTES[self.dtype]


class Log:
    def __init__(self):
        self.lines = []

    def kernels(self, pattern=""):
        return [line.split()[2] for line in self.lines if line.startswith("kernel") and re.search(pattern, line)]

    def count(self, kind):
        return sum(line.split()[0] == kind for line in self.lines)

    def stalls(self):
        """The host's waits that leave the GPU with nothing to do. One for an event with matmuls behind it does not."""
        found, products, recorded_after = [], 0, {}
        for before, line in itertools.pairwise(["", *self.lines]):
            kind, *words = line.split()
            products += bool(_PRODUCTS.match(line)) or kind == "replay"
            if kind == "record":
                recorded_after[words[1]] = products
            elif (
                kind == "sync" and recorded_after.get(words[-1], products) == products and "copy" not in before.split()
            ):
                found.append(line)
        return found

    def messages(self):
        found, products, unrecorded, ends = [], 0, defaultdict(list), {}
        for line in self.lines:
            kind, *words = line.split()
            products += bool(_PRODUCTS.match(line))
            if kind == "nccl":
                unrecorded[words[0]].append((len(found), products))
                found.append(Message(*words[1:3], *map(int, words[3:]), words[0], overlapped=False))
            elif kind == "record":
                ends[words[1]] = unrecorded.pop(words[0], [])
            elif kind == "wait":
                for index, before in ends.pop(words[1], []):
                    found[index] = found[index]._replace(overlapped=products > before)
        return found


@contextlib.contextmanager
def logging():
    """For the block, the GPU seems to lag behind: no event has happened until it is waited for."""
    library, log = ctypes.CDLL(None), Log()
    library.fake_end_log.restype = ctypes.c_char_p
    library.fake_start_log()
    try:
        yield log
    finally:
        log.lines = library.fake_end_log().decode().splitlines()


def assert_agree(by_rank):
    """The members of each communicator make the same collectives in one order, and receive what is sent to them."""
    collectives, sent, received = defaultdict(dict), defaultdict(list), defaultdict(list)
    for messages in by_rank:
        for each in messages:
            own = collectives[each.communicator, each.size].setdefault(each.rank, [])
            if each.call == "Send":
                sent[each.communicator, each.rank, each.peer].append(each.bytes)
            elif each.call == "Recv":
                received[each.communicator, each.peer, each.rank].append(each.bytes)
            else:
                own.append((each.call, each.count, each.dtype))
    assert sent == received
    for (_, size), members in collectives.items():
        assert all(members.get(rank, []) == members.get(0, []) for rank in range(size)), members
