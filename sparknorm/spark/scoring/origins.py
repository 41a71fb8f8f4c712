"""Remembering how a transform's result was made, so that a writer can make its rows itself.

Only the very DataFrame that a transform returned has an origin. Any later step gives another
DataFrame, which has none, so a writer cannot overlook such a step.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyspark.sql import DataFrame

from sparknorm.spark.scoring.routes import Request


class Origin(NamedTuple):
    """The result is `request.df` with the scorer's outputs, exactly as the scorer encodes them."""

    request: Request
    # The name of the route that was chosen.
    route: str
    # The column that holds all the outputs as its fields, or None if each has its own column.
    struct: str | None


ORIGINS: WeakKeyDictionary[DataFrame, Origin] = WeakKeyDictionary()
