"""Live progress, from the first worker to the driver. Losing a report never harms the fit."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress

import zmq

from sparknorm.optim.loop import ProgressCallback
from sparknorm.spark.training.addresses import LOOPBACK
from sparknorm.spark.training.channel import Channel, Credentials
from sparknorm.spark.training.meeting import Network


@contextmanager
def listening(network: Network, address: str, callback: ProgressCallback) -> Iterator[str]:
    """On the driver: the endpoint at which reports reach `callback`, on another thread."""
    finished = threading.Event()

    def relay(channel: Channel) -> None:
        while (waiting := channel.inbox.poll(100)) or not finished.is_set():
            if waiting:
                callback(json.loads(channel.inbox.recv()))

    with closing(Channel(network.credentials, address, network.ports)) as channel:
        thread = threading.Thread(target=relay, args=[channel], daemon=True)
        thread.start()
        try:
            yield channel.endpoint
        finally:
            finished.set()
            thread.join()


@contextmanager
def reporting(credentials: Credentials, endpoint: str | None) -> Iterator[ProgressCallback | None]:
    """On a worker: a callback that sends to the driver."""
    if endpoint is None:
        yield None
        return
    with closing(Channel(credentials, LOOPBACK)) as channel:
        link = channel.connect(endpoint)

        def report(record: Mapping[str, float]) -> None:
            with suppress(zmq.Again):
                link.send(json.dumps(record).encode(), zmq.DONTWAIT)

        yield report
