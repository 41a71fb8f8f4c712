"""Running a job whose tasks must all run at once, and turning its failure into an error of ours."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar

from pyspark.sql import SparkSession

from sparknorm.errors import CommunicationError
from sparknorm.spark.training.background import in_background
from sparknorm.spark.training.failures import explained
from sparknorm.spark.training.meeting import Network
from sparknorm.spark.training.roll_call import RollCall, TooFewWorkersError
from sparknorm.spark.training.roll_call_host import on_an_executor

T = TypeVar("T")


def run_together(
    spark: SparkSession,
    network: Network,
    workers: int,
    worker_wait: float | None,
    action_for: Callable[[Network, bool], Callable[[], T]],
    wait_for: Callable[[Future[Any]], object] = Future.result,
) -> T:
    """The result of a Spark action whose tasks each enter a `meeting`.

    Args:
        worker_wait: None for a barrier stage. Otherwise the tasks are ordinary ones, and this is
            how many seconds the first waits for the others.
        action_for: Builds the action from the tasks' network, and whether it needs a barrier.
        wait_for: Keeps the calling thread busy until the future that it gets is done.
    """
    ended: Future[Future[Any]] = Future()

    def end(first: Future[Any]) -> None:
        with suppress(InvalidStateError):
            ended.set_result(first)

    roll_call = None
    with ExitStack() as stack:
        if worker_wait is None or workers == 1:
            endpoint = None
        elif network.driver_host is None:
            endpoint = stack.enter_context(on_an_executor(spark, network, workers, worker_wait))
        else:
            channel = stack.enter_context(closing(network.driver_channel()))
            roll_call = RollCall(channel, workers, worker_wait, network.timeout)
            stack.enter_context(roll_call.running())
            roll_call.trouble.add_done_callback(end)
            endpoint = channel.endpoint
        network = dataclasses.replace(network, roll_call=endpoint)
        action = action_for(network, workers > 1 and endpoint is None)
        stack.enter_context(in_background(spark, action)).add_done_callback(end)
        wait_for(ended)
    try:
        result: T = ended.result().result()
    except Exception as error:
        if (cause := explained(error, workers)) is None:
            raise
        if roll_call and not roll_call.anyone_arrived and isinstance(cause, CommunicationError):
            raise TooFewWorkersError(1, str(cause)) from None
        raise cause from cause.__cause__
    return result
