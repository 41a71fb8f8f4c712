"""The `.crc` file that Hadoop keeps beside a file on a local disk, and verifies as it reads.

That file holds a header, and then a big-endian CRC-32 for each block of usually 512 bytes.
"""

import os
import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np

_MAGIC = b"crc\0"
_HEADER_BYTES = 8
_BYTES_AT_ONCE = 256 << 10
# Hadoop takes the size of a block from the header. Large blocks need few calls from Python.
_WRITTEN_BLOCK = 16 << 10


def checksum_path(path: Path) -> Path:
    """Where Hadoop looks for the checksums of `path`."""
    return path.with_name(f".{path.name}.crc")


def write_checksums(path: Path) -> None:
    """Write the checksums of `path`, so that Spark refuses the file if it is ever damaged."""
    with path.open("rb") as file, checksum_path(path).open("wb") as sums:
        sums.write(_MAGIC + _WRITTEN_BLOCK.to_bytes(4))
        while block := file.read(_WRITTEN_BLOCK):
            sums.write(zlib.crc32(block).to_bytes(4))


def matches_checksums(path: Path, descriptor: int, start: int, end: int) -> bool:
    """Whether the bytes from `start` to `end` of the open file `path` agree with its checksums.

    As in Hadoop, a file passes if its checksum file is missing or has no valid header.
    """
    try:
        sums = checksum_path(path).open("rb")
    except (FileNotFoundError, PermissionError):
        return True
    with sums:
        header = sums.read(_HEADER_BYTES)
        block = int.from_bytes(header[len(_MAGIC) :], signed=True)
        if len(header) < _HEADER_BYTES or not header.startswith(_MAGIC) or block <= 0:
            return True
        first, stop, step = start // block, -(-end // block), max(_BYTES_AT_ONCE // block, 1)
        sums.seek(_HEADER_BYTES + 4 * first)
        for index in range(first, stop, step):
            count = min(step, stop - index)
            data = os.pread(descriptor, count * block, index * block)
            if not _blocks_match(data, sums.read(4 * count), block):
                return False
    return True


def _blocks_match(data: bytes, sums: bytes, block: int) -> bool:
    """Check all the blocks in one call of zlib, which is twice as fast as a call for each.

    A block that is followed by its own CRC, low byte first, adds the same to a running CRC
    whatever it holds. So intact blocks, each sealed in that way, give what blocks of zeros give.
    """
    full, rest = divmod(len(data), block)
    if len(sums) != 4 * (full + bool(rest)):
        return False
    if rest and zlib.crc32(data[-rest:]) != int.from_bytes(sums[-4:]):
        return False
    sealed = np.empty((full, block + 4), np.uint8)
    sealed[:, :block] = np.frombuffer(data, np.uint8, full * block).reshape(full, block)
    sealed[:, block:] = np.frombuffer(sums, np.uint8, full * 4).reshape(full, 4)[:, ::-1]
    return zlib.crc32(sealed.reshape(-1).data) == _crc_of_sealed_zeros(full, block)


@lru_cache(maxsize=64)
def _crc_of_sealed_zeros(count: int, block: int) -> int:
    zeros = bytes(block)
    return zlib.crc32((zeros + zlib.crc32(zeros).to_bytes(4, "little")) * count)
