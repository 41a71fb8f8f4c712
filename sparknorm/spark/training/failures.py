"""What it means when the job of a fit fails."""

import re

from sparknorm.errors import CommunicationError, SparknormError, TrainingError
from sparknorm.spark.internals import full_text
from sparknorm.spark.platform.remote_errors import remote_cause
from sparknorm.spark.training.roll_call import TooFewWorkersError

_LOSS = re.compile(
    r"(?:Python worker exited unexpectedly|ExecutorLostFailure|FetchFailed)[^\n]{0,200}"
)
# Of a barrier task Spark names the partition, which is the worker's rank. Of others, the host.
_BARRIER_TASK = re.compile(r"barrier task ResultTask\((?P<stage>\d+), (?P<rank>\d+)\)")
_OTHER_TASK = re.compile(r"Lost task [^\n]*?\((?P<host>\S+) executor (?P<executor>[^)]+)\)")
_SHORTAGE = re.compile(r"(\d+) arrived within .* \(workerWait\)")
_NO_BARRIER = re.compile(r"Barrier execution mode does not (?:support|allow)[^\n.]*")


class BarrierRefusedError(TrainingError):
    """Spark will not run a barrier stage, for a reason that its settings did not show."""


def explained(error: Exception, workers: int) -> SparknormError | None:
    """Our own error for a failed job, or None if Spark's error is the best account of it."""
    if isinstance(error, SparknormError):
        return error
    if (cause := remote_cause(error)) is not None:
        shortage = _SHORTAGE.fullmatch(str(cause))
        return TooFewWorkersError(max(int(shortage[1]), 1), str(cause)) if shortage else cause
    text = full_text(error)
    if refusal := _NO_BARRIER.search(text):
        return BarrierRefusedError(refusal[0])
    if not (loss := _LOSS.search(text)):
        return None
    who = "Spark does not say which"
    if task := _BARRIER_TASK.search(text):
        who = f"worker {task['rank']} of {workers}, in stage {task['stage']}"
    elif task := _OTHER_TASK.search(text):
        who = f"on {task['host']}, executor {task['executor']}"
    lost = CommunicationError(f"a worker was lost ({who}): {loss[0].strip()}")
    lost.__cause__ = error
    return lost
