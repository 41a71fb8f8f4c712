"""A fixed list of kernel calls on fixed buffers, which runs with no Python between the kernels.

The kernels are those that the engine calls one by one, so a new program compiles nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparknorm.arrays import Array
from sparknorm.kernels.jit.native_calls import run_calls, words_of_call


class Program:
    """Runs on any number of rows that its `RowBuffer`s have room for. Nothing checks that."""

    def __init__(self) -> None:
        self._stages: list[Array | Callable[[], object]] = []
        self._kept_alive: list[Any] = []

    def call(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """Append a call, with arrays, `RowBuffer`s, numbers, `Count`s and tuples of integers."""
        words = words_of_call(kernel, arguments)
        self._append(np.array([len(words), *words], np.int64))
        self._kept_alive.append(arguments)

    def pause_for(self, work: Callable[[], object]) -> None:
        """Append work that needs Python, such as an exchange between workers."""
        self._append(work)

    def extend(self, other: "Program") -> None:
        for stage in other._stages:
            self._append(stage)
        self._kept_alive.append(other)

    def _append(self, stage: Array | Callable[[], object]) -> None:
        earlier = self._stages[-1] if self._stages else None
        if isinstance(earlier, np.ndarray) and isinstance(stage, np.ndarray):
            self._stages[-1] = np.concatenate([earlier, stage])
        else:
            self._stages.append(stage)

    def run(self, rows: int) -> None:
        for stage in self._stages:
            if not isinstance(stage, np.ndarray):
                stage()
            elif not run_calls(stage, rows):
                raise RuntimeError("a kernel of a compiled program failed")
