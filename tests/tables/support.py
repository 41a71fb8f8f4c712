"""A small table with a column of every type."""

from datetime import date, timedelta
from decimal import Decimal

import numpy as np
import pandas as pd

from sparknorm import nn
from sparknorm.nn.tables.profile import profiles_of

SCHEMA = (
    "size double, `r.o``oms` long, town string, street string, is_new boolean, price decimal(9,2), "
    "day date, seen timestamp, note string, tags array<string>, point array<double>, label string"
)


def mixed(rows=400, seed=0):
    """As Python objects, with None for null. The label follows from size, town and note."""
    rng = np.random.default_rng(seed)
    size, town, is_good = rng.normal(size=rows), rng.integers(4, size=rows), rng.random(rows) < 0.5
    start = pd.Timestamp("2021-03-01", tz="UTC")
    columns = {
        "size": size.tolist(),
        "r.o`oms": rng.integers(1, 6, rows).tolist(),
        "town": [["Århus", "007", "True", "b c"][i] for i in town],
        "street": [f"s{i}" for i in rng.integers(90, size=rows)],
        "is_new": (rng.random(rows) < 0.3).tolist(),
        "price": [Decimal(int(i)) / 100 for i in rng.integers(10**7, size=rows)],
        "day": [date(2020, 1, 1) + timedelta(int(i)) for i in rng.integers(900, size=rows)],
        "seen": [start + pd.Timedelta(int(i), "us") for i in rng.integers(3 * 10**13, size=rows)],
        "note": [
            f"A {'Good' if good else 'bad'}, w{rng.integers(50)} w{rng.integers(50)}"
            for good in is_good
        ],
        "tags": [[f"t{i}" for i in rng.integers(9, size=rng.integers(4))] for _ in range(rows)],
        "point": rng.normal(size=(rows, 3)).tolist(),
    }
    for values in columns.values():
        for row in rng.integers(rows, size=rows // 40):
            values[row] = None
    labels = np.where(size + (town == 0) + 2 * is_good > 1.25, "yes", "no").tolist()
    return pd.DataFrame(columns | {"label": labels}, dtype=object)


def fitted(table, *arguments, **options):
    encoder = nn.TableEncoder(*arguments, **options)
    treatments = encoder.treatments_of(list(table))
    profiles = profiles_of(table, None, treatments, encoder.max_categories)
    encoder.choose_codings(treatments, profiles, seed=0)
    return encoder


def small_net(encoder=None):
    layers = nn.Linear(None, 16), nn.BatchNorm(None), nn.ReLU(), nn.Linear(None, 2)
    return nn.Sequential(encoder or nn.TableEncoder(), *layers)


def awkward(rows=240):
    """Cells whose keys differ between the versions of the rules."""
    cycles = {
        "code": ["1.1", "1.10", "007", "7", "NA", "+7", "1e-7", None, " x "],
        "ratio": [np.float32(0.1), np.float32(2), np.float32(1e-7), np.float32(2**60), None],
        "day": [date(2020, 1, 1), date(2021, 5, 6), None],
        "note": ["null 007 a a", "NA", "7 true b", "None of 007", "東京 a"],
        "tags": [["01", "1"], ["NA"], [], None, ["x", "1.50"]],
        "amount": ["1.50", "NA", "007", "-2e3", "True", "+3", "0.25"],
        "seen": ["31/01/2024 3:04 PM", "null", "05/06/2023", "13.06.2023 01:02:03.1234567"],
    }
    return {name: [cells[i % len(cells)] for i in range(rows)] for name, cells in cycles.items()}
