"""Barrier tasks finding each other, with the one `allGather` of the job."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pyspark import BarrierTaskContext

from sparknorm.collective import Collective
from sparknorm.errors import CommunicationError, SparknormError, TrainingError
from sparknorm.spark.training.addresses import LOOPBACK, own_address
from sparknorm.spark.training.channel import Channel, Credentials
from sparknorm.spark.training.peers import Peers


@dataclass(frozen=True)
class Network:
    """What the driver tells its workers about reaching each other."""

    credentials: Credentials
    local: bool
    ports: range | None
    timeout: float
    shares_memory: bool


@contextmanager
def meeting(network: Network) -> Iterator[Callable[[], Collective]]:
    """Yield a function that waits for the other workers. An error in the block reaches them all.

    `allGather` polls once a second, so it runs on a thread while the task reads its rows.
    """
    task = BarrierTaskContext.get()
    rank = task.partitionId()
    hosts = [info.address.rpartition(":")[0] for info in task.getTaskInfos()]
    address = LOOPBACK if network.local else own_address(hosts[rank], hosts)
    endpoints: Future[list[str]] = Future()
    joined: list[Peers] = []

    def gather(endpoint: str) -> None:
        try:
            endpoints.set_result(task.allGather(endpoint))
        except Exception as error:
            endpoints.set_exception(error)

    with closing(Channel(network.credentials, address, network.ports)) as channel:
        threading.Thread(target=gather, args=[channel.endpoint], daemon=True).start()

        def join() -> Collective:
            try:
                joined.append(
                    Peers(rank, channel, endpoints.result(network.timeout), network.timeout)
                )
            except TimeoutError:
                raise CommunicationError(
                    f"not all {len(hosts)} workers started within {network.timeout:g} s"
                ) from None
            if network.shares_memory:
                joined[0].share_memory()
            return joined[0]

        try:
            yield join
        except Exception as error:
            cause = reportable(error, rank)
            for peers in joined:
                peers.abort(cause)
            raise cause from (None if cause is error else error)


def reportable(error: Exception, rank: int) -> SparknormError:
    """An error of ours, which the driver recognizes, for whatever a user's layer raised."""
    if isinstance(error, SparknormError):
        return error
    return TrainingError(f"worker {rank} failed: {type(error).__name__}: {error}")
