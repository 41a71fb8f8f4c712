"""The work around the net for one row, as compiled loops, since NumPy's calls would dwarf it.

They follow `Binned` and `Classes` operation for operation.
"""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit import functions
from sparknorm.kernels.jit.compiler import kernel
from sparknorm.kernels.jit.draws import mix_word
from sparknorm.kernels.jit.row_sums import sum_along
from sparknorm.nn.tables.codings import KEY_BITS, SOFT_DEVIATIONS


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
