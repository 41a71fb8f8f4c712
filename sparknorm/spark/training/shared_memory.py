"""Messages between the workers of one host, through memory that both have mapped.

A socket takes each message through two more threads, which must first win a core from the
workers. Here the sender writes the bytes and then a counter, which the receiver watches.
"""

import mmap
import os
import platform
import secrets
from pathlib import Path

from sparknorm.arrays import Array

# Other processors may show the counter before the bytes, and Python has no fence.
AVAILABLE = hasattr(os, "memfd_create") and platform.machine() == "x86_64"

# Pages count as memory only once they are written.
MESSAGE_BYTES = 16 << 20
_HEADER_BYTES = mmap.PAGESIZE
_PIPE_BYTES = _HEADER_BYTES + 2 * MESSAGE_BYTES


class MemoryPipe:
    """A one-way queue of messages from one worker to another, in shared memory.

    It holds two messages, which is enough because ranks are never more than a round apart.
    """

    def __init__(self, descriptor: int, index: int, access: int) -> None:
        memory = memoryview(
            mmap.mmap(descriptor, _PIPE_BYTES, access=access, offset=index * _PIPE_BYTES)
        )
        # The length of each of the two messages, and how many were written.
        self._header = memory[:24].cast("q")
        self._slots = memory[_HEADER_BYTES:][:MESSAGE_BYTES], memory[-MESSAGE_BYTES:]
        self._passed = 0

    def write(self, values: Array) -> bool:
        """Send `values`, or return False if they do not fit. The reader then uses its socket."""
        slot, fits = self._passed % 2, values.nbytes <= MESSAGE_BYTES
        if fits and values.nbytes:
            self._slots[slot][: values.nbytes] = values.data.cast("B")
        self._passed += 1
        self._header[slot] = values.nbytes
        self._header[2] = self._passed
        return fits

    def has_message(self) -> bool:
        return self._header[2] > self._passed

    def read(self) -> memoryview | None:
        """The waiting message, or None if it did not fit. The one after next overwrites it."""
        slot = self._passed % 2
        self._passed += 1
        size = self._header[slot]
        return self._slots[slot][:size] if size <= MESSAGE_BYTES else None


class Outbox:
    """A pipe to each rank, in an unnamed file that goes when its last user does."""

    def __init__(self, ranks: int) -> None:
        name = f"sparknorm-{secrets.token_hex(16)}"
        self._descriptor = os.memfd_create(name)
        os.fchmod(self._descriptor, 0o600)
        os.ftruncate(self._descriptor, ranks * _PIPE_BYTES)
        self.address = f"/proc/{os.getpid()}/fd/{self._descriptor} {name}"

    def pipe_to(self, rank: int) -> MemoryPipe:
        return MemoryPipe(self._descriptor, rank, mmap.ACCESS_WRITE)

    def close(self) -> None:
        """Close the file. Pipes that were opened keep their memory, and go on working."""
        os.close(self._descriptor)


def pipe_from(address: str, rank: int) -> MemoryPipe | None:
    """Open the pipe to `rank` in a peer's outbox. That takes the same host, container and user."""
    place, _, name = address.partition(" ")
    try:
        if not name or str(Path(place).readlink()) != f"/memfd:{name} (deleted)":
            return None
        with Path(place).open("rb") as file:
            return MemoryPipe(file.fileno(), rank, mmap.ACCESS_READ)
    except OSError:
        return None
