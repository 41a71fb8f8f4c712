import numpy as np
import pytest

import sparknorm
from sparknorm import kernels
from sparknorm.kernels.shards import up_the_tree
from sparknorm.kernels.window import Window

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


# Inputs, outputs, groups, kernel, stride, padding, dilation and the size of an image.
CONVOLUTIONS = {
    "winograd": (32, 96, 1, 3, 1, 1, 1, 14),
    "winograd cropping the gradient": (32, 32, 1, 3, 1, 3, 1, 5),
    "winograd on images within the padding": (32, 32, 1, 3, 1, 3, 1, 2),
    "direct": (3, 70, 1, 5, 2, 2, 1, 13),
    "direct with long patches": (40, 16, 1, 3, 1, 0, 2, 9),
    "pointwise": (20, 9, 1, 1, 1, 0, 1, 6),
    "groups": (12, 15, 3, 3, 1, 1, 1, 7),
    "depthwise": (19, 19, 19, 3, 2, 1, 1, 8),
}


def uniform(rng, shape, dtype):
    """Values in [-1, 1). Unlike normal ones, they are drawn without libm."""
    return (rng.random(shape) * 2 - 1).astype(dtype)


def convolution_case(name, dtype, rng):
    """The weight, the groups, the window, 15 images and their outputs' gradient."""
    inputs, outputs, groups, kernel, stride, padding, dilation, size = CONVOLUTIONS[name]
    out = (size + 2 * padding - (kernel - 1) * dilation - 1) // stride + 1
    window = Window(kernel, kernel, stride, stride, dilation, dilation, padding, padding, out, out)
    weight = uniform(rng, (outputs, inputs // groups, kernel, kernel), dtype)
    x, g = (
        uniform(rng, (15, size, size, inputs), dtype),
        uniform(rng, (15, out, out, outputs), dtype),
    )
    return weight, groups, window, x, g
