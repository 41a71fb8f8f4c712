import numpy as np
from numpy.testing import assert_allclose

from sparknorm import nn
from sparknorm.core.tree import flatten


def blobs(rows):
    """Three well-separated classes in four features, with some duplicate rows."""
    rng = np.random.default_rng(3)
    labels = rng.integers(0, 3, rows)
    x = rng.normal(size=(rows, 4)) + 4 * np.eye(4)[labels]
    x[-5:], labels[-5:] = x[0], labels[0]
    return x, labels


def mlp():
    layers = nn.Linear(4, 8), nn.BatchNorm(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
    return nn.Sequential(*layers).astype(np.float64)


def assert_same_weights(actual, expected, tolerance=0):
    actual, expected = flatten(actual).arrays, flatten(expected).arrays
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)
