"""The link from a fit's first worker to the driver, for what cannot wait for the task's result.

It carries progress, the checkpoints that the driver keeps, and a
trained model that is too large for Spark to collect. The worker asks, and the driver answers all
but the reports. Losing a report never harms the fit.
"""

import json
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import zmq

from sparknorm.errors import CommunicationError
from sparknorm.optim.fitting.checkpoint import CheckpointFiles
from sparknorm.optim.fitting.loop import MID_EPOCH, ProgressCallback
from sparknorm.optim.fitting.settings import History
from sparknorm.spark.training.addresses import LOOPBACK
from sparknorm.spark.training.channel import PORTS_SETTING, Channel, Socket
from sparknorm.spark.training.meeting import Network

_HELLO, _REPORT, _READ, _WRITE, _MODEL = b"hello", b"report", b"read", b"write", b"model"
_POLL_SECONDS = 0.02
_SECONDS_FOR_HELLO = 30
# An encrypted frame is copied as a whole, and has a limit.
_FRAME_BYTES = 64 << 20


class DriverContact(NamedTuple):
    """Where the driver listens, and whether for reports.

    If it can keep the checkpoints at a plain path, `checkpoint_part` is how much of that it has.
    """

    endpoint: str
    wants_reports: bool
    checkpoint_part: str | None


class Listener:
    """The driver's end. It calls `callback` only on the thread that calls its methods.

    That thread holds the user's context, such as the active MLflow run. Another one answers the
    worker, so a slow callback delays no checkpoint. If workers cannot reach the driver, every
    report waits for `catch_up`.
    """

    def __init__(
        self,
        network: Network,
        callback: ProgressCallback | None,
        checkpoints: CheckpointFiles | None,
        checkpoint_part: str | None = None,
    ) -> None:
        self._checkpoint_part = checkpoint_part
        self._callback = callback
        self._checkpoints = checkpoints
        self._channel: Channel | None = None
        self._reports: deque[dict[str, float]] = deque()
        self._latest: Mapping[str, float] = {}
        # The file of the trained model, if it came this way.
        self.model = b""
        if network.driver_host is not None:
            try:
                self._channel = network.driver_channel()
            except CommunicationError:
                # Reports and the model can come with the result, and workers can use a plain path.
                if checkpoints is not None and checkpoint_part is None:
                    raise

    @property
    def contact(self) -> DriverContact | None:
        """What the first worker needs to know, if it can reach the driver."""
        if self._channel is None:
            return None
        return DriverContact(self._channel.endpoint, bool(self._callback), self._checkpoint_part)

    def serve_until(self, outcome: Future[Any]) -> None:
        """Deal with the worker's messages as they come, until the job has ended."""
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            server = pool.submit(self._serve, stop)
            try:
                # A wait with no limit would miss a Ctrl-C that the system gave to another thread.
                while not wait([outcome, server], _POLL_SECONDS, FIRST_COMPLETED).done:
                    self._deliver_reports()
            finally:
                stop.set()
        server.result()
        while self._answer_next(0):
            pass
        self._deliver_reports()

    def _serve(self, stop: threading.Event) -> None:
        if self._channel is None:
            stop.wait()
        while not stop.is_set():
            self._answer_next(_POLL_SECONDS)

    def _answer_next(self, seconds: float) -> bool:
        """Deal with one message, if one comes in time."""
        if self._channel is None or not self._channel.inbox.poll(int(1000 * seconds)):
            return False
        sender, kind, name, *frames = self._channel.inbox.recv_multipart(copy=False)
        content = b"".join(frame.buffer for frame in frames)
        if kind.bytes == _REPORT:
            self._reports.append(json.loads(content))
        else:
            answer = self._answer(kind.bytes, name.bytes.decode(), content)
            self._channel.inbox.send_multipart([sender, b"", *_frames(answer)], copy=False)
        return True

    def _answer(self, kind: bytes, name: str, content: bytes) -> bytes | None:
        if kind == _READ and self._checkpoints is not None:
            return self._checkpoints.read(name)
        if kind == _WRITE and self._checkpoints is not None:
            self._checkpoints.write(name, content)
        elif kind == _MODEL:
            self.model = content
        return None

    def _deliver_reports(self) -> None:
        """Pass on the waiting reports, except those from within an epoch that are out of date."""
        for _ in range(len(self._reports)):
            self._latest = self._reports.popleft()
            is_stale = MID_EPOCH in self._latest and bool(self._reports)
            if self._callback is not None and not is_stale:
                self._callback(dict(self._latest))

    def catch_up(self, history: History) -> None:
        """Report the epochs that ended after the last report that arrived."""
        for record in history:
            if self._callback is not None and record["step"] > self._latest.get("step", 0):
                total = self._latest.get("total_steps", history[-1]["step"])
                self._callback(record | {"total_steps": total})

    def close(self) -> None:
        if self._channel is not None:
            self._channel.close()


