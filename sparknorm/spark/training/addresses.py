"""Which address a worker listens on and tells its peers."""

import ipaddress
import os
import socket
from collections.abc import Callable, Sequence

from sparknorm.errors import CommunicationError

LOOPBACK = "127.0.0.1"
SETTING = "SPARK_LOCAL_IP"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def resolve(host: str) -> str:
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise CommunicationError(
            f"cannot resolve {host!r} ({error}); set {SETTING} there"
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def route_towards(address: str) -> str:
    """The local address that packets to `address` would leave from. No packet is sent."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def own_address(
    host: str,
    others: Sequence[str],
    resolve: Callable[[str], str] = resolve,
    route_towards: Callable[[str], str] = route_towards,
) -> str:
    """The address at which peers on the `others` can reach this one, which Spark calls `host`.

    Many systems map their own name to loopback, which would send each peer to itself.
    """
    address = resolve(os.environ.get(SETTING) or host)
    if is_loopback(address):
        for other in others:
            if other != host and not is_loopback(remote := resolve(other)):
                return route_towards(remote)
    return address
