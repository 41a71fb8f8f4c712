"""The generator behind initial weights, and behind dropout outside a fit."""

import numpy as np

_generator = np.random.default_rng(0)


def seed(value: int) -> None:
    """Restart the generator. Every process starts as if after `seed(0)`."""
    _generator.bit_generator.state = np.random.default_rng(value).bit_generator.state


def generator() -> np.random.Generator:
    return _generator
