import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyspark.ml.linalg import Vectors

import sparknorm
from sparknorm import nn, optim
from sparknorm.errors import ConfigError, DataError, SchemaError, SparknormWarning
from sparknorm.nn.tables import profile
from sparknorm.nn.tables.raw import columns_of
from sparknorm.nn.tables.tally import Tally
from tests.tables.support import fitted, mixed, small_net


@pytest.fixture(scope="module")
def table():
    return mixed().drop(columns="label")


@pytest.fixture(scope="module")
def encoder(table):
    return fitted(table)


def test_each_type_gets_its_treatment(encoder):
    assert {coding.column: coding.account() for coding in encoder.codings} == {
        "size": "number in 6 bins",
        "r.o`oms": "number in 4 bins",
        "town": "4 categories",
        "street": "86 categories",
        "is_new": "number in 1 bin",
        "price": "number in 6 bins",
        "day": "time: instant, day of the year, day of the month, weekday",
        "seen": "time: instant, day of the month, weekday, time of day",
        "note": "53 words",
        "tags": "9 list items",
        "point": "3 numbers in 18 bins",
    }


def test_numbers_are_piecewise_linear_between_quantiles_and_null_is_flagged():
    encoder = fitted({"x": [*np.arange(0, 10.5, 0.5), None]}, bins=2)
    coding = encoder.codings[0]
    assert (coding.edges.tolist(), coding.counts.tolist()) == ([0, 5, 10], [1, 10, 10])
    assert (coding.nulls, coding.mean, coding.variance) == (1, 5, np.var(np.arange(0, 10.5, 0.5)))
    y = encoder.predict({"x": [-np.inf, 2.5, 6.25, 99, None]})
    assert y.tolist() == [[0, 0, 0], [0.5, 0, 0], [1, 0.25, 0], [1, 1, 0], [1, 0, 1]]


def test_a_column_of_mostly_zeros_has_bins_for_the_rest():
    edges = fitted({"x": np.r_[np.zeros(9000), np.linspace(1.5, 9, 300)]}, bins=10).codings[0].edges
    assert len(edges) == 11


def test_rare_and_unseen_categories_share_a_slot_and_null_has_its_own():
    encoder = fitted({"c": ["a", "a", "b", "b", "rare", None]})
    a, b, rare, unseen, null = encoder.predict({"c": ["a", "b", "rare", "new", None]}).tolist()
    assert rare == unseen
    assert len({tuple(row) for row in (a, b, rare, null)}) == 4
    assert sorted(encoder.codings[0].category_names) == ["a", "b"]


def test_times_are_split_by_the_calendar():
    times = pd.to_datetime(["1969-12-31 23:00", "2024-02-29 06:30", "2024-12-31 00:00"])
    coding = fitted({"t": times}).codings[0]
    parts = coding.values(columns_of({"t": times}, ["t"])[0])
    expected = [times.day_of_year - 1, times.day - 1, times.day_of_week, [82_800, 23_400, 0]]
    np.testing.assert_array_equal(parts[:, 1:].T, expected)


def as_read_from_csv(table):
    scalars = table.drop(columns=["tags", "point"])
    text = io.StringIO(scalars.to_csv(index=False))
    return pd.read_csv(text, float_precision="round_trip").assign(
        tags=table.tags, point=table.point
    )


