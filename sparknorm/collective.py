"""How the shards of one batch share numbers: the only seam between the maths and a network."""

from __future__ import annotations

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise
from typing import TypeVar

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import CommunicationError

T = TypeVar("T")

# Up to here the number of messages costs more than their bytes.
_SHORT_BYTES = 64 << 10
_TIMEOUT_SECONDS = 120.0


def halves(ranks: range) -> tuple[range, range]:
    """The two subtrees of a run of ranks. Of an odd number, the left one has one more."""
    middle = (len(ranks) + 1) // 2
    return ranks[:middle], ranks[middle:]


def _tree_sum(parts: Sequence[Array], ranks: range) -> Array:
    if len(ranks) == 1:
        return parts[ranks[0]]
    left, right = halves(ranks)
    return np.asarray(_tree_sum(parts, left) + _tree_sum(parts, right))


def _levels(rank: int, size: int) -> list[tuple[range, int, bool]]:
    """From the leaves up: whom the rank sends to, whom it hears from, and if it is on the left."""
    levels, ranks = [], range(size)
    while len(ranks) > 1:
        left, right = halves(ranks)
        ranks, others = (left, right) if rank in left else (right, left)
        place = ranks.index(rank)
        levels.append((others[place :: len(ranks)], others[place % len(others)], rank in left))
    return levels[::-1]


class Collective(ABC):
    """One of `size` workers that all make the same calls in the same order.

    Sums go up one binary tree over the ranks (see `halves`), so every worker gets the same bits.
    A transport implements `_send` and `_receive`.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.bytes_sent = 0
        self.rounds = 0
        self._levels = _levels(rank, size)

    @abstractmethod
    def _send(self, peer: int, values: Array) -> None:
        """Queue `values` for `peer` without waiting for it. The caller may then reuse them."""

    @abstractmethod
    def _receive(self, peer: int) -> bytes | memoryview:
        """The next message from `peer`. It may be overwritten once this rank sends again."""

    def exchange(self, outgoing: Sequence[Array]) -> list[Array]:
        """Send the vector `outgoing[r]` to rank r, and return what each rank sent to this one."""
        return [part.copy() for part in self._swapped(outgoing)]

    def _swapped(self, outgoing: Sequence[Array]) -> list[Array]:
        """`exchange`, with results that last only as long as those of `_receive`."""
        peers = [(self.rank + step) % self.size for step in range(1, self.size)]
        for peer in peers:
            self._send(peer, np.ascontiguousarray(outgoing[peer]))
            self.bytes_sent += outgoing[peer].nbytes
        self.rounds += bool(peers)
        incoming = list(outgoing)
        for peer in reversed(peers):
            incoming[peer] = np.frombuffer(self._receive(peer), outgoing[self.rank].dtype)
        return incoming

    def all_gather(self, values: Array) -> list[Array]:
        """Every rank's vector, in rank order. Their lengths may differ."""
        return self.exchange([values] * self.size)

    def combined(self, values: Array, combine: Callable[[Array, Array], Array]) -> Array:
        """`combine(left, right)` of all ranks' vectors, up the tree.

        At each level the two halves swap their results rank for rank, so a rank sends the vector
        once or twice for each doubling of the ranks.
        """
        for receivers, sender, is_left in self._levels:
            for peer in receivers:
                self._send(peer, np.ascontiguousarray(values))
                self.bytes_sent += values.nbytes
            self.rounds += 1
            theirs = np.frombuffer(self._receive(sender), values.dtype)
            values = combine(values, theirs) if is_left else combine(theirs, values)
            if np.may_share_memory(values, theirs):
                values = values.copy()
        return values

    def all_reduce(self, values: Array) -> None:
        """Replace a vector by its sum over all ranks.

        Of a long one, each rank adds up one slice and hands it round, so it sends under twice the
        vector however many ranks there are. The bits are those of `combined`.
        """
        if self.size > 2 and values.nbytes > _SHORT_BYTES:
            edges = [len(values) * rank // self.size for rank in range(self.size + 1)]
            parts = self._swapped([values[start:stop] for start, stop in pairwise(edges)])
            total = _tree_sum(parts, range(self.size))
            np.concatenate(self._swapped([total] * self.size), out=values)
        elif self.size > 1:
            self.combined(values, lambda left, right: np.add(left, right, out=values))


class _InProcess(Collective):
    """Ranks that are threads of one process, or with no arguments a worker that is alone."""

    def __init__(
        self,
        rank: int = 0,
        mailboxes: Sequence[Sequence[queue.SimpleQueue[bytes | None]]] = ((),),
    ) -> None:
        super().__init__(rank, len(mailboxes))
        self._mailboxes = mailboxes

    def _send(self, peer: int, values: Array) -> None:
        self._mailboxes[peer][self.rank].put(values.tobytes())

    def _receive(self, peer: int) -> bytes:
        try:
            message = self._mailboxes[self.rank][peer].get(timeout=_TIMEOUT_SECONDS)
        except queue.Empty:
            raise CommunicationError(f"rank {peer} was silent for {_TIMEOUT_SECONDS} s") from None
        if message is None:
            raise CommunicationError(f"rank {peer} has stopped")
        return message

    def hang_up(self) -> None:
        for mailbox in self._mailboxes:
            mailbox[self.rank].put(None)


ALONE = _InProcess()


def run_on_threads(size: int, work: Callable[[Collective], T]) -> list[T]:
    """Run `work` once for each rank, and return the results or raise the first real error."""
    mailboxes = [[queue.SimpleQueue[bytes | None]() for _ in range(size)] for _ in range(size)]

    def run(rank: int) -> T:
        collective = _InProcess(rank, mailboxes)
        try:
            return work(collective)
        finally:
            collective.hang_up()

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(copy_context().run, run, rank) for rank in range(size)]
    for future in futures:
        error = future.exception()
        if error is not None and not isinstance(error, CommunicationError):
            raise error
    return [future.result() for future in futures]
