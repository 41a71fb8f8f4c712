"""The `sparknorm` command. The scripts in `jobs/` enter it from spark-submit."""

import sys
import warnings
from collections.abc import Sequence

from sparknorm.cli.commands.app import app
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.failures import cause_of

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with 0, with 1 and a line naming the cause, or with 2 for usage."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *details, **named: terminal.complain(
            "warning", message
        )
        # It is about the pandas code of a user, and a command runs none.
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        try:
            app(arguments, prog_name="sparknorm")
        except Exception as error:
            if config.is_verbose():
                raise
            terminal.complain("error", cause_of(error))
            sys.exit(1)