FORMS = {
    "inferred": lambda t: t.infer_objects(),
    "nullable": lambda t: t.convert_dtypes(),
    "categorical": lambda t: t.astype(dict.fromkeys(["town", "r.o`oms", "note"], "category")),
    "csv": as_read_from_csv,
    "reordered": lambda t: t.iloc[:, ::-1].assign(more=1),
    "another zone": lambda t: t.assign(seen=pd.to_datetime(t.seen).dt.tz_convert("Asia/Kolkata")),
    "no zone": lambda t: t.assign(seen=pd.to_datetime(t.seen).dt.tz_localize(None)),
    "arrow": lambda t: pa.Table.from_pandas(t),
    "dict": lambda t: t.to_dict("list"),
    "vectors": lambda t: t.assign(point=[p and Vectors.dense(p) for p in t.point]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_table_gives_the_same_bits(form, table, encoder):
    np.testing.assert_array_equal(encoder.predict(FORMS[form](table)), encoder.predict(table))


def test_a_row_ignores_its_neighbours_even_where_they_decide_its_type(table, encoder):
    whole = encoder.predict(table)
    for row in np.flatnonzero(table.isna().any(axis=1))[::5]:
        alone = as_read_from_csv(table.iloc[[row]].reset_index(drop=True))
        np.testing.assert_array_equal(encoder.predict(alone)[0], whole[row])
    assert encoder.predict(table[:0]).shape == (0, encoder.width)


def test_dates_and_numbers_as_text_are_recognized(table, encoder):
    from_text = fitted(as_read_from_csv(table).assign(price=table.price.map(str, "ignore")))
    assert from_text == encoder


@pytest.mark.parametrize("most_keys", [16, 1000])
def test_profiles_merge_to_the_same_bits_in_any_order(table, most_keys, rng):
    for column in columns_of(table, list(table)):
        whole = profile.merge_into({}, profile.parts_of(column, None, most_keys))
        pieces = [column.slice(start, 37) for start in rng.permutation(np.arange(0, 400, 37))]
        parts = (part for piece in pieces for part in profile.parts_of(piece, None, most_keys))
        merged = profile.merge_into(
            {}, ((k, profile.unpacked(profile.packed(p))) for k, p in parts)
        )
        assert all(merged[name].pack() == part.pack() for name, part in whole.items())


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1), st.integers(0, 50))
def test_a_histogram_keeps_its_bound_and_ranks_its_values_exactly(values, cut):
    values = np.array(values)
    tally = Tally.of_numbers(values[:cut], 4).merge(Tally.of_numbers(values[cut:], 4))
    assert tally.pack() == Tally.of_numbers(values, 4).pack()
    assert len(tally.keys) <= 4
    assert [(values <= top).sum() for top in tally.highest] == np.cumsum(tally.counts).tolist()


def test_constant_and_id_like_columns_are_left_out_with_a_note(rng):
    n = 3000
    table = {
        "same": ["a"] * n,
        "one": np.ones(n),
        "empty": [None] * n,
        "serial": rng.permutation(n) + 1000.0,
        "order_id": rng.integers(2**40, size=n),
        "uuid": [f"{i:x}" for i in rng.integers(2**60, size=n)],
        "weight": rng.integers(2**40, size=n),
        "shop": [f"s{i}" for i in rng.integers(600, size=n)],
    }
    with pytest.warns(
        SparknormWarning, match=r"left out.*'same' \(constant\).*'uuid' \(looks like"
    ):
        encoder = fitted(table, max_categories=256)
    assert encoder.columns == ["shop", "weight"]
    assert "hash buckets" in encoder.codings[0].account()
    assert len(encoder.codings[0].keys) <= 256
    with pytest.warns(SparknormWarning):
        overruled = fitted(table, {"serial": "scaled", "weight": "drop", "shop": "text"})
    assert [type(coding).__name__ for coding in overruled.codings] == ["Scaled", "Bag"]


def test_a_count_is_no_id_where_there_is_nothing_else():
    assert fitted({"day": np.arange(200)}).columns == ["day"]


def test_wide_arrays_are_scaled_and_sparse_vectors_stay_sparse(rng):
    dense = rng.normal(5, 3, (40, 300))
    sparse = [Vectors.sparse(2**30, {i % 4: 2.0, 2**29: -1.0 - i}) for i in range(40)]
    encoder = fitted({"dense": list(dense), "sparse": sparse})
    y = encoder.predict({"dense": list(dense), "sparse": sparse})
    np.testing.assert_allclose(y[:, :300], (dense - dense.mean(0)) / dense.std(0), atol=1e-6)
    assert encoder.weight.shape == (5, 16)
    with pytest.raises(DataError, match="'dense' has a row of length 2, where 300"):
        encoder.predict({"dense": [[1, 2]], "sparse": sparse[:1]})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda t: t.drop(columns="town"), SchemaError, "no column 'town'"),
        (lambda t: t.assign(size="1,5"), DataError, "'size' holds '1,5', which is not a number"),
        (lambda t: t.assign(day="3/1/2020"), DataError, "'day' holds '3/1/2020', which is not a d"),
        (lambda t: t.assign(day=3), SchemaError, "'day' holds numbers, where dates"),
        (lambda t: t.assign(town=b"x"), SchemaError, "'town' holds binary data"),
        (lambda t: t.to_numpy(), DataError, "takes a pandas DataFrame"),
    ],
)
def test_a_column_that_cannot_be_read_is_named(change, error, message, table, encoder):
    with pytest.raises(error, match=message):
        encoder.predict(change(table))


