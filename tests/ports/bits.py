"""Prints the bits of fits, statistics and embeddings, for `diff` to compare between two systems.

Its arguments name the parts to run; the default is all. It needs neither Spark nor pytest. The
inputs come from integers and the four basic operations, so they are the same everywhere.
"""

import hashlib
import sys
from datetime import date, timedelta

import numpy as np
import pandas as pd

import sparknorm
from sparknorm import nn, optim
from sparknorm.core import initializers
from sparknorm.foreign.int8 import quantize
from sparknorm.summaries.histograms import FINE
from sparknorm.summaries.summary import METHODS, Recipe, Summary


def digest(*values):
    """Text spells each float exactly, and leaves out a NaN's sign, which processors choose."""
    text = repr([np.asarray(value).tolist() for value in values])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def first_weights():
    rules = initializers.Uniform(-0.3, 0.7), initializers.Gaussian(0.1, 0.3)
    for rule in *rules, initializers.Xavier(), initializers.Kaiming():
        yield type(rule).__name__, digest(rule.draw((20, 30), np.random.default_rng(0)))


def mlp():
    x = (np.random.default_rng(0).random((300, 5)) * 4 - 1).astype(np.float32)
    hidden = nn.Linear(None, 19), nn.BatchNorm(None), nn.ReLU(), nn.Dropout(0.1)
    net = nn.Sequential(*hidden, nn.Linear(None, 33), nn.GELU(), nn.Linear(None, 2))
    optimizer = optim.AdamW(0.01, schedule=optim.Cosine(), clip_norm=0.5)
    net, history = optim.fit(
        net, x, x[:, 0] > x[:, 1], optimizer=optimizer, criterion=nn.CrossEntropy(), max_epochs=3
    )
    yield "fingerprint", net.fingerprint()
    yield "losses", digest([record["loss"] for record in history])
    yield "predictions", digest(net.predict(x))


def statistics():
    x = np.random.default_rng(0).random((3000, 5))
    x = (x / (1 - x) - 1) * [1, 1e-30, 1e30, 1, 0] + [0, 0, 0, 1e9, 7]
    x[::11, 0] = np.nan
    summary = Summary.merged([Summary.of(part, FINE) for part in np.split(x, [700])], FINE)
    yield "summary", digest(np.frombuffer(b"".join(summary.pack()[0]), np.uint8))
    for method in METHODS:
        yield method, digest(Recipe(method, "median", 1).parameters(summary))


def sales(rows=300):
    """Its columns have the types that pandas infers, which differ between its versions."""
    rng = np.random.default_rng(0)

    def some(values):
        return [values[i] for i in rng.integers(len(values), size=rows)]

    days = [date(2023, 12, 1) + timedelta(i) for i in range(90)]
    frame = pd.DataFrame(
        {
            "size": rng.random(rows) / (1 - rng.random(rows)),
            "rooms": some([1, 2, 3, 4, None]),
            "is_new": some([True, False]),
            "town": some(["Århus", "Lima", "Pune", "NA", None]),
            "street": some([f"s{i}" for i in range(70)]),
            "grade": pd.Categorical(some(["b", "a", "c", None])),
            "price": some([f"{i},50 €" for i in range(60)]),
            "note": some([f"w{i % 40} and w{i % 53}" for i in range(900)]),
            "day": some([*days, None]),
            "written": some([day.isoformat() for day in days]),
            "seen": pd.to_datetime(some([f"{day} 0{day.day % 9}:30:01.25" for day in days])),
            "paid": pd.to_datetime(some([*map(str, days), None])).tz_localize("Asia/Kolkata"),
        }
    )
    frame["waited"] = frame.seen - frame.seen.min()
    amount = frame["size"].clip(0, 3) + (frame.town == "Lima") + rng.random(rows)
    return frame, {"sold": np.where(amount > 1.7, "yes", "no"), "amount": amount}


def tables():
    features, labels = sales()
    for label, values in labels.items():
        frame = features.assign(**{label: values})
        model = sparknorm.fit(frame, label)
        yield f"{label} encoder", model.module[0].fingerprint()
        yield f"{label} fingerprint", model.fingerprint()
        predicted = model.predict(frame).drop(columns=frame.columns)
        yield f"{label} predictions", digest(*(column.tolist() for _, column in predicted.items()))
        yield f"{label} row", model.predict_one(features.iloc[0].to_dict())
        yield f"{label} metrics", model.evaluate(frame).metrics
        yield f"{label} reasons", model.explain(features[:2]).reasons.tolist()


def embeddings():
    rng = np.random.default_rng(0)
    blocks = [nn.EncoderBlock(72, 2, 300) for _ in range(2)]
    net = nn.TransformerEncoder(nn.Embedding(50, 72), nn.Embedding(70, 72), blocks)
    for array in net.parameters().values():
        array[...] = rng.random(array.shape) - 0.5
    ids = [rng.integers(50, size=length) for length in (1, 7, 16, 65)]
    yield "float32", digest(net.predict(ids))
    for block in blocks:
        quantize(block)
    yield "int8", digest(net.predict(ids))


PARTS = {part.__name__: part for part in (first_weights, embeddings, mlp, statistics, tables)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        sparknorm.seed(0)
        with sparknorm.engine("numba"):
            for title, bits in PARTS[name]():
                print(name, title, bits, flush=True)
