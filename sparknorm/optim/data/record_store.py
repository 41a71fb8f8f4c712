"""Records of one size: in memory up to a budget, and on local disk beyond it."""

import os
import secrets
import tempfile
from typing import IO

import numpy as np

from sparknorm.arrays import Array
from sparknorm.errors import TrainingError

_AES_BLOCK_BYTES = 16


class RecordStore:
    """Records are rows of bytes, which are appended and then read by index.

    With `encrypt`, the file holds them under AES, with a key that never leaves this process.
    """

    def __init__(
        self, record_bytes: int, budget_bytes: int, folder: str | None, encrypt: bool = False
    ) -> None:
        self._key = secrets.token_bytes(32) if encrypt else None
        self._capacity = budget_bytes // record_bytes
        self._memory = np.empty((0, record_bytes), np.uint8)
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def append(self, records: Array) -> None:
        kept = records[: max(self._capacity - self._count, 0)]
        if len(kept):
            # realloc moves the pages of a large block without copying them.
            self._memory.resize((self._count + len(kept), records.shape[1]), refcheck=False)
            self._memory[self._count :] = kept
        if len(kept) < len(records):
            self._spill(records[len(kept) :])
        self._count += len(records)

    def _spill(self, records: Array) -> None:
        if self._key is not None:
            records = _ciphered(records, self._key, self._file.tell() if self._file else 0)
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(records.data)
            self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise TrainingError(f"cannot spill rows to {folder}: {error.strerror}") from error

    def take(self, indices: Array) -> Array:
        if self._file is None:
            return self._memory.take(indices, axis=0)
        records = np.empty((len(indices), self._memory.shape[1]), np.uint8)
        for record, index in zip(records[:, None], indices.tolist(), strict=True):
            self.read_into(record, index)
        return records

    def read_into(self, records: Array, first: int) -> None:
        """Fill `records` with those from index `first` on."""
        held = self._memory[first : first + len(records)]
        records[: len(held)] = held
        if self._file is not None and len(held) < len(records):
            # Read, not mapped: mapped pages would count towards the worker's memory.
            offset = (first + len(held) - self._capacity) * records.shape[1]
            spilled = records[len(held) :]
            os.preadv(self._file.fileno(), [spilled.data], offset)
            if self._key is not None:
                spilled[:] = _ciphered(spilled, self._key, offset)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


def _ciphered(records: Array, key: bytes, offset: int) -> Array:
    """Encrypt or decrypt the records at `offset` in a file. Counter mode can start anywhere."""
    try:
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
    except ImportError:
        raise TrainingError(
            "Spark's encryption is on, and rows that exceed memoryBudgetMB cannot be encrypted on "
            "disk without the package cryptography; install it on the executors, or raise "
            "memoryBudgetMB"
        ) from None
    block, skipped = divmod(offset, _AES_BLOCK_BYTES)
    cipher = Cipher(algorithms.AES(key), modes.CTR(block.to_bytes(_AES_BLOCK_BYTES))).encryptor()
    cipher.update(bytes(skipped))
    return np.frombuffer(cipher.update(records.tobytes()), np.uint8).reshape(records.shape)
