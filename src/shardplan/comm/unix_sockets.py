"""Small messages between the ranks of one Linux machine, over Unix sockets.

gloo passes each message through a thread of its own on both sides, and when every core is busy, those wait their turn:
a message of a few bytes then takes a millisecond. Here the caller reads and writes the socket itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import socket
import struct
import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from shardplan.comm.gloo import GlooGroup
from shardplan.comm.group import Wait

_HEADER = struct.Struct("qq")
_CREDENTIALS = struct.Struct("iii")
_MOST_MEMBERS = 64
_IN_BUFFER = 8
"""How many messages fit in a socket's buffer. Fewer are ever under way, so two ranks never both block in a send."""


class Connection:
    def __init__(self, endpoint: socket.socket) -> None:
        self._socket, self._reader = endpoint, endpoint.makefile("rb")
        self.largest = endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // _IN_BUFFER
        """The most bytes in a message."""
        self._early: dict[tuple[int, int], bytes] = {}

    def send(self, tensor: Tensor, tag: int, seconds: float) -> None:
        self._socket.settimeout(seconds)
        self._socket.sendall(_HEADER.pack(tag, tensor.nbytes) + ctypes.string_at(_memory(tensor), tensor.nbytes))

    def receive(self, tensor: Tensor, tag: int, seconds: float) -> None:
        self._socket.settimeout(seconds)
        while (wanted := (tag, tensor.nbytes)) not in self._early:
            header = _HEADER.unpack(self._read(_HEADER.size))
            self._early[header] = self._read(header[1])
        ctypes.memmove(_memory(tensor), self._early.pop(wanted), tensor.nbytes)

    def _read(self, size: int) -> bytes:
        if len(data := self._reader.read(size)) < size:
            raise ConnectionError("the other rank has closed the connection")
        return data

    def cut(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._reader.close()
        self._socket.close()


class SameMachineGroup(GlooGroup):
    """Messages that are too large for a socket still go through gloo."""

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

    def send(self, tensor: Tensor, member: int, tag: int) -> Wait:
        if not self._connections or tensor.nbytes > self._connections[member].largest:
            return super().send(tensor, member, tag)
        self._connections[member].send(tensor, tag, self.watchdog.limit.total_seconds())
        return lambda: None

    def receive(self, tensor: Tensor, member: int, tag: int) -> Wait:
        if not self._connections or tensor.nbytes > self._connections[member].largest:
            return super().receive(tensor, member, tag)
        return partial(self._connections[member].receive, tensor, tag, self.watchdog.limit.total_seconds())


def with_sockets(gloo: GlooGroup) -> GlooGroup:
    """The same group over sockets, if all its members can reach each other so. All of them must call this."""
    connections = _connect(gloo)
    return SameMachineGroup(gloo, connections) if connections else gloo


def _connect(gloo: GlooGroup) -> dict[int, Connection]:
    index, size, all_gather = gloo.index, gloo.size, partial(gloo.numbers, what="its first collective")
    if not 1 < size <= _MOST_MEMBERS:
        return {}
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
                connections[member] = connection
        all_gather([0])  # After this, every connection is waiting to be accepted.
        with contextlib.suppress(OSError):
            while True:
                connection = Connection(endpoint := listener.accept()[0])
                peer = endpoint.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
                if (pid := _CREDENTIALS.unpack(peer)[0]) in pids:  # Any process could connect; only members count.
                    connections[pids.index(pid)] = connection
    return connections if all(ok for (ok,) in all_gather([len(connections) == size - 1])) else {}


def _memory(tensor: Tensor) -> int:
    if not (address := tensor.data_ptr()) or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError("Only a contiguous tensor with real memory can be sent.")
    return address


def _address(name: int) -> str:
    return f"\0shardplan-{name:x}"
