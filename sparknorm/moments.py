"""Per-channel count, mean and sum of squared deviations that merge without losing precision."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from sparknorm.arrays import Array


@dataclass(frozen=True, eq=False)
class Moments:
    """Float64 moments of `count` values in each channel.

    The mean is held as `center + offset`. Rounding it to one float64 would put an error of
    1e-7 into every merge of data near 1e9, and the variance would then depend on the split.
    """

    count: int
    center: Array
    offset: Array
    m2: Array

    @classmethod
    def empty(cls, channels: int) -> Moments:
        return cls(0, np.zeros(channels), np.zeros(channels), np.zeros(channels))

    @property
    def mean(self) -> Array:
        return np.asarray(self.center + self.offset)

    def variance(self, ddof: int = 0) -> Array:
        """M2 / (count - ddof), or the biased variance where there are too few values for that."""
        return self.m2 / (self.count - ddof if self.count > ddof else max(self.count, 1))

    def merge(self, other: Moments) -> Moments:
        """The moments of both samples together (Chan, Golub and LeVeque)."""
        if not (self.count and other.count):
            return self if self.count else other
        count = self.count + other.count
        share = other.count / count
        delta = (other.center - self.center) + (other.offset - self.offset)
        m2 = self.m2 + other.m2 + delta * delta * (self.count * share)
        return Moments(count, self.center, self.offset + delta * share, m2)

    def pack(self) -> Array:
        """One float64 vector, for a socket or a Spark row."""
        return np.concatenate(([self.count], self.center, self.offset, self.m2))

    @classmethod
    def unpack(cls, packed: Array) -> Moments:
        n = len(packed) // 3
        return cls(
            int(packed[0]), packed[1 : n + 1], packed[n + 1 : 2 * n + 1], packed[2 * n + 1 :]
        )


def merge_packed(left: Array, right: Array) -> Array:
    """`Moments.merge` of two results of `Moments.pack`."""
    return Moments.unpack(left).merge(Moments.unpack(right)).pack()
