"""The work around the net for one row, as compiled loops, since NumPy's calls would dwarf it.

They follow `Binned`, `CodeEncoder`, `LabelStatistics` and `Classes` operation for operation.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.hashing import GOLDEN_GAMMA
from sparknorm.kernels.jit import functions
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.draws import mix_word
from sparknorm.kernels.jit.row_sums import sum_along
from sparknorm.nn.tables.codings import KEY_BITS, SOFT_DEVIATIONS
from sparknorm.nn.tables.label_statistics import CODE_UNIT


@kernel
def code_parts(values: Array, parts: Array, centers: Array, edges: Array, codes: Array) -> None:
    """Write the codes of each value.

    Its row of `parts` has the range of its edges, and the places of a copy, its position, its
    flag, its score and its key, or -1 for none. Last comes the range of any new numbers, which
    follow the edges. Its row of `centers` has its median and scale.
    """
    for i in range(len(values)):
        start, end, copy, position, flag, score, key, first_new, end_new = parts[i]
        value, is_null = values[i], np.isnan(values[i])
        if copy >= 0:
            codes[copy] = value
        if flag >= 0:
            codes[flag] = is_null
        if key >= 0:
            whole = np.int64(2.0**62 if is_null else min(max(value, -(2.0**62)), 2.0**62))
            codes[key] = np.float64(mix_word(np.uint64(whole)) >> np.uint64(64 - KEY_BITS))
        if position < 0:
            continue
        median, scale = centers[i]
        within = min(max(median if is_null else value, edges[start]), edges[end - 1])
        low = start
        while low < end - 2 and edges[low + 1] <= within:
            low += 1
        codes[position] = low - start + (within - edges[low]) / (edges[low + 1] - edges[low])
        for new in range(first_new, end_new):
            if edges[new] == value:
                codes[position] = new - start
        if score >= 0:
            distance = min(max((within - median) / scale, -1e9), 1e9)
            softened = distance / SOFT_DEVIATIONS
            codes[score] = distance / np.sqrt(1 + softened * softened)


@kernel
def widen(
    codes: Array,
    ramps: tuple[Array, Array, Array],
    one_hot: tuple[Array, Array],
    plain: Array,
    embedded: tuple[Array, Array, Array],
    y: Array,
) -> None:
    """Write the encoder's output, but for the label statistics before the embeddings."""
    places, scales, starts = ramps
    for i in range(len(places)):
        y[i] = min(max(codes[places[i]] * scales[i] - starts[i], 0), 1)
    at = len(places)
    places, slots = one_hot
    for i in range(len(places)):
        y[at + i] = codes[places[i]] == slots[i]
    at += len(places)
    for i in range(len(plain)):
        y[at + i] = codes[plain[i]]
    places, first_rows, table = embedded
    at, dim = len(y) - len(places) * table.shape[1], table.shape[1]
    for i in range(len(places)):
        for j in range(dim):
            y[at + i * dim + j] = table[first_rows[i] + np.int64(codes[places[i]]), j]


@kernel
def look_up_statistics(
    codes: Array, members: Array, bits: int, groups: tuple[Array, Array, Array], y: Array
) -> None:
    """Write the label statistics. `members` marks the codes of each cross, the whole row too."""
    keys, totals, prior_rows = groups
    sums, width = np.zeros(len(members), np.uint64), totals.shape[1]
    for code in range(len(codes)):
        rounded = np.float32(min(max(codes[code], -(2.0**32)), 2.0**32))
        whole = np.uint64(np.int64(np.rint(rounded / CODE_UNIT)))
        hashed = mix_word(whole + np.uint64(code + 1) * GOLDEN_GAMMA)
        for cross in range(len(members)):
            if members[cross, code]:
                sums[cross] += hashed
    for cross in range(len(members)):
        key = np.int64(sums[cross] >> np.uint64(64 - bits)) | cross << bits
        low, high = 0, len(keys) - 1
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
        group = totals[low if keys[low] == key else len(keys) - 1]
        count = max(group[0], 0.0)
        y[cross * width] = 2 / np.sqrt(count + 1)
        for column in range(1, width):
            y[cross * width + column] = group[column] * (2 / (count + prior_rows[cross]))


@kernel
def classify(scores: Array) -> tuple[Array, Array]:
    """A row of raw predictions and one of probabilities, from the scores of the classes."""
    count, highest = len(scores), scores[0]
    for score in scores:
        highest = np.maximum(highest, score)
    # Each value is rounded to the type of the scores, as between the steps of `softmax`.
    terms, rounded = np.empty((1, count, 1), scores.dtype), np.empty(1, scores.dtype)
    total, shares = np.empty((1, 1)), np.empty((1, count, 1))
    for i in range(count):
        terms[0, i, 0] = functions.exp(np.float64(scores[i] - highest))
    sum_along(terms, total)
    rounded[0] = total[0, 0]
    rounded[0] = functions.log(np.float64(rounded[0]))
    for i in range(count):
        terms[0, i, 0] = functions.exp(np.float64(scores[i] - highest - rounded[0]))
        shares[0, i, 0] = terms[0, i, 0]
    sum_along(shares, total)
    raw, probabilities = np.empty((1, count)), np.empty((1, count))
    for i in range(count):
        raw[0, i], probabilities[0, i] = scores[i], shares[0, i, 0] / total[0, 0]
    if count == 2:
        margin = raw[0, 1] - raw[0, 0]
        raw[0, 0], raw[0, 1] = -margin, margin
    return raw, probabilities
