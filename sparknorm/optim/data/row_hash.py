"""Spark SQL's `xxhash64` of a row's content, so that a fit on arrays equals one on Spark.

Spark hashes an array as it would its values, one after the other. A row whose length varies is
preceded by its number of values, and text and bytes stand in by 60 bits of their SHA-256.
"""

import hashlib

import numpy as np
from xxhash import xxh64_intdigest

from sparknorm.arrays import Array

DIGEST_DIGITS = 15

_P1, _P2, _P3, _P4, _P5 = np.array(
    [
        0x9E3779B185EBCA87,
        0xC2B2AE3D27D4EB4F,
        0x165667B19E3779F9,
        0x85EBCA77C2B2AE63,
        0x27D4EB2F165667C5,
    ],
    np.uint64,
)


class Files(tuple[bytes, ...]):
    """The image file of each row, which Spark hashes whole before it is decoded."""


def row_hashes(*tables: Array | Files) -> Array:
    """One int64 for each row of some batches, which all have the same number of rows."""
    hashes = np.full(len(tables[0]), 42, np.uint64)
    for table in tables if len(hashes) else ():
        if isinstance(table, Files):
            hashes = np.array(list(map(xxh64_intdigest, table, hashes.tolist())), np.uint64)
        elif table.dtype != object:
            for column in table.reshape(len(table), -1).T:
                hashes = _absorbed(hashes, column)
        elif isinstance(table[0], str | bytes):
            hashes = _absorbed(hashes, np.array([_digest(value) for value in table], np.int64))
        else:
            hashes = _absorbed_lists(hashes, table)
    return hashes.view(np.int64)


def _digest(value: str | bytes) -> int:
    content = value.encode() if isinstance(value, str) else value
    return int(hashlib.sha256(content).hexdigest()[:DIGEST_DIGITS], 16)


def _absorbed_lists(hashes: Array, lists: Array) -> Array:
    lengths = np.array([row.size for row in lists], np.int64)
    values, starts = np.concatenate(list(lists), axis=None), np.cumsum(lengths) - lengths
    hashes, rows = _absorbed(hashes, lengths), np.arange(len(lists))
    for place in range(lengths.max()):
        rows = rows[lengths[rows] > place]
        hashes[rows] = _absorbed(hashes[rows], values[starts[rows] + place])
    return hashes


def _absorbed(seeds: Array, values: Array) -> Array:
    """XXH64 of one value of four or eight bytes for each seed."""
    bits = (values + 0).view(f"u{values.itemsize}").astype(np.uint64)  # -0.0 counts as 0.0
    h = seeds + (_P5 + np.uint64(values.itemsize))
    if values.itemsize == 4:
        h = _rotated(h ^ bits * _P1, 23) * _P2 + _P3
    else:
        h = _rotated(h ^ _rotated(bits * _P2, 31) * _P1, 27) * _P1 + _P4
    h = (h ^ h >> np.uint64(33)) * _P2
    h = (h ^ h >> np.uint64(29)) * _P3
    return np.asarray(h ^ h >> np.uint64(32))


def _rotated(values: Array, bits: int) -> Array:
    return np.asarray(values << np.uint64(bits) | values >> np.uint64(64 - bits))
