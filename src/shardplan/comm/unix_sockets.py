"""Messages between the ranks of one Linux machine: small ones over Unix sockets, and others in shared memory.

gloo passes each message through a thread of its own on both sides, and when every core is busy, those wait their turn:
a message of a few bytes then takes a millisecond. Here the caller reads and writes the socket itself. For a message in
an `Outbox`, the socket only says where it lies.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import secrets
import select
import socket
import struct
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from shardplan.comm.gloo import GlooGroup
from shardplan.comm.group import Arrival, Wait
from shardplan.comm.outbox import Loan, Outbox

_HEADER = struct.Struct("qqq")
_CREDENTIALS = struct.Struct("iii")
_MOST_MEMBERS = 64
_IN_BUFFER = 8
"""How many messages fit in a socket's buffer. Fewer are ever under way, so two ranks never both block in a send."""


_SHARED_BYTES, _LEAST_OUTBOX = 1 << 26, 1 << 22
"""A rank's outboxes in one group. Only the pages that messages touch take memory."""
_BY_SOCKET, _BY_GLOO = -1, -2
_SPIN = 5e-4
"""Seconds for which a rank stays awake for a message, as waking takes longer than most are late."""


class Connection:
    def __init__(self, endpoint: socket.socket) -> None:
        self._socket, self._buffer, self._poll = endpoint, bytearray(), select.poll()
        self._poll.register(endpoint, select.POLLIN)
        self.largest = endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // _IN_BUFFER
        """The most bytes in a message that the socket itself carries."""
        self._early: dict[tuple[int, int], bytes | int] = {}
        self.outbox: Outbox
        self._inbox: Outbox

    def share_memory(self, size: int, is_first: bool) -> None:
        """One end makes it, and passes it to the other. It has no name, and goes with the last of them."""
        (file,) = [os.memfd_create("shardplan")] if is_first else socket.recv_fds(self._socket, 1, 1)[1]
        try:
            if is_first:
                os.ftruncate(file, 2 * size)
                socket.send_fds(self._socket, [b"."], [file])
            memory = mmap.mmap(file, 2 * size)
        finally:
            os.close(file)
        self.outbox = Outbox(memory, size * is_first, size, is_sender=True)
        self._inbox = Outbox(memory, size * (not is_first), size, is_sender=False)

    def send(self, tensor: Tensor, tag: int, seconds: float) -> bool:
        """False if it has only said that the message comes by gloo."""
        self._wait_at_most(seconds)
        address, size = _memory(tensor), tensor.nbytes
        if size <= self.largest:
            self._socket.sendall(_HEADER.pack(tag, size, _BY_SOCKET) + ctypes.string_at(address, size))
            return True
        offset = self.outbox.put(tensor)
        self._socket.sendall(_HEADER.pack(tag, size, _BY_GLOO if offset is None else offset))
        return offset is not None

    def receive(self, tensor: Tensor, tag: int, seconds: float) -> Loan | bool:
        """A loan, or else whether it has filled `tensor`."""
        self._wait_at_most(seconds)
        while (wanted := (tag, tensor.nbytes)) not in self._early:
            its_tag, size, offset = _HEADER.unpack(self._read(_HEADER.size))
            self._early[its_tag, size] = self._read(size) if offset == _BY_SOCKET else offset
        if isinstance(message := self._early.pop(wanted), int):
            return message != _BY_GLOO and Loan(self._inbox, message, tensor)
        ctypes.memmove(_memory(tensor), message, tensor.nbytes)
        return True

    def _wait_at_most(self, seconds: float) -> None:
        if seconds != self._socket.gettimeout():  # Setting it is a system call.
            self._socket.settimeout(seconds)

    def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            patience = time.perf_counter() + _SPIN
            while not self._poll.poll(0) and time.perf_counter() < patience:
                os.sched_yield()
            if not (more := self._socket.recv(2 * self.largest)):
                raise ConnectionError("the other rank has closed the connection")
            self._buffer += more
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


