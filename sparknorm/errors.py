"""The errors and the warning that sparknorm raises on purpose."""

__all__ = [
    "CommunicationError",
    "ConfigError",
    "DataError",
    "FormatError",
    "SchemaError",
    "ShapeError",
    "SparknormError",
    "SparknormWarning",
    "StateError",
    "TrainingError",
]


class SparknormError(Exception):
    """Base of every error whose message names a cause that the user can mend."""


class ConfigError(SparknormError, ValueError):
    """An argument or a setting is out of range, misspelt or missing."""


class ShapeError(SparknormError, ValueError):
    """A tensor does not have the shape that a layer needs."""


class SchemaError(SparknormError, ValueError):
    """A DataFrame lacks a column, or has it with a type that cannot be used."""


class DataError(SparknormError, ValueError):
    """The values in a table or an array cannot be used."""


class InvalidRowsError(DataError):
    """A layer cannot use these `rows` of its batch. A stage may go on without them.

    `cause` describes the first of them. In a table, `column` is the one at fault.
    """

    def __init__(self, cause: str, rows: list[int], column: str | None = None) -> None:
        super().__init__(cause, rows, column)
        self.cause, self.rows, self.column = cause, rows, column

    def __str__(self) -> str:
        if self.column is not None:
            return f"column {self.column!r} {self.cause}"
        return f"row {self.rows[0]} {self.cause}"


def invalid_message(column: str, cause: str) -> str:
    """The error for an invalid row, which every route words alike."""
    return (
        f"column {column!r} {cause}; to go on without such rows, set handleInvalid to skip or keep"
    )


class FormatError(SparknormError, ValueError):
    """A file is damaged, too large, or uses something that is not supported."""


class StateError(SparknormError, RuntimeError):
    """A method was called out of order, such as `backward` before `forward`."""


class TrainingError(SparknormError, RuntimeError):
    """A fit cannot go on."""


class CommunicationError(TrainingError):
    """A worker could not reach a peer, or waited too long for it."""


class SparknormWarning(UserWarning):
    """The work goes on, but more slowly or differently than was asked."""
