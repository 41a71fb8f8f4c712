"""The profiles of a DataFrame's raw columns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from sparknorm import kernels
from sparknorm.nn.tables.profile import Profile, merge_into, packed, parts_of, unpacked
from sparknorm.nn.tables.raw import columns_of
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship

_SCHEMA = "column int, part string, content binary"
_ARROW_SCHEMA = pa.schema({"column": pa.int32(), "part": pa.string(), "content": pa.binary()})


def profiles_of(
    df: DataFrame, treatments: Mapping[str, str | None], most_keys: int
) -> dict[str, Profile]:
    """The profile of each column. Executors merge them, so the driver gets each part once."""
    names = list(treatments)
    columns = [
        column.alias(f"c{i}") for i, column in enumerate(table_source(df, names).converted())
    ]
    receive = ship(
        _Profiler(dict(treatments), most_keys, kernels.requested_engine()), df.sparkSession
    )
    parts = df.select(*columns).mapInArrow(lambda batches: receive()(batches), _SCHEMA)
    grouped = parts.repartition("column", "part").sortWithinPartitions("column", "part")
    with plain_errors():
        rows = grouped.mapInArrow(_merged, _SCHEMA).collect()
    profiles: dict[str, Profile] = {name: {} for name in names}
    for column, part, content in rows:
        profiles[names[column]][part] = unpacked(bytes(content))
    return profiles


@dataclass
class _Profiler:
    treatments: dict[str, str | None]
    most_keys: int
    engine: str

    def __call__(self, batches: Iterable[Any]) -> Iterator[Any]:
        names = list(self.treatments)
        profiles: list[Profile] = [{} for _ in names]
        with kernels.engine(self.engine):
            for batch in batches:
                columns = columns_of(pa.table(batch.columns, names), names)
                for profile, column in zip(profiles, columns, strict=True):
                    treatment = self.treatments[column.name]
                    merge_into(profile, parts_of(column, treatment, self.most_keys))
        yield from map(_batch, range(len(names)), profiles)


def _merged(batches: Iterable[Any]) -> Iterator[Any]:
    """For rows that are sorted by column and part."""
    rows = (
        tuple(cell.as_py() for cell in row) for b in batches for row in zip(*b.columns, strict=True)
    )
    for column, group in groupby(rows, key=lambda row: row[0]):
        yield _batch(column, merge_into({}, ((part, unpacked(data)) for _, part, data in group)))


def _batch(column: int, profile: Profile) -> Any:
    rows = [{"column": column, "part": k, "content": packed(part)} for k, part in profile.items()]
    return pa.RecordBatch.from_pylist(rows, _ARROW_SCHEMA)
