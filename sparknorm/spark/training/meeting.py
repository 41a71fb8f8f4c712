"""The tasks of a fit finding each other: at Spark's barrier, or else at a roll call."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass

import zmq
from pyspark import BarrierTaskContext, TaskContext

from sparknorm.collective import Collective
from sparknorm.errors import CommunicationError, SparknormError, TrainingError
from sparknorm.spark.training.addresses import LOOPBACK, own_address, resolve
from sparknorm.spark.training.channel import Channel, Credentials, host_of
from sparknorm.spark.training.peers import Peers
from sparknorm.spark.training.roll_call import Attendance

_SECONDS_FOR_ANSWER = 30
# Where the roll call was lost with an executor, the job ends only when Spark's retries have failed.
_SECONDS_FOR_RETRY = 5


@dataclass(frozen=True)
class Network:
    """What the driver tells its workers about reaching each other.

    `driver_host` is the name by which they reach the driver, if they can, and `driver_binds` the
    address on which it listens. `roll_call` is the endpoint at which ordinary tasks meet. Barrier
    tasks have none.
    """

    credentials: Credentials
    local: bool
    ports: range | None
    timeout: float
    shares_memory: bool
    driver_host: str | None
    driver_binds: str = ""
    roll_call: str | None = None

    def driver_channel(self) -> Channel:
        """A new inbox on the driver, which can answer the workers."""
        assert self.driver_host is not None
        address = resolve(self.driver_binds or self.driver_host)
        return Channel(self.credentials, address, self.ports, zmq.ROUTER, self.driver_host)


@contextmanager
def meeting(network: Network) -> Iterator[Callable[[], Collective]]:
    """Yield a function that waits for the other workers. An error in the block reaches them all."""
    task = TaskContext.get()
    assert task is not None
    rank = task.partitionId()
    joined: list[Peers] = []
    with closing(Channel(network.credentials, _address(network, rank), network.ports)) as channel:
        place: Attendance | _Barrier
        if network.roll_call:
            seconds = _SECONDS_FOR_RETRY if task.attemptNumber() else _SECONDS_FOR_ANSWER
            place = Attendance(channel, network.roll_call, rank, min(seconds, network.timeout))
        else:
            place = _Barrier(channel)

        def join() -> Collective:
            joined.append(Peers(rank, channel, place.endpoints(network.timeout), network.timeout))
            if network.shares_memory:
                joined[0].share_memory()
            return joined[0]

        try:
            yield join
        except Exception as error:
            cause = reportable(error, rank)
            # Any other error before the meeting is Spark cutting off the rows, which is a loss.
            if joined or cause is error:
                place.leave(cause)
            for peers in joined:
                peers.abort(cause)
            raise cause from (None if cause is error else error)
        place.leave(None)


def _address(network: Network, rank: int) -> str:
    if network.local:
        return LOOPBACK
    if network.roll_call:  # Only barrier tasks know their hosts: take the way to the roll call.
        return own_address(LOOPBACK, [host_of(network.roll_call)])
    hosts = [info.address.rpartition(":")[0] for info in BarrierTaskContext.get().getTaskInfos()]
    return own_address(hosts[rank], hosts)


class _Barrier:
    """Spark's `allGather` polls once a second, so it runs on a thread while the task reads."""

    def __init__(self, channel: Channel) -> None:
        self._endpoints: Future[list[str]] = Future()
        arguments = BarrierTaskContext.get(), channel.endpoint
        threading.Thread(target=self._gather, args=arguments, daemon=True).start()

    def _gather(self, task: BarrierTaskContext, endpoint: str) -> None:
        try:
            self._endpoints.set_result(task.allGather(endpoint))
        except Exception as error:
            self._endpoints.set_exception(error)

    def endpoints(self, timeout: float) -> list[str]:
        try:
            return self._endpoints.result(timeout)
        except TimeoutError:
            raise CommunicationError(f"not all workers started within {timeout:g} s") from None

    def leave(self, error: SparknormError | None) -> None:
        """Spark itself ends a barrier stage when one task fails."""


def reportable(error: Exception, rank: int) -> SparknormError:
    """An error of ours, which the driver recognizes, for whatever a user's layer raised."""
    if isinstance(error, SparknormError):
        return error
    return TrainingError(f"worker {rank} failed: {type(error).__name__}: {error}")
