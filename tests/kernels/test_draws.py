"""Both engines draw the same masks and the same order of rows."""

import numpy as np

from sparknorm.kernels.reference import NumpyKernels
from tests.kernels.support import COMPILED, assert_same_bits


def test_the_engines_agree_on_keys_shuffles_and_masks(rng):
    keys, round_keys = (rng.integers(2**64, size=size, dtype=np.uint64) for size in (37, (3, 2)))
    for draw in (
        lambda engine: engine.derive_keys(keys[::2], 1, -5, 2**70),
        lambda engine: engine.feistel(np.arange(2**9, dtype=np.uint64), 9, round_keys),
        lambda engine: engine.dropout_mask(keys, 21, 0.3, np.array(1.5, np.float32)),
    ):
        assert_same_bits(draw(COMPILED), draw(NumpyKernels()))
