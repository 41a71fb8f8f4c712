"""The profiles of a DataFrame's raw columns."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow as pa
from pyspark.sql import DataFrame

from sparknorm.nn.tables.profile import Profile, Treatment, packed, parts_of, unpacked
from sparknorm.nn.tables.raw import RawColumn, columns_of
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.scoring.routes import Batches, RoutedRows
from sparknorm.spark.statistics.aggregation import Codec, aggregate


def profiles_of(
    df: DataFrame, treatments: Mapping[str, Treatment], most_keys: int
) -> dict[str, Profile]:
    """The profile of each column, from one pass."""
    names = list(treatments)
    summarize = partial(_profile_parts, dict(treatments), most_keys)
    profiles: dict[str, Profile] = {name: {} for name in names}
    for key, part in aggregate(raw_rows(df, names), summarize, Codec(packed, unpacked)).items():
        place, _, name = key.partition(":")
        profiles[names[int(place)]][name] = part
    return profiles


def raw_rows(df: DataFrame, names: Sequence[str]) -> RoutedRows:
    """These columns as a `TableEncoder` reads them."""
    return RoutedRows.of(df, table_source(df, names).sent())


def raw_columns(names: list[str], batches: Batches) -> Iterator[tuple[int, RawColumn]]:
    """Each column of each batch of `raw_rows`, with its place among the `names`."""
    for arrays in batches:
        yield from enumerate(columns_of(pa.table(arrays, names), names))


def _profile_parts(
    treatments: dict[str, Treatment], most_keys: int, batches: Batches
) -> Iterator[tuple[str, object]]:
    for place, column in raw_columns(list(treatments), batches):
        for name, part in parts_of(column, treatments[column.name], most_keys):
            yield f"{place}:{name}", part
