"""The natural logarithm."""

import numpy as np

from sparknorm.arrays import Array
from sparknorm.core.context import Context, Pullback
from sparknorm.core.module import Module


class Log(Module):
    """y = log(x). After a softmax use `LogSoftmax` instead, which does not underflow."""

    def apply(self, x: Array, ctx: Context) -> tuple[Array, Pullback]:
        return np.log(x), lambda g: g / x
