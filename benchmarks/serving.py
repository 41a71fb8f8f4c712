"""One row at a time, as a service scores it, beside LightGBM on a frame of that row."""

import sys
import time
from importlib.util import find_spec

import numpy as np
import pandas as pd

import sparknorm
from benchmarks.harness import OURS, Result

PEER = "LightGBM's predict_proba"
_ROWS, _CALLS, _ROUNDS = 20_000, 50, 15


def _tables():
    """Each as we take it, and as LightGBM does, which gets its dates as numbers for free."""
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(_ROWS, 20))).add_prefix("x")
    yield "20 numbers", numbers, numbers
    sizes = (2, 3, 4, 12, 12, 30, 100, 3000)
    texts = {f"c{i}": [f"v{k}" for k in rng.integers(n, size=_ROWS)] for i, n in enumerate(sizes)}
    mixed = numbers.iloc[:, :7].assign(**texts)
    typed = mixed.astype(dict.fromkeys(texts, "category"))
    yield "7 numbers and 8 categories", mixed, typed
    days = {f"d{i}": rng.integers(18_000, 20_000, _ROWS) for i in range(3)}
    written = {name: pd.to_datetime(d, unit="D").strftime("%d/%m/%Y") for name, d in days.items()}
    yield "those and 3 dates as text", mixed.assign(**written), typed.assign(**days)


def _cpu_seconds(contestants):
    """Each round has new rows, so that nothing gains more from a cache than in a service."""
    seconds = {name: [] for name in contestants}
    for start in range(0, (1 + _ROUNDS) * _CALLS, _CALLS):
        for name, (predict, rows) in contestants.items():
            began = time.process_time()
            for row in rows[start : start + _CALLS]:
                predict(row)
            seconds[name].append((time.process_time() - began) / _CALLS)
    return {name: rounds[1:] for name, rounds in seconds.items()}


def one_row():
    if find_spec("lightgbm") is None:
        print("serving: install lightgbm", file=sys.stderr)
        return
    import lightgbm

    count = (1 + _ROUNDS) * _CALLS
    for name, ours, theirs in _tables():
        label = ours["x0"] + ours["x1"] * ours["x2"] > 0
        # The time of a prediction does not depend on how long the net was trained.
        model = sparknorm.fit(ours.assign(label=label), max_epochs=1)
        trees = lightgbm.LGBMClassifier(n_jobs=1, verbose=-1).fit(theirs, label)
        rows = ours[:count].to_dict("records")
        frames = [theirs[i : i + 1] for i in range(count)]
        seconds = _cpu_seconds(
            {OURS: (model.predict_one, rows), PEER: (trees.predict_proba, frames)}
        )
        served = [model.predict_one(row)["probability"] for row in rows]
        assert np.array_equal(served, model.predict(ours[:count])["probability"].tolist())
        yield Result(f"One row of {name}", seconds, {PEER: 3.0})
