"""A table with a column for each way of coding, and models of it."""

import warnings
from datetime import date, timedelta
from functools import cache

import numpy as np
import pandas as pd

import sparknorm
from sparknorm import nn

FIRST_ID = 2**60
TREATMENTS = {
    "scaled": "scaled",
    "vector": "scaled",
    "shop": "category",
    "share": "category",
    "holiday": "category",
    "code": "category",
    "serial": "number",
}
# The columns that ONNX cannot express.
BAGS = ["note", "tags"]


@cache
def table(rows=900):
    """As Python objects, with None for null. Many rows have a copy, as label statistics need."""
    rng = np.random.default_rng(0)

    def some(count):
        return rng.integers(count, size=rows).tolist()

    start, days = (
        pd.Timestamp("1999-12-01", tz="UTC"),
        [date(2019, 12, 1) + timedelta(i) for i in some(140)],
    )
    columns = {
        "size": rng.normal(size=rows).tolist(),
        "large": (1e12 + rng.normal(size=rows)).tolist(),
        "user": [10**10 + 7 * i for i in some(140)],
        "serial": [FIRST_ID + i for i in some(50)],
        "is_new": [bool(i) for i in some(2)],
        "scaled": rng.normal(size=rows).tolist(),
        "price": [f"{i},50 €" for i in some(90)],
        "rate": [f"{i}%" for i in some(90)],
        "town": [["Århus", "True", "b c", "NA", "9E", "x" * 90][i] for i in some(6)],
        "street": [f"s{i}" for i in rng.zipf(1.3, rows) % 400],
        "code": [["007", "7", "08", "1.10", "1.1", "12"][i] for i in some(6)],
        "shop": [i - 3 for i in some(100)],
        "share": [[0.1, 0.25, 2.0][i] for i in some(3)],
        "holiday": [date(2020, 1, 1 + i) for i in some(3)],
        "day": days,
        "written": [day.strftime("%d/%m/%Y") for day in days],
        "seen": [start + pd.Timedelta(i, "us") for i in some(3 * 10**13)],
        "point": rng.normal(size=(rows, 2)).tolist(),
        "vector": rng.normal(size=(rows, 3)).tolist(),
        "note": [f"w{a} and w{b}" for a, b in zip(some(50), some(50), strict=True)],
        "tags": [[f"t{i}", "t"][: i % 3] for i in some(9)],
    }
    for name, values in columns.items():
        for row in some(rows)[: 20 * (name != "is_new")]:
            values[row] = None
    frame = pd.DataFrame(columns, dtype=object)
    frame = pd.concat([frame, frame[:150]], ignore_index=True)
    amount = frame["size"].astype(float).fillna(0) + frame["street"].str.len().fillna(0)
    return frame.assign(amount=amount.astype(float), label=np.where(amount > 2.5, "yes", "no"))


def features(with_bags=True):
    return table().drop(columns=["amount", "label", *([] if with_bags else BAGS)])


def model(label="label", preset="accurate", with_bags=True):
    return _model(label, preset, with_bags)


@cache
def _model(label, preset, with_bags):
    rows = features(with_bags).assign(**{label: table()[label]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # No column may be left out.
        encoder = nn.TableEncoder(TREATMENTS)
        return sparknorm.fit(rows, label, module=encoder, preset=preset, max_epochs=1)


@cache
def updated(preset):
    """A model that an update gave new categories and new ids, with old and new rows."""
    rng = np.random.default_rng(0)

    def rows(count, more):
        names = {"few": 3, "many": 80, "rare": 300}
        ids = {name: rng.integers(n + more * (n // 3), size=count) for name, n in names.items()}
        texts = {name: [f"v{i}" if i else None for i in own] for name, own in ids.items()}
        return pd.DataFrame(texts).assign(id=ids["few"], label=rng.normal(size=count))

    encoder = nn.TableEncoder({"many": "category", "rare": "category"})
    old = sparknorm.fit(rows(900, 0), module=encoder, preset=preset, max_epochs=1)
    later = rows(1500, 1)
    new = old.update(later, max_steps=5)
    few, number, many, _ = new.module[0].codings
    assert min(few.appended, many.appended, len(number.new_numbers)) > 0
    return new, later[:200].drop(columns="label")