class DriverLink:
    """The worker's end. It serves as the fit's `CheckpointFiles` where the driver keeps those."""

    def __init__(self, socket: Socket, driver: DriverContact, timeout: float) -> None:
        self._socket, self.driver, self._timeout = socket, driver, timeout
        self._awaits_answer = False

    @property
    def reporter(self) -> ProgressCallback | None:
        return self._report if self.driver.wants_reports else None

    @cached_property
    def is_answered(self) -> bool:
        try:
            self._greet()
        except CommunicationError:
            return False
        return True

    def _report(self, record: Mapping[str, float]) -> None:
        with suppress(zmq.Again):
            self._socket.send_multipart([_REPORT, b"", json.dumps(record).encode()], zmq.DONTWAIT)

    def read(self, name: str) -> bytes | None:
        self._greet()
        self._send(_READ, name)
        return self._answer(self._timeout)

    def write(self, name: str, content: bytes) -> None:
        """Training goes on while the driver writes, but never gets two checkpoints ahead."""
        self._send(_WRITE, name, content)

    def hand_over(self, model: bytes) -> bool:
        """Send the trained model. The result is False if the driver is out of reach."""
        if not self.is_answered:
            return False
        self._send(_MODEL, "", model)
        self.settle()
        return True

    def settle(self) -> None:
        """Wait until the driver has done what it was last asked."""
        if self._awaits_answer:
            self._answer(self._timeout)

    def _greet(self) -> None:
        """A closed port shows sooner like this than by waiting for a slow file system."""
        self._send(_HELLO)
        self._answer(min(self._timeout, _SECONDS_FOR_HELLO))

    def _send(self, kind: bytes, name: str = "", content: bytes | None = None) -> None:
        self.settle()
        try:
            self._socket.send_multipart([kind, name.encode(), *_frames(content)], copy=False)
        except zmq.Again:
            raise self._silence() from None
        self._awaits_answer = True

    def _answer(self, seconds: float) -> bytes | None:
        self._awaits_answer = False
        if not self._socket.poll(int(1000 * seconds)):
            raise self._silence()
        _, *frames = self._socket.recv_multipart(copy=False)
        return b"".join(frame.buffer for frame in frames) if frames else None

    def _silence(self) -> CommunicationError:
        return CommunicationError(
            f"the driver does not answer at {self.driver.endpoint}; let executors reach a range "
            f"of its ports and name that in {PORTS_SETTING}, or raise timeout if storage is slow"
        )


@contextmanager
def driver_link(network: Network, driver: DriverContact) -> Iterator[DriverLink]:
    """A link to the driver's `Listener`. The block ends once the driver has caught up."""
    with closing(Channel(network.credentials, LOOPBACK)) as channel:
        socket = channel.connect(driver.endpoint, zmq.DEALER)
        socket.sndtimeo = int(1000 * min(network.timeout, _SECONDS_FOR_HELLO))
        link = DriverLink(socket, driver, network.timeout)
        yield link
        link.settle()


def _frames(content: bytes | None) -> list[memoryview]:
    """No frame for None, and at least one for any bytes."""
    if content is None:
        return []
    view = memoryview(content)
    return [view[at : at + _FRAME_BYTES] for at in range(0, len(view) or 1, _FRAME_BYTES)]
