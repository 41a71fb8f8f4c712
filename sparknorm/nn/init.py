"""Initializers. A layer's `weight_init` and `bias_init` take one, a number, or an array."""

from sparknorm.core.initializers import Constant, Gaussian, Initializer, Kaiming, Uniform, Xavier

__all__ = ["Constant", "Gaussian", "Initializer", "Kaiming", "Uniform", "Xavier"]
