"""Fitting a TableEncoder to a DataFrame, and coding that DataFrame's rows for the training."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from sparknorm import kernels
from sparknorm.frames.outputs import Output
from sparknorm.frames.scorer import column_per_tensor
from sparknorm.nn import TableEncoder
from sparknorm.nn.tables.profile import Profile, merge_into, packed, parts_of, unpacked
from sparknorm.nn.tables.raw import columns_of
from sparknorm.spark.columns.sources import Source, find, scratch_name
from sparknorm.spark.columns.tables import table_source
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring.transform import add_columns
from sparknorm.spark.training.driver import validation_marks

_SCHEMA = "column int, part string, content binary"
_ARROW_SCHEMA = pa.schema({"column": pa.int32(), "part": pa.string(), "content": pa.binary()})


def fit_encoder(encoder: TableEncoder, df: DataFrame, names: Sequence[str], seed: int) -> None:
    """Fit `encoder` to these columns, in one pass."""
    encoder.fit_columns(names, partial(profiles_of, df), seed)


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


def training_rows(df: DataFrame, label: str, validation: str | None) -> DataFrame:
    """Those that have a label, and are not marked for validation."""
    return df.where(find(df, label)[0].isNotNull() & ~validation_marks(df, validation))


def with_codes(df: DataFrame, encoder: TableEncoder, route: str) -> tuple[DataFrame, Source]:
    """`df` with a further column for the encoder's codes, and that column as a net's input."""
    coder, name = encoder.coder(), scratch_name()
    output = Output(name, "array<float>" if coder.dtype == "float32" else "array<double>")
    source = table_source(df, encoder.columns)
    coded = add_columns(
        df, coder, source, [output], column_per_tensor, skip=False, route=route, engine=None
    )
    codes = Source.of(coded, name, wanted=coder.output_type(source.input_types))
    return coded, replace(codes, spec=replace(codes.spec, names=source.spec.names))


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
