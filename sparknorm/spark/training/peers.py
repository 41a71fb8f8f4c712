"""The collective between Spark's workers: raw arrays over a full mesh of channels."""

import struct
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import zmq

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.errors import CommunicationError, SparknormError
from sparknorm.spark.shipping import error_named
from sparknorm.spark.training.addresses import SETTING
from sparknorm.spark.training.channel import PORTS_SETTING, Channel

# The sender's rank, and whether an error follows instead of numbers. Eight bytes keep the
# numbers aligned.
_HEADER = struct.Struct("<i?3x")


class Peers(Collective):
    def __init__(
        self, rank: int, channel: Channel, endpoints: Sequence[str], timeout: float
    ) -> None:
        super().__init__(rank, len(endpoints))
        self._endpoints = endpoints
        self._timeout = timeout
        self._header = _HEADER.pack(rank, False)
        self._inbox = channel.inbox
        self._inbox.rcvtimeo = int(timeout * 1000)
        self._early: list[deque[memoryview]] = [deque() for _ in endpoints]
        self._links = {peer: channel.connect(e) for peer, e in enumerate(endpoints) if peer != rank}

    def _send(self, peer: int, values: Array) -> None:
        # Ranks are never more than a round apart, so only a link that is gone refuses a message.
        # The wait for that peer's answer then reports it, or the error that it sent before.
        with suppress(zmq.Again):
            self._links[peer].send(b"".join((self._header, values.data)), zmq.DONTWAIT)

    def _receive(self, peer: int) -> memoryview:
        while not self._early[peer]:
            try:
                message = memoryview(self._inbox.recv(copy=False).buffer)
            except zmq.Again:
                raise CommunicationError(
                    f"worker {self.rank} heard nothing from worker {peer} "
                    f"at {self._endpoints[peer]} "
                    f"for {self._timeout:g} s. If it is only slow, raise timeout; if it cannot be "
                    f"reached, check {SETTING} on both hosts and open {PORTS_SETTING}"
                ) from None
            sender, failed = _HEADER.unpack_from(message)
            body = message[_HEADER.size :]
            if failed:
                raise error_named(*bytes(body).decode().split(" ", 1))
            self._early[sender].append(body)
        return self._early[peer].popleft()

    def abort(self, error: SparknormError) -> None:
        """Make every peer raise `error` too, so that Spark reports it whoever fails first."""
        message = _HEADER.pack(self.rank, True) + f"{type(error).__name__} {error}".encode()
        for link in self._links.values():
            with suppress(zmq.Again):
                link.send(message, zmq.DONTWAIT)
