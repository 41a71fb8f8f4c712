"""Spreading a kernel that has released the GIL over a few threads.

Numba's own pools are unsafe either after a fork (OpenMP) or under concurrent callers
(workqueue), and a Spark worker meets both.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from typing import TypeVar

from threadpoolctl import threadpool_limits

from sparknorm.errors import ConfigError

T = TypeVar("T")

# Waking a thread takes about as long as one pass over this much memory.
BYTES_PER_THREAD = 2 << 20

_limit: ContextVar[int | None] = ContextVar("sparknorm_threads", default=None)


@contextmanager
def threads(count: int) -> Iterator[None]:
    """Run sparknorm's kernels and BLAS on at most `count` threads within the block."""
    if count < 1:
        raise ConfigError(f"the number of threads must be at least 1, got {count}")
    token = _limit.set(count)
    try:
        with threadpool_limits(count, user_api="blas"):
            yield
    finally:
        _limit.reset(token)


def thread_count() -> int:
    """The limit from `threads`, else NUMBA_NUM_THREADS, else OMP_NUM_THREADS, else every core."""
    if limit := _limit.get():
        return limit
    for variable in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (value := os.environ.get(variable, "")).isdigit():
            return max(int(value), 1)
    return os.cpu_count() or 1


def thread_share(total_bytes: int) -> int:
    """How many threads are worth waking for work that takes as long as a pass over these bytes."""
    wanted = total_bytes // BYTES_PER_THREAD
    return 1 if wanted < 2 else min(wanted, thread_count())


def over_rows(rows: int, total_bytes: int, work: Callable[[slice], T]) -> list[T]:
    """Call `work` on consecutive slices of the rows, and return the results in row order."""
    parts = min(rows, thread_share(total_bytes))
    if parts < 2:
        return [work(slice(0, rows))]
    first, *rest = (slice(*ends) for ends in pairwise(rows * i // parts for i in range(parts + 1)))
    futures = [_pool().submit(work, part) for part in rest]
    return [work(first), *(future.result() for future in futures)]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sparknorm")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
