"""Live progress, from the first worker to the driver. Losing a report never harms the fit."""

import json
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress
from typing import Any

import zmq

from sparknorm.errors import CommunicationError
from sparknorm.optim.loop import ProgressCallback
from sparknorm.optim.settings import History
from sparknorm.spark.training.addresses import LOOPBACK
from sparknorm.spark.training.channel import Channel, Credentials
from sparknorm.spark.training.meeting import Network

_POLL_MILLISECONDS = 20


class Listener:
    """The driver's end. It calls `callback` only on the thread that calls its methods.

    That thread holds the user's context, such as the active MLflow run. Without an `address` at
    which workers can reach the driver, every report waits for `catch_up`.
    """

    def __init__(
        self, network: Network, address: str | None, callback: ProgressCallback | None
    ) -> None:
        self._callback = callback
        self._channel: Channel | None = None
        self._latest: Mapping[str, float] = {}
        if callback is not None and address is not None:
            with suppress(CommunicationError):
                self._channel = Channel(network.credentials, address, network.ports)

    @property
    def endpoint(self) -> str | None:
        """Where the first worker should send its reports, if anywhere."""
        return None if self._channel is None else self._channel.endpoint

    def relay_until(self, outcome: Future[Any]) -> None:
        """Pass reports on as they come, until the job has ended."""
        if self._channel is None or self._callback is None:
            while not outcome.done():
                # A wait with no limit would miss a Ctrl-C that the system gave to another thread.
                wait([outcome], 0.25)
            return
        inbox = self._channel.inbox
        while (waiting := inbox.poll(_POLL_MILLISECONDS)) or not outcome.done():
            if waiting:
                self._latest = json.loads(inbox.recv())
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


@contextmanager
def reporting(credentials: Credentials, endpoint: str | None) -> Iterator[ProgressCallback | None]:
    """The worker's end: a callback that sends to the `Listener` at `endpoint`, if there is one."""
    if endpoint is None:
        yield None
        return
    with closing(Channel(credentials, LOOPBACK)) as channel:
        link = channel.connect(endpoint)

        def report(record: Mapping[str, float]) -> None:
            with suppress(zmq.Again):
                link.send(json.dumps(record).encode(), zmq.DONTWAIT)

        yield report
