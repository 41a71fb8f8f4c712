"""Showing how a fit goes: on a terminal, in a notebook, in the log and in an MLflow run."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from sparknorm.errors import SparknormWarning
from sparknorm.optim.fitting.loop import MID_EPOCH, ProgressCallback

_log = logging.getLogger("sparknorm")
_SECONDS_FOR_MLFLOW = 10.0


@contextmanager
def reporters(own: ProgressCallback | None) -> Iterator[ProgressCallback | None]:
    """One callback for all who are watching, or None if nobody is.

    A callback of the user's `own` takes the place of the bar and of the log.
    """
    with ExitStack() as stack:
        chosen: list[ProgressCallback] = []
        console = Console(stderr=True)
        # Fits on other threads, as a CrossValidator starts them, would draw over each other.
        is_alone = threading.current_thread() is threading.main_thread()
        if own is not None:
            chosen.append(own)
        elif _log.isEnabledFor(logging.INFO):
            chosen.append(_to_log)
        elif is_alone and (console.is_terminal or console.is_jupyter):
            chosen.append(stack.enter_context(progress_bar(console)))
        # Whoever has an active run has imported MLflow, and the import takes seconds.
        if "mlflow" in sys.modules and (run := sys.modules["mlflow"].active_run()):
            chosen.append(stack.enter_context(_curves_in_mlflow(run.info.run_id)))

        def report(record: Mapping[str, float]) -> None:
            for callback in chosen:
                callback(record)

        yield report if chosen else None


@contextmanager
def progress_bar(console: Console) -> Iterator[ProgressCallback]:
    """A live bar, which goes when the fit ends. It shows nothing in a file."""
    columns = TextColumn("{task.description}"), BarColumn(), TimeRemainingColumn()
    is_watched = console.is_terminal or console.is_jupyter
    with Progress(*columns, console=console, transient=True, disable=not is_watched) as bar:
        task = bar.add_task("reading the rows", total=None)

        def show(record: Mapping[str, float]) -> None:
            steps, total = record["step"], record["total_steps"]
            bar.update(task, description=epoch_line(record), completed=steps, total=total)

        yield show


def epoch_line(record: Mapping[str, float]) -> str:
    line = f"epoch {record['epoch']:.0f}  loss {record['loss']:.4f}"
    line += f"  {record['rows_per_second']:,.0f} rows/s"
    for key in ("validation_loss", "validation_accuracy"):
        line += f"  {key.replace('_', ' ')} {record[key]:.4f}" if key in record else ""
    return line


def _to_log(record: Mapping[str, float]) -> None:
    _log.info(
        "epoch %(epoch)d, step %(step)d of %(total_steps)d: "
        "loss %(loss).4f, %(rows_per_second).0f rows/s",
        record,
    )


@contextmanager
def _curves_in_mlflow(run_id: str) -> Iterator[ProgressCallback]:
    """Log each epoch on a thread, so that a server that fails or hangs does not stop the fit."""
    # None marks the end of the fit.
    epochs: SimpleQueue[Mapping[str, float] | None] = SimpleQueue()
    failure: Future[str | None] = Future()

    def send() -> None:
        try:
            _log_epochs(run_id, epochs)
            failure.set_result(None)
        except Exception as error:
            failure.set_result(str(error))

    def report(record: Mapping[str, float]) -> None:
        if MID_EPOCH not in record:
            epochs.put(dict(record))

    threading.Thread(target=send, daemon=True).start()
    try:
        yield report
    finally:
        epochs.put(None)
        try:
            cause = failure.result(_SECONDS_FOR_MLFLOW)
        except TimeoutError:
            cause = f"its server did not answer within {_SECONDS_FOR_MLFLOW:g} s"
        if cause is not None:
            message = f"the fit went on without logging all its epochs to MLflow: {cause}"
            warnings.warn(message, SparknormWarning, stacklevel=2)


def _log_epochs(run_id: str, epochs: SimpleQueue[Mapping[str, float] | None]) -> None:
    """Send all waiting epochs in one request, so that a slow server does not fall behind."""
    mlflow = sys.modules["mlflow"]
    client = mlflow.MlflowClient()
    while True:
        waiting = [epochs.get()]
        waiting += [epochs.get() for _ in range(epochs.qsize())]
        metrics = [
            mlflow.entities.Metric(name, value, int(1000 * time.time()), int(record["epoch"]))
            for record in filter(None, waiting)
            for name, value in record.items()
            if name not in ("epoch", "total_steps")
        ]
        client.log_batch(run_id, metrics, synchronous=True)
        if waiting[-1] is None:
            return
