"""The loops of `hashing`, one value at a time."""

from typing import Any

import numpy as np

from sparknorm import hashing
from sparknorm.arrays import Array
from sparknorm.kernels.jit.compiler import inlined, kernel


@inlined
def mix_word(key: Any) -> Any:
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))


@kernel
def dropout_mask(row_keys: Array, threshold: Any, kept: Any, mask: Array) -> None:
    for n in range(mask.shape[0]):
        row_key = row_keys[n]
        for i in range(mask.shape[1]):
            key = mix_word(row_key + np.uint64(i) * hashing.GOLDEN_GAMMA)
            mask[n, i] = kept if key >> np.uint64(32) >= threshold else np.float32(0)


@kernel
def feistel(values: Array, bits: int, round_keys: Array, out: Array) -> None:
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << (bits + 1) // 2) - 1)
    for i in range(len(values)):
        out[i] = values[i]
    for turn in range(len(round_keys)):
        high_key, low_key = round_keys[turn, 0], round_keys[turn, 1]
        for i in range(len(out)):
            high, low = out[i] >> low_bits, out[i] & low_mask
            high ^= mix_word(low + high_key) & high_mask
            low ^= mix_word(high + low_key) & low_mask
            out[i] = high << low_bits | low


@kernel
def derive_keys(keys: Array, label: Any, out: Array) -> None:
    for i in range(len(keys)):
        out[i] = mix_word(mix_word(keys[i] + hashing.GOLDEN_GAMMA) ^ label)
