"""Ordinary tasks meeting each other, for a Spark that will not start them together.

Under dynamic allocation there are no barrier stages. Spark then starts each task when it has a
slot, and retries a failed one by itself, though it could never catch up with the others. So a roll
call takes over: it tells the workers of each other once all have arrived, and gives the job up
if they do not arrive in time, or if one fails or disappears. Every task that comes after that
fails with the same error.
"""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import zmq

from sparknorm.errors import CommunicationError, SparknormError, TrainingError
from sparknorm.spark.platform.remote_errors import error_named
from sparknorm.spark.training.channel import PORTS_SETTING, Channel, is_closed
from sparknorm.spark.training.peers import lost_worker

_HERE, _DONE, _FAILED, _GOODBYE = b"here", b"done", b"failed", b"goodbye"
_SECONDS_BETWEEN_PINGS = 0.1
_SECONDS_FOR_GOODBYE = 5


class TooFewWorkersError(TrainingError):
    """The job's tasks could not all meet. It may succeed with `workers` of them."""

    def __init__(self, workers: int, reason: str) -> None:
        super().__init__(reason)
        self.workers = workers


class RollCall:
    """The host's end. `trouble` gets the error with which the job must be given up, if any.

    The wait for `workers` begins when the first arrives, and lasts `worker_wait` seconds.
    """

    def __init__(self, channel: Channel, workers: int, worker_wait: float, timeout: float) -> None:
        self.trouble: Future[None] = Future()
        self.anyone_arrived = False
        self._inbox = channel.inbox
        # Sending to a worker whose connection has closed then raises, which tells that it is gone.
        self._inbox.router_mandatory = True
        self._workers, self._worker_wait, self._timeout = workers, worker_wait, timeout
        # By connection: the rank and endpoint of each worker, and the tasks that came too late.
        self._present: dict[bytes, tuple[int, str]] = {}
        self._latecomers: set[bytes] = set()
        self._has_met = False
        self._deadline: float | None = None
        self._ping = b""
        self._last_visit = time.monotonic()

    @property
    def seconds_empty(self) -> float:
        """For how long no task has been here."""
        return time.monotonic() - self._last_visit

    @property
    def has_succeeded(self) -> bool:
        """Whether the workers have met, and all have finished."""
        return self._has_met and not (self._present or self.trouble.done())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Serve the workers on a thread, which has the channel to itself within the block."""
        stop = threading.Event()
        thread = threading.Thread(target=self._serve, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _serve(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._inbox.poll(int(1000 * _SECONDS_BETWEEN_PINGS))
            try:
                self._call_the_roll()
            except Exception as error:
                if not self.trouble.done():
                    self._ping = json.dumps({"error": _named(error)}).encode()
                    self.trouble.set_exception(error)

    def _call_the_roll(self) -> None:
        # A worker's last word may still be unread when its connection is found closed.
        visitors = [*self._present, *self._latecomers]
        gone = [who for who in visitors if not self._tell(who, self._ping)]
        if visitors:
            self._last_visit = time.monotonic()
        while self._inbox.poll(0):
            self._hear(*self._inbox.recv_multipart())
        for who in gone:
            self._lose(who)
        if not self.trouble.done():
            self._check_progress()

    def _tell(self, who: bytes, message: bytes) -> bool:
        try:
            self._inbox.send_multipart([who, message], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            return bool(error.errno != zmq.EHOSTUNREACH)
        return True

    def _hear(self, who: bytes, kind: bytes, content: bytes) -> None:
        if kind == _HERE:
            self._last_visit = time.monotonic()
            self.anyone_arrived = True
            self._tell(who, self._ping)
            rank, endpoint = json.loads(content)
            if self._has_met:  # A speculative copy, which waits until Spark ends it.
                self._latecomers.add(who)
            else:
                self._present[who] = rank, endpoint
        elif self._present.pop(who, None) is not None:
            self._tell(who, _GOODBYE)
            if kind == _FAILED:
                raise error_named(*json.loads(content))
            self._deadline = self._deadline or time.monotonic() + self._timeout

    def _lose(self, who: bytes) -> None:
        self._latecomers.discard(who)
        if (worker := self._present.pop(who, None)) is not None and self._has_met:
            raise lost_worker(worker[0], self._workers, worker[1])

    def _check_progress(self) -> None:
        is_late = self._deadline is not None and time.monotonic() > self._deadline
        by_rank = {rank: who for who, (rank, _) in self._present.items()}
        if self._has_met:
            if is_late:
                raise CommunicationError("a worker was lost while it handed in its result")
        elif len(by_rank) == self._workers:
            self._latecomers |= self._present.keys() - by_rank.values()
            self._present = {who: self._present[who] for _, who in sorted(by_rank.items())}
            endpoints = [endpoint for _, endpoint in self._present.values()]
            for who in self._present:
                self._tell(who, json.dumps({"endpoints": endpoints}).encode())
            self._has_met, self._deadline = True, None
        elif is_late:
            reason = f"{len(by_rank)} arrived within {self._worker_wait:g} s (workerWait)"
            raise TooFewWorkersError(max(len(by_rank), 1), reason)
        elif by_rank and self._deadline is None:
            self._deadline = time.monotonic() + self._worker_wait


class Attendance:
    """A worker's end. It announces `channel` to the `RollCall` at `host`, and awaits an answer."""

    def __init__(self, channel: Channel, host: str, rank: int, timeout: float) -> None:
        self._host = host
        self._link = channel.connect(host, zmq.DEALER)
        self._link.linger = 0  # Each message waits for its answer.
        self._say(_HERE, [rank, channel.endpoint])
        self._listen(timeout)

    def endpoints(self, timeout: float) -> list[str]:
        """Wait for the other workers. The host bounds that wait, so long as its pings come."""
        endpoints: list[str] = []
        while not endpoints:
            endpoints = self._listen(timeout)
        return endpoints

    def _listen(self, seconds: float) -> list[str]:
        """The endpoints in the host's next message. A ping has none."""
        deadline = time.monotonic() + seconds
        while not self._link.poll(100):
            if time.monotonic() > deadline or is_closed(self._link):
                raise CommunicationError(
                    f"the workers' meeting point does not answer at {self._host}. Unless that host "
                    f"was lost, let executors reach a range of its ports and name that in "
                    f"{PORTS_SETTING}"
                )
        message = json.loads(self._link.recv() or b"{}")
        if "error" in message:
            raise error_named(*message["error"])
        return list(message.get("endpoints", ()))

    def leave(self, error: SparknormError | None) -> None:
        """Say how the task ends, and wait to be heard, since a closed link alone means a loss."""
        self._say(_DONE if error is None else _FAILED, _named(error))
        deadline = time.monotonic() + _SECONDS_FOR_GOODBYE
        while time.monotonic() < deadline and not is_closed(self._link):
            if self._link.poll(100) and self._link.recv() == _GOODBYE:
                return

    def _say(self, kind: bytes, content: object) -> None:
        with suppress(zmq.Again):  # The host has gone.
            self._link.send_multipart([kind, json.dumps(content).encode()], zmq.DONTWAIT)


def _named(error: Exception | None) -> tuple[str, str]:
    """The arguments from which `error_named` makes the error again."""
    return type(error).__name__, str(error)
