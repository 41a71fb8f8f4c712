"""Operations on Arrow arrays of text without nulls."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparknorm.arrays import Array
from sparknorm.hashing import GOLDEN_GAMMA, mix
from sparknorm.nn.tables.tally import HASH_BITS

# What pandas reads from a CSV file as null. Among numbers or dates, these always are.
NULL_SPELLINGS = (
    *("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"),
    *("NAN", "Nan", "-NaN", "-nan", "NaT"),
)
_LONGEST_RUN, _CHARACTER_BITS = 3, 21


def matches(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))


def are_among(texts: pa.Array, others: tuple[str, ...]) -> Array:
    found = pc.is_in(texts, pa.array(others, texts.type))
    return np.asarray(found.to_numpy(zero_copy_only=False))


def text_hashes(texts: pa.Array) -> Array:
    """The sum of a hash of each byte and its place, mixed. Saved models depend on it."""
    if not len(texts):
        return np.empty(0, np.uint64)
    _, offsets, content = texts.cast(pa.large_string()).buffers()
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    letters = np.frombuffer(content, np.uint8)[ends[0] : ends[-1]]
    terms = mix((places_within(np.diff(ends)) << 8 | letters).astype(np.uint64) + GOLDEN_GAMMA)
    return integer_hashes(np.add.reduceat(terms, ends[:-1] - ends[0]))


def character_runs(texts: pa.Array) -> tuple[Array, Array]:
    """For each run of 1 to 3 characters of the texts in lower case: its text's place, and its hash.

    They come text by text, and a text gives each hash once. Saved models depend on it.
    """
    padded = [f" {text} " for text in pc.utf8_lower(texts).to_pylist()]
    letters = np.frombuffer("".join(padded).encode("utf-32-le"), "<u4").astype(np.uint64) + 1
    owners = np.repeat(np.arange(len(padded), dtype=np.int64), [len(text) for text in padded])
    places, keys, run = [], [], np.zeros(len(letters), np.uint64)
    for last in range(_LONGEST_RUN):
        ends = letters[last:]
        run = run[: len(ends)] << np.uint64(_CHARACTER_BITS) | ends
        is_within = owners[: len(ends)] == owners[last:]
        places.append(owners[last:][is_within])
        keys.append(integer_hashes(run[is_within]))
    owners, hashes = np.concatenate(places), np.concatenate(keys)
    order = np.lexsort((hashes, owners))
    owners, hashes = owners[order], hashes[order]
    is_new = np.ones(len(order), bool)
    is_new[1:] = (owners[1:] != owners[:-1]) | (hashes[1:] != hashes[:-1])
    return owners[is_new], hashes[is_new]


def integer_hashes(values: Array) -> Array:
    return mix(values.astype(np.uint64) + GOLDEN_GAMMA) >> np.uint64(64 - HASH_BITS)


def places_within(counts: Array) -> Array:
    """0, 1, 2, ... for each run of these lengths."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
