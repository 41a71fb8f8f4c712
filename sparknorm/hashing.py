"""Counter-based randomness: a value follows from its key, not from what was drawn before it."""

import numpy as np

from sparknorm.arrays import Array

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def mix(keys: Array) -> Array:
    """The SplitMix64 finalizer: a bijection of uint64 in which every bit affects every other."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> np.uint64(31)))


def derive_keys(keys: Array, *labels: int) -> Array:
    """Independent keys for each sequence of labels, such as (seed, epoch)."""
    keys = keys.astype(np.uint64, copy=False)
    for label in labels:
        keys = mix(mix(keys + GOLDEN_GAMMA) ^ np.uint64(label % 2**64))
    return keys
