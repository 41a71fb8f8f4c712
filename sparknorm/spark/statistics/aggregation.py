"""The one aggregation: tasks summarize their rows, and the summaries are merged and collected.

A summary is a set of named parts, each of which merges to the same result in any order. The parts
are task results, so a retried task counts once.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from operator import itemgetter
from typing import Any, Generic, TypeAlias, TypeVar

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as sf

from sparknorm import kernels
from sparknorm.errors import ConfigError
from sparknorm.spark import internals
from sparknorm.spark.platform.remote_errors import plain_errors
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.scoring.routes import Batches, RoutedRows

Part = TypeVar("Part")
Job: TypeAlias = Callable[[Batches], Batches]

# The most that one pass sends to the driver at once.
DRIVER_BYTES = 128 << 20
# Small summaries meet that by giving each task several partitions, which needs no shuffle. Large
# ones would leave fewer tasks than this, so executors merge them first.
FEWEST_TASKS = 1024
_MERGING_TASKS = 64
_PARTS_AT_ONCE = 8
_SMALLEST_HEAP = 450 << 20  # Spark starts with no less.
_SCHEMA = ("name string", "part binary")


def _merged_in_turn(parts: Sequence[Any]) -> Any:
    return reduce(lambda total, part: total.merge(part), parts)


@dataclass(frozen=True)
class Codec(Generic[Part]):
    """How a kind of part becomes bytes, and how several merge: by default by their own `merge`."""

    pack: Callable[[Part], bytes]
    unpack: Callable[[bytes], Part]
    merge: Callable[[Sequence[Part]], Part] = _merged_in_turn


def aggregate(
    rows: RoutedRows,
    summarize: Callable[[Batches], Iterable[tuple[str, Part]]],
    codec: Codec[Part],
    task_bytes: int = DRIVER_BYTES,
) -> dict[str, Part]:
    """The merged part for each name, from one pass over `rows`.

    Args:
        summarize: Takes the batches of one task, and gives named parts. A name may repeat.
        task_bytes: The usual size of one task's parts. A small one spares the pass a shuffle.
    """
    affordable = DRIVER_BYTES // task_bytes
    df = rows.df.coalesce(affordable) if affordable >= FEWEST_TASKS else rows.df
    parts = on_workers(df, partial(_summarized, rows.read, summarize, codec), _SCHEMA)
    if affordable < FEWEST_TASKS:
        share = sf.spark_partition_id() % min(max(affordable, 1), _MERGING_TASKS)
        # With no number, Spark sizes the shuffle by its bytes, so few parts make one small task.
        together = parts.withColumn("share", share).repartition("name", "share").drop("share")
        parts = on_workers(together.sortWithinPartitions("name"), partial(_by_name, codec), _SCHEMA)
    with plain_errors():
        collected = parts.collect() if affordable else parts.toLocalIterator()
        return _merged(codec, ((name, codec.unpack(bytes(part))) for name, part in collected))


def on_workers(df: DataFrame, job: Job, schema: Sequence[str]) -> DataFrame:
    """Map the batches of each task by `job`, on the engine that the driver uses."""
    names = [field.split()[0] for field in schema]
    receive = ship(partial(_run, job, names, kernels.requested_engine()), df.sparkSession)
    return df.mapInArrow(lambda batches: receive()(batches), ", ".join(schema))


def check_heap(df: DataFrame, features: int, bytes_each: int) -> None:
    """Refuse statistics so wide that they might end the session by filling the driver's JVM."""
    needed = features * bytes_each
    if needed <= _SMALLEST_HEAP:
        return
    given = internals.setting(df.sparkSession, "spark.driver.memory", "1g").lower()
    number, unit = re.findall(r"(\d+)\s*([kmgt]?)", given)[0]
    if needed > int(number) << 10 * (1 + "kmgt".index(unit or "m")):
        raise ConfigError(
            f"statistics of {features:,} features need more than the driver's {given} of memory; "
            f"start Spark with spark.driver.memory={math.ceil(needed / 2**30)}g or more"
        )


def _run(
    job: Job, names: list[str], engine: str, batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    with kernels.engine(engine):
        for arrays in job(batch.columns for batch in batches if len(batch)):
            yield pa.record_batch(arrays, names)


def _summarized(
    read: Job,
    summarize: Callable[[Batches], Iterable[tuple[str, Part]]],
    codec: Codec[Part],
    batches: Batches,
) -> Batches:
    return _packed(codec, _merged(codec, summarize(read(batches))))


def _by_name(codec: Codec[Part], batches: Batches) -> Batches:
    """Merge parts that are sorted by name, holding those of only one name at a time."""
    parts = (
        (name.as_py(), codec.unpack(part.as_py()))
        for batch in batches
        for name, part in zip(*batch, strict=True)
    )
    for _, alike in groupby(parts, key=itemgetter(0)):
        yield from _packed(codec, _merged(codec, alike))


def _merged(codec: Codec[Part], parts: Iterable[tuple[str, Part]]) -> dict[str, Part]:
    waiting: dict[str, list[Part]] = {}
    for name, part in parts:
        waiting.setdefault(name, []).append(part)
        if len(waiting[name]) == _PARTS_AT_ONCE:
            waiting[name] = [codec.merge(waiting[name])]
    return {name: codec.merge(alike) for name, alike in waiting.items()}


def _packed(codec: Codec[Part], parts: dict[str, Part]) -> Batches:
    for name, part in parts.items():
        yield [pa.array([name]), pa.array([codec.pack(part)], pa.binary())]
