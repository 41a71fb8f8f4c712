"""Remembering how a transform's result was made, so that a writer can make its rows itself.

Only the very DataFrame that a transform returned has an origin. Any later step gives another
DataFrame, which has none, so a writer cannot overlook such a step.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyspark.sql import Column, DataFrame

from sparknorm.optim.fitting.labels import Label
from sparknorm.spark.scoring.routes import Request


class ClassNaming(NamedTuple):
    """A `column` with the name of the class whose number is in the scorer's `output`."""

    column: str
    output: str
    classes: Sequence[Label]


class Origin(NamedTuple):
    """The result is `request.df` with the scorer's outputs, exactly as the scorer encodes them."""

    request: Request
    # The name of the route that was chosen.
    route: str
    # The column that holds all the outputs as its fields, or None if each has its own column.
    struct: str | None
    # Further columns, which Spark computes from `request.df` alone.
    from_input: Mapping[str, Column] = {}
    naming: ClassNaming | None = None


ORIGINS: WeakKeyDictionary[DataFrame, Origin] = WeakKeyDictionary()
