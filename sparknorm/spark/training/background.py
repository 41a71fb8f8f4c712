"""Running a Spark job on another thread, so that the caller can report on it and stop it."""

import uuid
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from pyspark.sql import SparkSession

from sparknorm.errors import SparknormWarning
from sparknorm.spark.internals import cancel_tagged, tagged_thread

T = TypeVar("T")

_SECONDS_BETWEEN_CANCELLATIONS = 0.25


@contextmanager
def in_background(spark: SparkSession, action: Callable[[], T]) -> Iterator[Future[T]]:
    """Start `action`. If the block ends first, as on Ctrl-C, its Spark jobs are cancelled."""
    tag = f"sparknorm-fit-{uuid.uuid4().hex}"
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(action())
        except BaseException as error:
            outcome.set_exception(error)

    tagged_thread(spark, tag, run).start()
    try:
        yield outcome
    finally:
        # A cancellation reaches only the jobs that run at that moment, and the action may still
        # be planning, or be between two jobs.
        while not outcome.done():
            if not cancel_tagged(spark, tag):
                message = "Spark refused to cancel the fit's job; kill it in Spark's web UI"
                warnings.warn(message, SparknormWarning, stacklevel=2)
                break
            wait([outcome], _SECONDS_BETWEEN_CANCELLATIONS)
