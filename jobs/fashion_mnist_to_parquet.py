"""python jobs/fashion_mnist_to_parquet.py IDX_FOLDER OUTPUT_FOLDER

Turns Fashion-MNIST (Zalando Research, MIT licence) into train.parquet and test.parquet, with the
columns label and pixels. Debian's package of it installs to /usr/share/datasets/fashion-mnist.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def convert(source: Path, target: Path) -> None:
    target.mkdir(parents=True, exist_ok=True)
    for name, prefix in {"train": "train", "test": "t10k"}.items():
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        pixels = read_idx(source / f"{prefix}-images-idx3-ubyte.gz", 16)
        offsets = np.arange(0, len(pixels) + 1, 28 * 28, dtype=np.int32)
        rows = pa.ListArray.from_arrays(offsets, pixels.astype(np.int16))
        table = pa.table({"label": labels.astype(np.int32), "pixels": rows})
        pq.write_table(table, target / f"{name}.parquet", row_group_size=10_000)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
