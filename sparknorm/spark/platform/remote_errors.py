"""Getting an executor's error back to the driver, where Spark delivers it only as text."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import Column
from pyspark.sql import functions as sf

from sparknorm import errors
from sparknorm.spark.internals import END_OF_MESSAGE, full_text

# The second form is the complaint of `shipping.ship`, from an executor that may lack our classes.
_OUR_ERROR = re.compile(
    rf"^[ \t]*(?:sparknorm\.errors\.(\w+)|RuntimeError: sparknorm): (.*?)(?={END_OF_MESSAGE})",
    re.MULTILINE | re.DOTALL,
)
_MISSING_FILE = re.compile(r"FileNotFoundException:? (?:File )?file:(/.+?) does not exist")


def remote_cause(error: BaseException) -> errors.SparknormError | None:
    """Our error for what a task raised, out of the stack traces that Spark wraps it in."""
    text = full_text(error)
    if found := _OUR_ERROR.findall(text):
        name, message = found[-1]
        return error_named(name, message.rstrip())
    # Spark's own advice for this is to refresh the table.
    missing = _MISSING_FILE.search(text)
    if missing and os.path.exists(missing[1]):  # noqa: PTH110
        return errors.DataError(
            f"{missing[1]} is on the driver's disk, but an executor does not find it; give a URI "
            "such as s3a://, or a path that every executor mounts"
        )
    return None


def sql_error(*parts: str | Column) -> Column:
    """An expression that fails the job with a DataError that `remote_cause` finds."""
    columns = [
        sf.lit(part) if isinstance(part, str) else sf.substring(part, 1, 200) for part in parts
    ]
    return sf.raise_error(
        sf.concat(sf.lit("\nsparknorm.errors.DataError: "), *columns, sf.lit("\n"))
    )


def error_named(name: str, message: str) -> errors.SparknormError:
    """An error of our class `name`, or a plain SparknormError if there is no such class."""
    kind: type[Exception] = getattr(errors, name) if name in errors.__all__ else Exception
    return (
        kind(message) if issubclass(kind, errors.SparknormError) else errors.SparknormError(message)
    )


@contextmanager
def plain_errors() -> Iterator[None]:
    """Raise a task's error on the driver as the type that it was."""
    try:
        yield
    except errors.SparknormError:
        raise
    except Exception as error:
        if (cause := remote_cause(error)) is None:
            raise
        raise cause from None