class SameMachineGroup(GlooGroup):
    """Messages that are too large for an outbox still go through gloo."""

    def __init__(self, gloo: GlooGroup, connections: Mapping[int, Connection]) -> None:
        super().__init__(gloo.ranks, gloo.ranks[gloo.index], gloo.handle, gloo.watchdog)
        self._connections = connections

    def attach(self, handle: Any) -> None:
        super().attach(handle)
        self._connections = _connect(self)

    def detach(self) -> None:
        super().detach()
        self._connections = {}

    def cut(self) -> None:
        super().cut()
        for connection in self._connections.values():
            connection.cut()

    def _takes(self, member: int, nbytes: int) -> bool:
        return bool(self._connections) and nbytes < self._connections[member].outbox.size // 2

    def new_message(self, member: int, like: Tensor, count: int) -> Tensor:
        if (
            self._takes(member, size := count * like.itemsize)
            and size > (connection := self._connections[member]).largest
        ):
            if (offset := connection.outbox.gap(size)) is not None:
                return connection.outbox.at(offset, count, like.dtype)
        return super().new_message(member, like, count)

    def borrow(self, outgoing: Sequence[Tensor], incoming: Sequence[Tensor], what: str) -> Arrival:
        loans: dict[int, Loan] = {}
        wait = self._post(
            self._of_peers(outgoing), self._of_peers(incoming), what, receive=partial(self.receive, loans=loans)
        )
        return partial(_arrival, wait, incoming, loans)

    def send(self, tensor: Tensor, member: int, tag: int) -> Wait:
        seconds = self.watchdog.seconds
        if self._takes(member, tensor.nbytes) and self._connections[member].send(tensor, tag, seconds):
            return lambda: None
        return super().send(tensor, member, tag)

    def receive(self, tensor: Tensor, member: int, tag: int, loans: dict[int, Loan] | None = None) -> Wait:
        if not self._takes(member, tensor.nbytes):
            return super().receive(tensor, member, tag)
        return partial(self._arrive, self._connections[member], tensor, member, tag, loans)

    def _arrive(
        self, connection: Connection, tensor: Tensor, member: int, tag: int, loans: dict[int, Loan] | None
    ) -> None:
        message = connection.receive(tensor, tag, self.watchdog.seconds)
        if not isinstance(message, Loan):
            if not message:
                super().receive(tensor, member, tag)()
        elif loans is None:
            ctypes.memmove(_memory(tensor), message.entries.data_ptr(), tensor.nbytes)
        else:
            loans[member] = message


@contextlib.contextmanager
def _arrival(wait: Wait, incoming: Sequence[Tensor], loans: dict[int, Loan]) -> Iterator[Sequence[Tensor]]:
    wait()
    yield [loans[member].entries if member in loans else x for member, x in enumerate(incoming)]
    loans.clear()


def with_sockets(gloo: GlooGroup) -> GlooGroup:
    """The same group over sockets, if all its members can reach each other so. All of them must call this."""
    connections = _connect(gloo)
    return SameMachineGroup(gloo, connections) if connections else gloo


def _connect(gloo: GlooGroup) -> dict[int, Connection]:
    index, size, all_gather = gloo.index, gloo.size, partial(gloo.numbers, what="its first collective")
    if not 1 < size <= _MOST_MEMBERS:
        return {}
    room = max(_SHARED_BYTES >> (size - 2).bit_length(), _LEAST_OUTBOX)
    with contextlib.ExitStack() as stack:
        name, connections = 0, {}
        with contextlib.suppress(OSError):
            if sys.platform == "linux":
                # An abstract name leaves no file behind, and is unknown outside this machine's network namespace.
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(_address(chosen := secrets.randbits(62) + 1))
                listener.listen(size)
                listener.setblocking(False)
                name = chosen
        names, pids = zip(*all_gather([name, os.getpid()]), strict=True)
        if not all(names) or len(set(pids)) < size:
            return {}
        with contextlib.suppress(OSError):
            for member in range(index):
                connection = Connection(endpoint := socket.socket(socket.AF_UNIX))
                endpoint.connect(_address(names[member]))
                connection.share_memory(room, is_first=True)
                connections[member] = connection
        all_gather([0])  # After this, every connection is waiting to be accepted.
        with contextlib.suppress(OSError, ValueError):  # The other end may have failed to make the memory.
            while True:
                connection = Connection(endpoint := listener.accept()[0])
                peer = endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if (pid := _CREDENTIALS.unpack(peer)[0]) in pids:  # Any process could connect; only members count.
                    connection.share_memory(room, is_first=False)
                    connections[pids.index(pid)] = connection
    return connections if all(ok for (ok,) in all_gather([len(connections) == size - 1])) else {}


def _memory(tensor: Tensor) -> int:
    if not (address := tensor.data_ptr()) or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError("Only a contiguous tensor with real memory can be sent.")
    return address


def _address(name: int) -> str:
    return f"\0shardplan-{name:x}"
