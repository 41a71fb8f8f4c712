"""The loops behind `Histograms`. They run as they stand on few values, and compiled on many.

Cell c owns the places from starts[c] to starts[c + 1] of `keys` and `counts`.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

import numpy as np

from sparknorm.arrays import Array
from sparknorm.summaries.exact import is_worth_compiling

F = TypeVar("F", bound=Callable[..., Any])

_values_so_far = 0


def for_size(loop: F, values: int) -> F:
    """`loop`, in the form that suits so many values. Many small calls are worth compiling too."""
    global _values_so_far
    _values_so_far += values
    is_worth_it = is_worth_compiling(max(values, _values_so_far // 8))
    return cast(F, _compiled(loop)) if is_worth_it else loop


@cache
def _compiled(loop: Callable[..., Any]) -> Callable[..., Any]:
    from sparknorm.kernels.jit.compiler import kernel

    return kernel(loop)


def make_keys(keys: Array, counts: Array, starts: Array) -> None:
    """Turn the bits of sorted floats into their distinct keys and counts, and leave out NaN."""
    kept = stop = 0
    for cell in range(len(starts) - 1):
        start, stop, first = stop, starts[cell + 1], kept
        for i in range(start, stop):
            magnitude = keys[i] & 0x7FFF_FFFF_FFFF_FFFF
            if magnitude > 0x7FF0_0000_0000_0000:
                break
            key = -magnitude if keys[i] < 0 else magnitude
            if kept > first and keys[kept - 1] == key:
                counts[kept - 1] += 1
            else:
                keys[kept], counts[kept] = key, 1
                kept += 1
        starts[cell + 1] = kept


def count(bits: Array, cuts: Array, keys: Array, counts: Array) -> bool:
    """Count each column's cut keys in its own hash table, unless one would get over half full.

    `bits` are those of a matrix of floats. A table is a row of 2 ** n `keys` and `counts`.
    """
    last, used = keys.shape[1] - 1, np.zeros(len(cuts), np.int64)
    for block in range(0, len(bits), 512):  # A block and one table fit the cache.
        for column in range(len(cuts)):
            own_keys, own_counts, cut = keys[column], counts[column], cuts[column]
            for value in bits[block : block + 512, column]:
                magnitude, sign = value & 0x7FFF_FFFF_FFFF_FFFF, value >> 63
                if magnitude > 0x7FF0_0000_0000_0000:
                    continue
                key = ((magnitude ^ sign) - sign) >> cut
                # A multiple of the golden ratio spreads neighbouring keys evenly.
                folded = (key + (key >> 31)) & 0x7FFF_FFFF
                slot = np.uint64((folded * 0x9E37_79B9 & 0xFFFF_FFFF) * (last + 1) >> 32)
                while own_keys[slot] != key and own_counts[slot]:
                    slot = np.uint64((np.int64(slot) + 1) & last)
                if not own_counts[slot]:
                    own_keys[slot] = key
                    used[column] += 1
                    if used[column] > last // 2:
                        return False
                own_counts[slot] += 1
    return True


def thin(keys: Array, counts: Array, starts: Array, cuts: Array, most: int, widest: int) -> None:
    """Cut each cell's sorted keys by the fewest bits that leave `most`, and join equal ones."""
    kept = stop = 0
    for cell in range(len(cuts)):
        start, stop = stop, starts[cell + 1]
        own, low = keys[start:stop], cuts[cell]
        high = widest if len(own) > most else low
        while low < high:
            middle, distinct = (low + high) // 2, 1
            for block in range(0, len(own), 1024):
                part = own[block : block + 1025]
                for i in range(len(part) - 1):
                    distinct += (part[i] ^ part[i + 1]) >> middle != 0
                if distinct > most:
                    break
            low, high = (low, middle) if distinct <= most else (middle + 1, high)
        cuts[cell], first = low, kept
        for i in range(start, stop):
            key = keys[i] >> low << low
            if kept > first and keys[kept - 1] == key:
                counts[kept - 1] += counts[i]
            else:
                keys[kept], counts[kept] = key, counts[i]
                kept += 1
        starts[cell + 1] = kept


def interleave(
    keys: Array, counts: Array, left: Array, right: Array, all_keys: Array, all_counts: Array
) -> None:
    """Write the buckets of two spans in order, for each pair. A span is a (start, stop) row."""
    at = 0
    for pair in range(len(left)):
        i, j = left[pair, 0], right[pair, 0]
        while i < left[pair, 1] or j < right[pair, 1]:
            is_left = j == right[pair, 1] or (i < left[pair, 1] and keys[i] <= keys[j])
            source = i if is_left else j
            all_keys[at], all_counts[at] = keys[source], counts[source]
            at, i, j = at + 1, i + is_left, j + 1 - is_left


def encode(keys: Array, counts: Array, starts: Array, cuts: Array, out: Array, ends: Array) -> None:
    """Write each cell's size and cut, and then each bucket's changed bits and count.

    A number takes a byte for every 7 bits (signed LEB128), so most buckets take two bytes.
    """
    at = 0
    for cell in range(len(cuts)):
        previous = 0
        for i in range(starts[cell] - 1, starts[cell + 1]):
            if i < starts[cell]:
                pair = starts[cell + 1] - starts[cell], cuts[cell]
            else:
                pair, previous = ((keys[i] ^ previous) >> cuts[cell], counts[i]), keys[i]
            for number in pair:
                while not -64 <= number < 64:
                    out[at] = number & 127 | 128
                    at, number = at + 1, number >> 7
                out[at] = number & 127
                at += 1
        ends[cell] = at


def decode(data: Array, keys: Array, counts: Array, starts: Array, cuts: Array) -> bool:
    """Undo `encode`, and tell whether the bytes were sound. `keys` has room for half as many."""
    at = 0
    for cell in range(len(cuts)):
        i, stop, previous = starts[cell] - 1, starts[cell], np.int64(0)
        while i < stop:
            first = second = np.int64(0)
            for _ in range(2):
                first, second, bits, byte = second, np.int64(0), 0, np.int64(128)
                while byte > 127:
                    if at == len(data) or bits > 63:
                        return False
                    byte = np.int64(data[at])
                    # Taking 128 off drops the mark of more to come, or gives the last its sign.
                    second += (byte - 128 if byte > 63 else byte) << bits
                    at, bits = at + 1, bits + 7
            if i < starts[cell]:
                stop, cuts[cell] = stop + max(first, 0), second
            else:
                previous ^= first << cuts[cell]
                keys[i], counts[i] = previous, second
            i += 1
        starts[cell + 1] = stop
    return at == len(data)
