import numpy as np
import pytest

import sparknorm
from sparknorm import kernels
from sparknorm.kernels.shards import up_the_tree

both_types = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def engine_named(name):
    with sparknorm.engine(name):
        return kernels.active()


COMPILED, REFERENCE = engine_named("numba"), engine_named("numpy")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def assert_close(actual, expected, roundings=20):
    """Within so many roundings of the largest expected value."""
    expected = np.asarray(expected)
    tolerance = roundings * np.finfo(actual.dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def uneven_edges(rng, rows, shards):
    """Random shards, of which one is empty if there are four or more."""
    cuts = np.sort(rng.integers(0, rows + 1, shards - 1))
    cuts[1:2] = cuts[:1]
    return np.array([0, *cuts, rows], np.int64)


def assert_any_workers_agree(reduce, edges, combine=np.add):
    """`reduce(rows, edges)` on aligned runs of shards, combined up the tree, gives one result."""
    shards = len(edges) - 1
    whole = reduce(slice(0, edges[-1]), edges)
    for run in (1 << level for level in range(shards.bit_length() - 1)):
        owned = [edges[first : first + run + 1] for first in range(0, shards, run)]
        roots = [reduce(slice(own[0], own[-1]), own - own[0]) for own in owned]
        assert_same_bits(up_the_tree(roots, combine), whole)
    return whole


def assert_rows_are_independent(function, *arrays):
    """Any run of rows, even an empty one, gives the bits that it has within the whole batch."""
    whole, rows = function(*arrays), len(arrays[0])
    for part in slice(0, 0), slice(0, 1), slice(rows - 1, rows), slice(1, rows // 2 + 1):
        assert_same_bits(function(*(array[part] for array in arrays)), whole[part])
    return whole
