"""The cause of a failure in a line, out of Spark's stack traces."""

import re

from sparknorm.errors import SparknormError

_PYTHON_ERROR = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception)\w*: .+)$", re.M)
_JAVA_CAUSE = re.compile(r"(?:Caused by|^): (?:[\w$]+\.)+([\w$]+: .+)$", re.M)
# The library's messages name arguments, where a command has flags.
_AS_FLAGS = {
    "set handleInvalid to": "give --handle-invalid",
    "set pixel_range": "give --pixel-range",
}


def cause_of(error: BaseException) -> str:
    message = _message(error)
    for words, with_flag in _AS_FLAGS.items():
        message = message.replace(words, with_flag)
    return message


def _message(error: BaseException) -> str:
    if isinstance(error, SparknormError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if type(error).__module__.partition(".")[0] not in ("pyspark", "py4j"):
        return f"{type(error).__name__}: {error} (--verbose shows where)"
    from sparknorm.spark.internals import full_text
    from sparknorm.spark.platform.remote_errors import remote_cause

    if (ours := remote_cause(error)) is not None:
        return str(ours)
    text = full_text(error)
    in_python = _PYTHON_ERROR.findall(text) if "Traceback (most recent" in text else []
    # The innermost cause comes last.
    causes = (
        in_python or _JAVA_CAUSE.findall(text) or text.strip().splitlines()[:1] or [repr(error)]
    )
    return re.sub(r"\s*SQLSTATE: \w+.*", "", causes[-1])[:500] + " (--verbose shows Spark's log)"