def test_a_list_of_records_is_a_table_whose_absent_values_are_null(table, encoder):
    records = [row.dropna().to_dict() for _, row in table[:40].iterrows()]
    assert len(set(map(len, records))) > 1
    np.testing.assert_array_equal(encoder.predict(records), encoder.predict(table[:40]))


def test_an_encoder_must_come_first_and_be_fitted(table):
    with pytest.raises(ConfigError, match="fit the net first"):
        small_net().predict(table)
    with pytest.raises(ConfigError, match="must be the first layer"):
        train(nn.Sequential(nn.Identity(), small_net()), table)
    with pytest.raises(ConfigError, match="'twon' is not a feature column; did you mean 'town'"):
        fitted(table, {"twon": "drop"})


def test_the_gradient_of_the_embedding_matches_finite_differences(table, encoder, rng):
    wide = encoder.astype(np.float64)
    coder, layer = wide.split()
    codes = coder.predict(table[:50])
    g = rng.normal(size=(50, encoder.width))
    np.testing.assert_array_equal(layer.forward(codes), wide.predict(table[:50]))
    layer.backward(codes, g)
    direction, before = rng.normal(size=layer.weight.shape), (layer.predict(codes) * g).sum()
    layer.weight += direction
    change = (layer.predict(codes) * g).sum() - before
    assert change == pytest.approx((layer.grad_weight * direction).sum(), rel=1e-9)


def train(net, table, labels=None, **options):
    labels = mixed().label if labels is None else labels
    adam, loss = optim.AdamW(0.02, clip_norm=1), nn.CrossEntropy()
    return optim.fit(net, table, labels, optimizer=adam, criterion=loss, batch_size=64, **options)


def test_a_fit_learns_and_ignores_the_workers_and_the_order_of_rows(table, rng):
    options = {"max_epochs": 4, "validation_fraction": 0.2, "patience": 2}
    net = train(small_net(), table, **options).module
    order = rng.permutation(len(table))
    again = train(small_net(), table.iloc[order], mixed().label[order], num_workers=3, **options)
    assert again.module.fingerprint() == net.fingerprint()
    new = mixed(seed=1)
    assert np.mean(np.take(net.class_names, net.predict(new).argmax(axis=1)) == new.label) > 0.75


def test_a_frame_without_an_encoder_must_hold_numbers():
    frame = pd.DataFrame({"a": pd.array([1, 2], "Int64"), "b": [True, False]})
    expected = train(nn.Linear(None, 2), np.array([[1, 1], [2, 0]]), [0, 1]).module
    assert train(nn.Linear(None, 2), frame, [0, 1]).module == expected
    with pytest.raises(DataError, match=r"column 'c' .* nn.TableEncoder"):
        train(nn.Linear(None, 2), frame.assign(c="x"), [0, 1])


def test_a_stored_model_gives_the_numbers_that_it_gave():
    """It guards the file's form, and the hashes by which its categories and words are found."""
    stored = Path(__file__).parents[1] / "data" / "table_encoder.safetensors"
    expected = np.loadtxt(stored.with_suffix(".txt"), np.float32)
    np.testing.assert_array_equal(sparknorm.load(stored).predict(mixed(40, seed=2)), expected)


def test_importing_the_package_does_not_import_arrow():
    code = "import sys, sparknorm; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
