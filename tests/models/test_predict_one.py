"""`predict_one` gives what `predict` gives for a table of that row."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparknorm
from sparknorm import Model, nn
from sparknorm.arrow_tables import as_table
from sparknorm.errors import ConfigError, DataError, SchemaError, SparknormError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.serving.cells import RowCoder
from sparknorm.models.tasks import FeatureExtraction
from sparknorm.nn.tables.coder import Layout, codes_of
from tests.models import every_coding
from tests.models.support import loans
from tests.tables.support import awkward, fitted, mixed

DATA = Path(__file__).parents[1] / "data"
PARIS = ZoneInfo("Europe/Paris")
ODD_CELLS = [
    *(None, np.nan, pd.NA, pd.NaT, np.inf, -np.inf, -0.0, 0, 7, 8, 12, -3, 7.0, 0.1, True, 2**53),
    *(2**60 + 3, 2**70, 10**10 + 7, 1e300, np.float32(0.1), np.float32(2**25), np.float16(2)),
    *(np.int8(7), np.int64(12), np.uint64(7), np.bool_(True), np.str_("s1"), np.float64(0.25)),
    *(Decimal("7.00"), Decimal("0.1"), Decimal("NaN"), "", " ", " s1 ", "s1\n", "S1", "s1", "e"),
    *("NA", "NaT", "nan", "true", "True", "Århus", "7", "07", "007", "8", "-0", "1.1", "1.100"),
    *("1e1", "9E", "1,5", "1.234", "5 €", "5%", "2020-01-02", "02/01/2020", "2020-02-30"),
    *("2020-01-02T03:04:05.5+02:00", "Jan 2, 2020", date(2020, 1, 2), date.min, date.max),
    *(datetime(2020, 1, 2), datetime(1969, 12, 31, 23, 59, 59, 5), datetime.max),
    *(datetime(2000, 10, 29, 2, 30, fold=fold, tzinfo=PARIS) for fold in (0, 1)),
    *(pd.Timestamp("2000-02-29 12:00:00.000001999"), pd.Timestamp("2000-06-01", tz=PARIS)),
    *(np.datetime64("2020-01-02"), [1.0, None], np.ones(3), ["t"], b"x"),
]
CELLS = st.one_of(
    st.floats(),
    st.integers(-200, 200),
    st.integers(10**10, 10**10 + 999),
    st.decimals(-99, 99, places=3),
    st.text("s019 .,-+eE%\t", max_size=5),
    st.text(max_size=9),
    st.dates().map(str),
    st.dates(),
    st.datetimes(
        datetime(1999, 1, 1), datetime(2021, 1, 1), timezones=st.sampled_from([None, UTC, PARIS])
    ),
)


def outcome(function, *arguments):
    try:
        return function(*arguments)[0].tolist()
    except SparknormError as error:
        return type(error), str(error)


def codes_in_a_table(coding, cell):
    codes = codes_of([coding], {coding.column: [cell]}, np.dtype(float))
    return Layout([coding]).packed(codes)


def check_codes(codings, cells):
    for coding in codings:
        coder = RowCoder([coding], {}, np.dtype(float))
        for cell in cells:
            assert outcome(coder, [cell]) == outcome(codes_in_a_table, coding, cell), (coding, cell)


def check_rows(model, frame):
    scored = model.predict(as_table(frame))
    expected = scored.drop_columns(list(frame)).to_pylist()
    for _ in range(2):  # The second time, the codes are remembered.
        assert repr([model.predict_one(row) for row in frame.to_dict("records")]) == repr(expected)


def test_every_coding_reads_an_odd_cell_as_in_a_table():
    check_codes(every_coding.model().module[0].codings, ODD_CELLS)


def test_hashed_and_stored_categories_read_an_odd_cell_as_in_a_table():
    stored = sparknorm.load(DATA / "first_key_rules.safetensors")
    hashed = fitted(mixed()[["street"]], {"street": "category"}, max_categories=16)
    cells = [*ODD_CELLS[:60], *(c for column in awkward(6).values() for c in column), "s3", "s40"]
    check_codes([*stored.codings, *hashed.codings], cells)


@settings(max_examples=40, deadline=None)
@given(CELLS)
def test_every_coding_reads_any_cell_as_in_a_table(cell):
    check_codes(every_coding.model().module[0].codings, [cell])


@pytest.mark.parametrize(
    ("label", "preset", "with_bags"),
    [("label", "accurate", True), ("label", "accurate", False), ("amount", "quick", False)],
)
def test_rows_have_the_bits_of_predict(label, preset, with_bags):
    model = every_coding.model(label, preset, with_bags)
    check_rows(model, every_coding.table()[:60])
    check_rows(
        replace(model, module=model.module.clone().astype(np.float64)), every_coding.features()[:5]
    )


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([1, 2], {"threshold": 0.3}),
        ([True, False], {"prediction_col": "", "raw_prediction_col": ""}),
        (["a", "b", "c"], {"probability_col": "p", "predicted_label_col": ""}),
        (list("abcdefghijklmnopqrst"), {}),
        ([0, 1, 5], {"task": "regression", "criterion": "poisson", "quantiles": [0.1, 0.9]}),
        ([[0.5, 1.0], [1.5, 3.0]], {"task": "regression"}),
    ],
)
def test_every_decoding(labels, options):
    rows = loans().assign(repaid=labels * (120 // len(labels)))
    check_rows(sparknorm.fit(rows, "repaid", max_epochs=1, **options), rows[:6])


@pytest.mark.parametrize("preset", ["accurate", "quick"])
def test_an_updated_model(preset):
    check_rows(*every_coding.updated(preset))


def test_a_stored_net():
    check_rows(Model.load(DATA / "table_encoder.safetensors"), mixed(10, seed=2))
    stored = Model.load(DATA / "tables_0_2" / "classifier")
    check_rows(stored, loans(20))


def test_times_without_a_zone_are_in_that_of_the_model():
    model = replace(every_coding.model(), inputs=Inputs(time_zones={"seen": "Europe/Paris"}))
    rows = every_coding.features()[:4].assign(seen=datetime(2000, 3, 26, 2, 30))
    check_rows(model, rows)
    assert model.predict_one(rows.iloc[0].to_dict()) != every_coding.model().predict_one(
        rows.iloc[0].to_dict()
    )


@pytest.fixture
def model():
    return sparknorm.fit(loans(), "repaid", max_epochs=1)


ROW = {"years": 0.5, "town": "Oslo"}


def test_keys_are_found_as_columns_are(model):
    others = {"TOWN": "Oslo", "prediction": object(), 3: {}, "Years": np.float32(0.5)}
    assert model.predict_one(others) == model.predict_one(ROW)
    assert model.predict_one(ROW | {"Repaid": "yes"})["labelIndex"] == 1
    with pytest.raises(SchemaError, match="there is no column 'town'"):
        model.predict_one({"years": 1, "tonw": "Oslo"})
    with pytest.raises(ConfigError, match="takes a dict of one row's values, not DataFrame"):
        model.predict_one(loans())


def test_an_invalid_row(model):
    row, names = ROW | {"years": "many", "extra": object()}, model.predict_one(ROW)
    with pytest.raises(DataError, match="'years' holds 'many'"):
        model.predict_one(row)
    for choice in ("keep", "skip"):
        lenient = replace(model, inputs=Inputs(handle_invalid=choice))
        assert lenient.predict_one(row) == dict.fromkeys(names)


def test_a_changed_net_is_noticed(model):
    rows = loans(3)
    check_rows(model, rows)
    for array in model.module.parameters().values():
        array += 0.125
        check_rows(model, rows)
    model.module[2].running_mean = model.module[2].running_mean + 1
    check_rows(model, rows)
    with sparknorm.engine("numpy"):
        check_rows(model, rows[:1])


def test_a_model_that_has_served_can_be_copied_and_sent(model):
    expected = model.predict_one(ROW)
    assert copy.deepcopy(model).predict_one(ROW) == expected
    assert pickle.loads(pickle.dumps(model)).predict_one(ROW) == expected


def test_threads_may_all_make_the_first_call():
    shared = every_coding.model("label", "accurate", False)
    rows, barrier = every_coding.features(False)[:30].to_dict("records"), threading.Barrier(4)
    fresh = replace(shared, module=shared.module.clone())

    def serve(_):
        barrier.wait()
        return [fresh.predict_one(row) for row in rows]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, range(4))) == [list(map(shared.predict_one, rows))] * 4


def test_other_models_go_through_predict():
    rows = pd.DataFrame({"a": [1.0, 2.0], "b": [0.5, -1.0], "label": ["x", "y"]})
    options = {"module": nn.Linear(2, 2), "features_cols": ["a", "b"], "max_epochs": 1}
    check_rows(sparknorm.fit(rows, **options), rows)
    check_rows(Model(nn.Linear(2, 3)), pd.DataFrame({"features": [[1.0, 2.0]]}))
    doubling = Model(
        nn.MulConstant(2), FeatureExtraction(output_cols=["a", "c"]), Inputs(["a", "b"])
    )
    assert doubling.predict_one({"a": 1, "b": 2, "other": {}}) == {"a": 2, "c": 4}
