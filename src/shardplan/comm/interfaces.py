"""What gloo needs of the system: an interface that the other machines can reach, and a socket for each rank."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from typing import Any

import psutil

from shardplan.errors import ShardplanError
from shardplan.host.launchers import LOOPBACK

VARIABLE = "GLOO_SOCKET_IFNAME"
_KEY = "shardplan/address of the last rank"
_SOCKETS_A_RANK, _OTHER_FILES = 3, 256
"""One each for the default group, Shardplan's own, and the store on rank 0."""


def routed_interface(store: Any, first_host: str | None, rank: int, size: int) -> str | None:
    """The interface that leads to the other machines, if gloo would choose loopback. Every rank must call this.

    gloo listens where the host's name resolves to, and many systems resolve that to 127.0.1.1.
    """
    if not first_host:
        return None
    own = _address_towards(first_host)
    if rank == size - 1:
        store.set(_KEY, own or LOOPBACK)
    if (
        first_host in (LOOPBACK, "localhost")
        or os.environ.get(VARIABLE)
        or not _is_loopback(_address_towards(socket.gethostname()))
    ):
        return None
    if _is_loopback(own):  # This is the machine of rank 0.
        own = _address_towards(store.get(_KEY).decode())
    names = (name for name, addresses in psutil.net_if_addrs().items() if own in (each.address for each in addresses))
    return None if _is_loopback(own) else next(names, None)


def _address_towards(host: str) -> str | None:
    """To connect a datagram socket sends nothing."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    return None


def _is_loopback(address: str | None) -> bool:
    """gloo also falls back on loopback for a name that does not resolve."""
    return address is None or ipaddress.ip_address(address).is_loopback


@contextlib.contextmanager
def listening_on(interface: str | None) -> Iterator[None]:
    """For the gloo groups that the block makes. torch takes that from a variable alone."""
    if interface is None:
        yield
        return
    os.environ[VARIABLE] = interface
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def allow_sockets_for(ranks: int) -> None:
    """Many systems let a process open 1,024 files, unless it asks for more."""
    if sys.platform == "win32":
        return
    import resource

    needed, (soft, hard) = _SOCKETS_A_RANK * ranks + _OTHER_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= hard < needed:
        raise ShardplanError(
            f"A job of {ranks} ranks needs {needed} open files a rank, but the limit is {hard}. Raise `ulimit -Hn`."
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
