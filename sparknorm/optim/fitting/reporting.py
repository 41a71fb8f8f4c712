"""Showing how a fit goes: on a terminal, in a notebook, in the log and in an MLflow run."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from sparknorm.errors import SparknormWarning
from sparknorm.optim.fitting.loop import MID_EPOCH, ProgressCallback

_log = logging.getLogger("sparknorm")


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
            chosen.append(_CurvesInMlflow(run.info.run_id))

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


class _CurvesInMlflow:
    """Logs each epoch as it ends. A tracking server that fails does not end the fit."""

    def __init__(self, run_id: str) -> None:
        self._run_id: str | None = run_id

    def __call__(self, record: Mapping[str, float]) -> None:
        if self._run_id is None or MID_EPOCH in record:
            return
        mlflow = sys.modules["mlflow"]
        curves = {k: v for k, v in record.items() if k not in ("epoch", "total_steps")}
        try:
            mlflow.log_metrics(curves, step=int(record["epoch"]), run_id=self._run_id)
        except mlflow.MlflowException as error:
            self._run_id = None
            message = f"the fit goes on without logging to MLflow: {error}"
            warnings.warn(message, SparknormWarning, stacklevel=2)
