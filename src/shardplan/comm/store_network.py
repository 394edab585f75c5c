"""Small messages of a second thread. They go through the job's store, so they never mix with those of training.

They also get through after the script has destroyed its process group.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardplan.comm.board import BEAT, polling
from shardplan.comm.group import Group, Wait, as_bytes
from shardplan.comm.network import Network
from shardplan.errors import RankLost, ranks_text

_LAST_WAIT = 10.0
"""Seconds for which rank 0, which may keep the store, waits until the others have read its last message."""


class StoreNetwork(Network):
    """For one piece of work, which all ranks do inside `working`. A rank may take any time while it is alive."""

    def __init__(self, store: Any, name: str, rank: int, size: int, timeout: float) -> None:
        super().__init__(rank, size)
        self.timeout, self._name, self._rounds = timeout, name, 0
        self._server, self._store = store, store and store.clone()

    def connect(self, partition: Sequence[tuple[int, ...]], device: torch.device) -> Group:
        return _Everyone(self)

    def _key(self, kind: object, rank: int) -> str:
        return f"shardplan/{self._name}/{kind}/{rank}"

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        done = threading.Event()
        beating = threading.Thread(target=self._beat, args=(done,), name="shardplan signs of life", daemon=True)
        beating.start()
        try:
            yield
        finally:
            done.set()
            beating.join()

    def _beat(self, done: threading.Event) -> None:
        with contextlib.suppress(RuntimeError, OSError):
            while not done.wait(BEAT):
                self._store.add(self._key("alive", self.rank), 1)
            self._store.add(finished := self._key("finished", 0), 1)
            for _ in polling(_LAST_WAIT) if self.rank == 0 else ():
                if self._store.add(finished, 0) == self.size:
                    self._delete_keys()
                    return

    def _delete_keys(self) -> None:
        for rank in range(self.size):
            for kind in ("alive", "finished", self._rounds):
                self._store.delete_key(self._key(kind, rank))

    def swap(self, message: bytes, what: str) -> list[bytes]:
        """Every rank's."""
        self._rounds += 1
        keys = [self._key(self._rounds, rank) for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], message)
            self._wait_for(keys, what)
            self._store.delete_key(self._key(self._rounds - 1, self.rank))
            return self._store.multi_get(keys)
        except (torch.distributed.DistError, OSError) as error:
            raise RankLost(f"Rank {self.rank} has lost the job's store in {what}: {error}") from error

    def _wait_for(self, keys: Sequence[str], what: str) -> None:
        signs: dict[int, int] = {}
        due = time.monotonic() + self.timeout / 2
        for _ in polling(float("inf")):
            if self._store.check(keys):
                return
            if time.monotonic() > due:
                late = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
                now = {rank: self._store.add(self._key("alive", rank), 0) for rank in late}
                if dead := [rank for rank, _ in now.items() & signs.items()]:
                    raise RankLost(f"Rank {self.rank} gave up waiting in {what}: {ranks_text(dead)} died or left.")
                signs, due = now, time.monotonic() + self.timeout / 2


class _Everyone(Group):
    def __init__(self, network: StoreNetwork) -> None:
        super().__init__(range(network.size), network.rank)
        self._network = network

    def exchange(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Wait:
        distinct = {id(x): as_bytes(x).numpy().tobytes() for x in outgoing}  # pickle stores each once.
        messages = self._network.swap(pickle.dumps([distinct[id(x)] for x in outgoing]), what)
        for rank, (message, x) in enumerate(zip(messages, incoming, strict=True)):
            if rank != self.index and x.numel():
                as_bytes(x).copy_(torch.frombuffer(bytearray(pickle.loads(message)[self.index]), dtype=torch.uint8))
        return lambda: None

    def all_reduce(self, tensor: Tensor, what: str) -> Wait:
        tensor.copy_(self.stack(tensor, what).sum(0))
        return lambda: None
