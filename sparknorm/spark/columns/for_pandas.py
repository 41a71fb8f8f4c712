"""Sending timestamps and 64-bit integers to a pandas UDF unchanged.

Spark gives pandas the time of the session's zone, without the zone and only for the years 1677 to
2262. And one null makes pandas round integers to floats. So such columns travel as JSON, which
`from_pandas.to_arrow` reads.
"""

import re
from collections.abc import Sequence

from pyspark.sql import Column
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.frames.from_pandas import JSON_SUFFIX, ONLY_COLUMN
from sparknorm.spark.columns.sources import as_one_column

_LOSSY_TYPES = "^(array<)*(timestamp|bigint)"
_TIME_FORMAT = "yyyy-MM-dd'T'HH:mm:ss.SSSSSS"
_JSON_OPTIONS = {
    "timeZone": "UTC",
    "timestampFormat": _TIME_FORMAT,
    "timestampNTZFormat": _TIME_FORMAT,
}


def packed(columns: Sequence[Column], types: Sequence[st.DataType]) -> Column:
    """`as_one_column` for pandas."""
    is_lossy = [bool(re.match(_LOSSY_TYPES, kind.simpleString())) for kind in types]
    if not any(is_lossy):
        return as_one_column(columns)
    fields = [
        _as_json(column).alias(name + JSON_SUFFIX) if lossy else column.alias(name)
        for name, column, lossy in zip(_names(len(columns)), columns, is_lossy, strict=True)
    ]
    return sf.struct(*fields)


def packed_without_schema(columns: Sequence[Column], *, as_struct: bool) -> Column:
    """`packed` for columns of unknown types. Each gets both fields, and Spark nulls one of them."""
    fields = []
    for name, column in zip(_names(len(columns), as_struct), columns, strict=True):
        is_lossy = sf.typeof(column).rlike(_LOSSY_TYPES)
        fields.append(sf.when(~is_lossy, column).alias(name))
        fields.append(sf.when(is_lossy, _as_json(column)).alias(name + JSON_SUFFIX))
    return sf.struct(*fields)


def _names(count: int, as_struct: bool = False) -> list[str]:
    return [f"c{i}" for i in range(count)] if as_struct or count > 1 else [ONLY_COLUMN]


def _as_json(column: Column) -> Column:
    return sf.to_json(sf.array(column), _JSON_OPTIONS)
