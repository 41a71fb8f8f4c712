"""The collective between Spark's workers: raw arrays over a full mesh of channels."""

import os
import struct
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

import numpy as np
import zmq

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.errors import CommunicationError, SparknormError
from sparknorm.spark.platform.remote_errors import error_named
from sparknorm.spark.training import shared_memory
from sparknorm.spark.training.addresses import SETTING
from sparknorm.spark.training.channel import PORTS_SETTING, Channel, host_of, is_closed

# The sender's rank, and whether an error follows instead of numbers. Eight bytes keep the
# numbers aligned.
_HEADER = struct.Struct("<i?3x")
# Falling asleep and waking again takes longer than most waits within a step.
_SECONDS_AWAKE = 0.005
# On a busy host, yielding gives the core away for a whole time slice. Most waits end before this.
_SECONDS_BEFORE_YIELDING = 0.0005
# A worker that has finished closes its inbox while its last message is still on the way.
_SECONDS_FOR_LAST_MESSAGE = 10


class Peers(Collective):
    """One worker's links to all the others, whose inboxes are at `endpoints`, in rank order."""

    def __init__(
        self, rank: int, channel: Channel, endpoints: Sequence[str], timeout: float
    ) -> None:
        super().__init__(rank, len(endpoints))
        self._endpoints = endpoints
        self._timeout = timeout
        self._header = _HEADER.pack(rank, False)
        self._inbox = channel.inbox
        self._early: list[deque[memoryview]] = [deque() for _ in endpoints]
        self._links = {peer: channel.connect(e) for peer, e in enumerate(endpoints) if peer != rank}
        self._closed_at: dict[int, float] = {}
        self._pipes_in: dict[int, shared_memory.MemoryPipe] = {}
        self._pipes_out: dict[int, shared_memory.MemoryPipe] = {}

    def share_memory(self) -> None:
        """From now on, reach peers on this host through memory. Every rank must call this."""
        with ExitStack() as stack:
            outbox = None
            if shared_memory.AVAILABLE:
                outbox = stack.enter_context(closing(shared_memory.Outbox(self.size)))
            address = np.frombuffer(outbox.address.encode() if outbox else b"", np.uint8)
            hosts = [host_of(endpoint) for endpoint in self._endpoints]
            pipes = [
                shared_memory.pipe_from(theirs.tobytes().decode(), self.rank)
                if host == hosts[self.rank]
                else None
                for host, theirs in zip(hosts, self.all_gather(address), strict=True)
            ]
            opened = self.exchange([np.array([pipe is not None]) for pipe in pipes])
            self._pipes_in = {peer: pipe for peer in self._links if (pipe := pipes[peer])}
            if outbox:
                self._pipes_out = {p: outbox.pipe_to(p) for p in self._links if opened[p][0]}

    def _send(self, peer: int, values: Array) -> None:
        if peer in self._pipes_out and self._pipes_out[peer].write(values):
            return
        # Ranks are never more than a round apart, so only a link that is gone refuses a message.
        # The wait for that peer's answer then reports it, or the error that it sent before.
        with suppress(zmq.Again):
            self._links[peer].send(b"".join((self._header, values.data)), zmq.DONTWAIT, copy=False)

    def _receive(self, peer: int) -> bytes | memoryview:
        if (pipe := self._pipes_in.get(peer)) is not None:
            self._watch(pipe, peer)
            if (message := pipe.read()) is not None:
                return message
        started = time.monotonic()
        while not self._early[peer]:
            if not self._listen(min(self._timeout, 1)):
                self._check_on(peer, started)
        return self._early[peer].popleft()

    def _watch(self, pipe: shared_memory.MemoryPipe, peer: int) -> None:
        started = time.monotonic()
        while not pipe.has_message():
            waited = time.monotonic() - started
            if waited < _SECONDS_BEFORE_YIELDING:
                continue
            if waited < _SECONDS_AWAKE:
                os.sched_yield()
            else:
                self._check_on(peer, started)
                self._listen(0.001)  # A peer's error still comes by socket.

    def _listen(self, seconds: float) -> bool:
        """Take one message from the inbox, if one comes in time."""
        self._inbox.rcvtimeo = int(seconds * 1000)
        try:
            message = memoryview(self._inbox.recv(copy=False).buffer)
        except zmq.Again:
            return False
        sender, failed = _HEADER.unpack_from(message)
        body = message[_HEADER.size :]
        if failed:
            raise error_named(*bytes(body).decode().split(" ", 1))
        self._early[sender].append(body)
        return True

    def _check_on(self, peer: int, started: float) -> None:
        """End the wait that began at `started`, if `peer` has gone or has been silent too long."""
        now = time.monotonic()
        if now - started >= self._timeout:
            raise CommunicationError(
                f"worker {self.rank} heard nothing from worker {peer} at {self._endpoints[peer]} "
                f"for {self._timeout:g} s. If it is only slow, raise timeout; if it cannot be "
                f"reached, check {SETTING} on both hosts and open {PORTS_SETTING}"
            )
        if is_closed(self._links[peer]):
            closed_at = self._closed_at.setdefault(peer, now)
            if now - closed_at > _SECONDS_FOR_LAST_MESSAGE:
                raise lost_worker(peer, self.size, self._endpoints[peer])

    def abort(self, error: SparknormError) -> None:
        """Make every peer raise `error` too, so that Spark reports it whoever fails first."""
        message = _HEADER.pack(self.rank, True) + f"{type(error).__name__} {error}".encode()
        for link in self._links.values():
            with suppress(zmq.Again):
                link.send(message, zmq.DONTWAIT)


def lost_worker(rank: int, workers: int, endpoint: str) -> CommunicationError:
    return CommunicationError(f"a worker was lost (worker {rank} of {workers}, at {endpoint})")
