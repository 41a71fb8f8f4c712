"""What several benchmarks run on: Parquet inputs, made once for a run, and a net."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparknorm import nn

FILES = 4


def mlp(features):
    net = nn.Sequential()
    for inputs in (features, 256):
        net.add(nn.Linear(inputs, 256)).add(nn.BatchNorm(256)).add(nn.ReLU())
    return net.add(nn.Linear(256, 10))


def list_column(x):
    offsets = np.arange(len(x) + 1, dtype=np.int32) * x[0].size
    return pa.ListArray.from_arrays(offsets, x.reshape(-1))


def write(folder, rows, columns, group_rows=25_000):
    """`columns(rng, count)` gives a dict of arrays, where a 2-D one becomes a list column."""
    folder.mkdir()
    for part in range(FILES):
        arrays = columns(np.random.default_rng(part), rows // FILES)
        table = {name: list_column(a) if a.ndim > 1 else a for name, a in arrays.items()}
        table["id"] = np.arange(rows // FILES) + part * (rows // FILES)
        path = folder / f"part-{part}.parquet"
        pq.write_table(pa.table(table), path, row_group_size=group_rows, use_dictionary=False)
    return str(folder)


def drain(df):
    df.write.format("noop").mode("overwrite").save()


def first_rows(df, *names):
    """A few rows as an array, to check that contestants agree."""
    rows = sorted(df.where("id < 4").select("id", *names).collect())
    return np.array(
        [np.hstack([v.toArray() if hasattr(v, "toArray") else v for v in row[1:]]) for row in rows]
    )
