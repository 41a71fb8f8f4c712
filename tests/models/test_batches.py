"""A table's predictions have the bits of the layers, however many rows come at once."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm.core.context import InferenceContext
from sparknorm.frames import scorer


def customers(seed, rows):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "shop": [f"s{i}" for i in rng.integers(70 + seed, size=rows)],
            "kind": rng.choice(["a", "b", None], rows),
            "age": rng.integers(90, size=rows),
            "amount": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
        }
    )
    return frame.assign(label=(frame["age"] + rng.integers(30, size=rows)) // 40)


@pytest.fixture(scope="module", params=["accurate", "quick"])
def model(request):
    return sparknorm.fit(customers(0, 900), preset=request.param, max_epochs=1)


def test_the_compiled_encoder_has_the_bits_of_the_layer(model):
    encoder, rows = model.module[0], pd.concat([customers(0, 900)[:99], customers(9, 99)])
    assert encoder.table_rows
    assert encoder.predict(rows).tobytes() == InferenceContext().call(encoder, rows)[0].tobytes()


@pytest.mark.parametrize("invalid", [[], [3, 150]])
def test_a_table_that_is_coded_and_then_cut_into_pieces(model, invalid, monkeypatch):
    rows = customers(9, 200).astype({"age": str})
    rows.loc[invalid, "age"] = "old"
    keeping = replace(model, inputs=replace(model.inputs, handle_invalid="keep"))
    whole = keeping.predict(rows)
    assert whole.index[whole["prediction"].isna()].tolist() == invalid
    monkeypatch.setattr(scorer, "_MOST_VALUES", 1 << 12)
    monkeypatch.setattr(scorer, "_BLOCK_ROWS", 3)
    pd.testing.assert_frame_equal(keeping.predict(rows), whole, check_exact=True)
