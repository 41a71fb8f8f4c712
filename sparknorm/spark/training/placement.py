"""Sending each row to the worker that owns its virtual shard, in the order of its hash."""

from itertools import count

import numpy as np
from pyspark.ml.functions import vector_to_array
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm.core.signature import BYTES, INTEGER, TEXT
from sparknorm.optim.data.row_hash import DIGEST_DIGITS
from sparknorm.optim.data.virtual_shards import hash_shift, owners
from sparknorm.spark.columns.sources import Source, element_of

_WORD = 2**32


def row_hash(*sources: Source) -> Column:
    """What `optim.row_hash` gives: the same for Vectors, arrays and scalars of the same values."""
    parts = [part for source in sources for part in source.parts or [source]]
    return sf.xxhash64(*(column for part in parts for column in _hashed(part)))


def _hashed(source: Source) -> list[Column]:
    if source.spec.kind in (TEXT, BYTES):
        digits = sf.substring(sf.sha2(source.columns[0], 256), 1, DIGEST_DIGITS)
        return [sf.conv(digits, 16, 10).cast("bigint")]
    columns, types = source.converted(), list(source.types)
    if source.spec.sparse_size:  # A dense Vector has no indices, and so hashes as an array does.
        return [columns[0]["indices"], columns[0]["values"].cast(f"array<{source.number_type}>")]
    if source.is_vector:
        narrow = source.spec.dtype is np.float32 and source.spec.kind != INTEGER
        values = vector_to_array(source.columns[0], "float32" if narrow else "float64")
        columns = [sf.when(source.columns[0].isNotNull(), values)]
        types = [st.ArrayType(st.DoubleType())]
    if source.spec.kind == INTEGER:
        columns = list(map(_as_integers, columns, types))
    if not source.spec.varies:
        return columns
    flat, depth = columns[0], element_of(types[0])[1]
    for _ in range(1, depth):
        flat = sf.flatten(flat)
    return [(sf.size(flat) if depth else sf.lit(len(columns))).cast("bigint"), *columns]


def _as_integers(column: Column, kind: st.DataType) -> Column:
    """What does not fit is hashed as null. The reader gets the value itself, and refuses it."""
    if isinstance(kind, st.ArrayType):
        if kind.elementType == st.LongType():
            return column
        return sf.transform(column, lambda item: _as_integers(item, kind.elementType))
    if isinstance(kind, st.FractionalType):
        column = sf.when(column.between(-(2**63), 2**63 - 1), column)
    return column.cast("bigint")


def by_owner(rows: DataFrame, workers: int, shards: int) -> DataFrame:
    """Partition i gets the rows of rank i. Each worker checks that it did."""
    keys = _partition_keys(workers)
    key_of_shard = sf.array(*(sf.lit(keys[rank]) for rank in owners(workers, shards)))
    shard = (sf.shiftright("hash", hash_shift(shards)) + shards // 2).cast("int")
    # Sorting by content as well keeps two rows with one hash in the same order everywhere.
    placed = rows.repartition(workers, key_of_shard[shard])
    return placed.sortWithinPartitions("hash", "weight", "target", "x")


def _partition_keys(partitions: int) -> dict[int, int]:
    """For each partition, an integer that Spark's hash partitioning sends there."""
    keys: dict[int, int] = {}
    candidates = count()
    while len(keys) < partitions:
        key = next(candidates)
        keys.setdefault(_murmur3(key) % partitions, key)
    return keys


def _murmur3(value: int) -> int:
    """Spark SQL's `hash` of one 32-bit integer: MurmurHash3 with the seed 42, signed."""

    def rotated(word: int, bits: int) -> int:
        return (word << bits | word >> 32 - bits) % _WORD

    h = 42 ^ rotated(value * 0xCC9E2D51 % _WORD, 15) * 0x1B873593 % _WORD
    h = (rotated(h, 13) * 5 + 0xE6546B64) % _WORD ^ 4
    h = (h ^ h >> 16) * 0x85EBCA6B % _WORD
    h = (h ^ h >> 13) * 0xC2B2AE35 % _WORD
    h ^= h >> 16
    return h - _WORD if h >= _WORD // 2 else h
