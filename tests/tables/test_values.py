"""How single cells are read: odd ones, written numbers, and the identity of categories."""

import tracemalloc
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparknorm
from sparknorm.errors import DataError, InvalidRowsError, SchemaError
from sparknorm.nn.tables import choice, profile, raw
from tests.tables.support import awkward, fitted

AMOUNTS = np.random.default_rng(0).integers(-(10**5), 10**8, 200) / 100
AGES = [str(20 + i % 50) for i in range(500)]
DAYS = [str(day.date()) for day in pd.date_range("2023-01-01", periods=200)]
GERMAN = str.maketrans(",.", ".,")


def column(values):
    return raw.columns_of({"x": values}, ["x"])[0]


def coding_of(values, treatment=None):
    """Also checks that the rows give the same coding when they come in small batches."""
    whole, options = column(values), choice.Options({"x": treatment}, None, None)
    found = []
    for step in len(whole), len(whole) // 4 + 1:
        merged = {}
        for start in reversed(range(0, len(whole), step)):
            parts = profile.parts_of(whole.slice(start, step), treatment, 4096)
            profile.merge_into(merged, ((k, profile.unpacked(profile.packed(p))) for k, p in parts))
        found.append(choice.choose({"x": merged}, options, {})[0][0])
    assert found[0] == found[1]
    return found[0]


def slots(coding, values):
    return coding.code(column(values)).codes[:, 0].tolist()


@pytest.mark.parametrize(
    "odd", [["?"], ["unknown", "-"], ["N/A"] * 900, ["refused"] * 40, ["1..5"]]
)
@pytest.mark.parametrize("cells", [list(map(str, AMOUNTS)), AGES, DAYS])
def test_odd_cells_among_numbers_or_dates_are_missing(cells, odd):
    coding = coding_of(cells + odd)
    typed = pd.to_datetime(cells) if cells is DAYS else pd.to_numeric(cells)
    expected = coding_of([*typed, *[None] * len(odd)])
    np.testing.assert_array_equal(
        coding.code(column(cells + odd)).codes,
        expected.code(column([*typed, *[None] * len(odd)])).codes,
    )
    assert repr(odd[0]) in coding.account()
    assert coding.account().endswith("read as missing")


def test_another_odd_cell_is_refused_with_all_its_rows(monkeypatch, tmp_path):
    fitted({"x": [*AGES, "?"]}).save(tmp_path / "m.safetensors")
    monkeypatch.setattr(raw, "_ROWS_AT_ONCE", 2)
    with pytest.raises(InvalidRowsError, match="'x' holds 'nk', which is not a number") as caught:
        sparknorm.load(tmp_path / "m.safetensors").predict({"x": ["?", "nk", "NA", "3", "!"]})
    assert (caught.value.column, caught.value.rows) == ("x", [1, 4])


@pytest.mark.parametrize(
    "cells",
    [
        ["2", "4", "more"],
        [*map(str, range(1, 23)), "X", "Y"],
        ["1.1", "1.10", "1.2"],
        ["007", "7", "8", "?"],
        ["10", "20", "30"],
        ["NA", "EU", "None", "null", "nan"],
        ["36 months", "60 months"],
    ],
)
def test_levels_and_codes_stay_categories_of_their_own(cells):
    coding = coding_of([*cells * 10, None])
    assert sorted(coding.category_names) == sorted(cells)
    assert len(set(slots(coding, [*cells, None, "unseen"]))) == len(cells) + 2


@pytest.mark.parametrize(
    "write",
    [
        lambda v: f"{v:,.2f}",
        lambda v: f"{v:,.2f}".translate(GERMAN),
        lambda v: f"{v:.2f}".translate(GERMAN),
        lambda v: f"{v:,.2f}".replace(",", "'"),
        lambda v: f"{v:,.2f} €".replace(",", "\N{NO-BREAK SPACE}").translate(GERMAN),
        lambda v: f"${v:,.2f}" if v >= 0 else f"(${-v:,.2f})",
        lambda v: f"{v:+}%",
    ],
)
def test_written_numbers_are_read_exactly(write):
    cells = column([write(v) for v in [*AMOUNTS, -1234.5]])
    assert coding_of(cells.array).values(cells)[:, 0].tolist() == [*AMOUNTS, -1234.5]


def test_one_cell_or_a_currency_settles_a_thousands_mark():
    for cells in ["52,300", "1,000,000"], ["52.300", "1.000.000"], ["$52,300", "$1,000"]:
        assert coding_of(cells).values(column(cells))[0, 0] == 52_300
    assert coding_of(["52.300", "1.000"]).values(column(["52.300"]))[0, 0] == 52.3


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["52,300", "718"], "'52,300', and no number .* thousands"),
        (["1.5", "2,5"], "'1.5', with the decimal point, but also '2,5'.* thousands"),
        (["$5", "€6"], r"'\$5', but also '€6'"),
        (["5%", "0.06"], "'5%', but also '0.06'"),
        ([f"{i}.5k" for i in range(99)], "'0.5k', which cannot be read as a number"),
        ([*map(str, AMOUNTS), *(f"<{i}" for i in range(30))], "'<0', which is not a number"),
    ],
)
def test_numbers_that_could_be_meant_in_two_ways_are_refused(cells, message):
    with pytest.raises(DataError, match=f"column 'x' holds {message}"):
        coding_of(cells * 2)
    assert coding_of(cells * 2, "category").account().endswith("categories")


def test_a_cell_must_tell_its_notation_if_the_fit_could_not():
    coding = coding_of(["5 €", "60 €"])
    assert coding.values(column(["1,5 €", "1.5 €", "2"])).tolist() == [[1.5], [1.5], [2]]
    with pytest.raises(InvalidRowsError, match="holds '1,500 €'"):
        coding.values(column(["1,500 €"]))


def test_a_bare_number_is_an_amount_but_no_percentage():
    assert coding_of(["$1.50", "$2"]).values(column([1.5])).tolist() == [[1.5]]
    with pytest.raises(InvalidRowsError, match=r"holds 0\.5, which is not a number in %"):
        coding_of(["1.5%", "2%"]).values(column([0.5]))


FORMS_OF_A_VALUE = [
    [7, 7.0, "7", " 7", "7.0", "007", "+7", Decimal("7.00"), np.float32(7), np.uint8(7)],
    [0, -0.0, "0", "-0.0", Decimal("0E-10")],
    [0.1, np.float32(0.1), float(np.float32(0.1)), Decimal("0.10")],
    [2**60 + 1, str(2**60 + 1), Decimal(2**60 + 1), np.uint64(2**60 + 1)],
    [10**30 + 1, str(10**30 + 1), Decimal(10**30 + 1)],
    [True, "true", "True"],
    [date(2024, 1, 31), datetime(2024, 1, 31), "2024-01-31"],
]


@pytest.mark.parametrize("forms", FORMS_OF_A_VALUE)
def test_a_value_is_one_category_in_every_type(forms):
    for seen in forms:
        coding = coding_of([seen, seen, None], "category")
        assert [slots(coding, [form, None])[0] for form in forms] == [1] * len(forms), seen


@pytest.mark.parametrize(
    ("typed", "texts"),
    [
        (0.1, ["0.1", ".10", "1e-1"]),
        (np.float32(0.1), ["0.1", "0.10000000149011612"]),
        (1e-7, ["1e-07", "1.0E-7", "0.0000001"]),
    ],
)
def test_a_typed_fraction_is_found_in_each_spelling_and_the_reverse(typed, texts):
    coding = coding_of([typed, typed, None], "category")
    assert slots(coding, [*texts, "NA"]) == [1] * len(texts) + [2]
    for text in texts:
        assert slots(coding_of([text, text, None], "category"), [typed]) == [1]


def test_typed_times_are_found_again_as_text():
    times = pd.to_datetime(["2024-01-31 12:00:00.25"] * 2 + [None], utc=True)
    assert slots(coding_of(times, "category"), ["2024-01-31T13:00:00.250+01:00", None]) == [1, 2]


def test_a_new_or_rare_spelling_is_not_taken_for_a_frequent_one():
    coding = coding_of(["1.1", "007"] * 9 + ["7"], "category")
    assert slots(coding, ["1.10"]) == [0]
    assert slots(coding, ["7"]) != slots(coding, ["007"])


@pytest.mark.parametrize("values", [[8, 7], [8.0, 7.0], [[8], [8, 7]]])
def test_a_number_that_may_stand_for_two_codes_is_refused(values):
    cells = ["007", "7", "8"] * 2
    coding = coding_of([cells] * 2 if isinstance(values[0], list) else cells, "category")
    with pytest.raises(InvalidRowsError, match=r"'x' holds 7, .* several spellings") as caught:
        coding.code(column(values))
    assert caught.value.rows == [1]


def test_ids_that_a_float_has_rounded_are_refused():
    ids = [2**60 + 1, 2**60 + 2, None]
    coding = coding_of(ids * 2, "category")
    assert len(set(slots(coding, pd.array(ids, "Int64")))) == 3
    with pytest.raises(InvalidRowsError, match="too large to tell ids apart"):
        slots(coding, pd.Series(ids))


@pytest.mark.parametrize("treatment", [None, "scaled"])
@pytest.mark.parametrize("base", [2**62 - 2, -(2**62), 10**30])
def test_large_integers_that_lie_close_together_stay_apart(base, treatment):
    small = [0, 1, 2, 3, 4] * 60
    large = [base + i for i in small]
    coding, expected = coding_of(large, treatment), slots(coding_of(small, treatment), small)
    assert slots(coding, large) == pytest.approx(expected)
    assert slots(coding, list(map(str, large))) == slots(coding, large)


@pytest.mark.parametrize(
    ("values", "plain"),
    [
        (
            pd.Series([2**60 + 1, 0.5, np.nan], dtype=object),
            [Decimal(2**60 + 1), Decimal("0.5"), None],
        ),
        (
            pd.Series([date(2024, 1, 1), datetime(2024, 1, 1, 5)]),
            ["2024-01-01", "2024-01-01 05:00:00"],
        ),
        (pd.Series([1, "a", pd.NA]), ["1", "a", None]),
        (pd.Series(["a", None], dtype="string[pyarrow]"), ["a", None]),
        (pd.Series([1, None], dtype="int64[pyarrow]"), [1, None]),
        (pd.Series([0.5, np.nan], dtype="float16"), [0.5, None]),
        (pd.Series([0.5, np.nan], dtype="Sparse[float]"), [0.5, None]),
        (pd.cut(pd.Series([1, 3]), [0, 2, 4]), ["(0, 2]", "(2, 4]"]),
        (pd.Series(pd.period_range("2024-01", periods=2, freq="M")), ["2024-01", "2024-02"]),
        (
            pd.to_timedelta([60, 90], "s"),
            pa.array([60_000, 90_000], pa.duration("ms")),
        ),
    ],
)
def test_each_dtype_of_pandas_keeps_its_values(values, plain):
    found, expected = (column(each).single_categories() for each in (values, plain))
    assert found.counts.tolist() == expected.counts.tolist()
    assert found.hashes.tolist() == expected.hashes.tolist()


def test_a_column_is_found_in_another_case_unless_that_is_ambiguous():
    table = pd.DataFrame([[1, 2, 3, 4]], columns=["Age", "ab", "AB", 0])
    found = raw.columns_of(table, ["age", "AB", "0"])
    assert [(c.name, *c.numbers()) for c in found] == [("age", 1), ("AB", 3), ("0", 4)]
    with pytest.raises(SchemaError, match="2 columns are named 'AB' or 'ab'"):
        raw.columns_of(table, ["Ab"])
    with pytest.raises(SchemaError, match="no column 'age'"):
        raw.columns_of(table, ["Age", "age"])


LONG_ROWS = {
    "texts": lambda i: f"w{i} and more " * 100,
    "lists": lambda i: [f"t{i}", "more"] * 200,
    "arrays": lambda i: [float(i % 9), 0.5] * 150,
}


@pytest.mark.parametrize("kind", LONG_ROWS)
def test_long_rows_are_profiled_and_coded_in_pieces(kind, monkeypatch):
    rows = column([LONG_ROWS[kind](i) for i in range(600)])
    list(profile.parts_of(rows, None, 999))  # Kernels compile before memory is traced.

    def run():
        tracemalloc.start()
        merged = profile.merge_into({}, profile.parts_of(rows, None, 999))
        (coding,), _ = choice.choose({"x": merged}, choice.Options({}, None, None), {})
        coded, peak = coding.code(rows), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return coding, coded, peak - 2 * sum(part.nbytes for part in coded if part is not None)

    coding, coded, memory = run()
    monkeypatch.setattr(raw, "_SIZE_AT_ONCE", 25_000)
    again, in_pieces, less_memory = run()
    assert again == coding
    np.testing.assert_equal(tuple(in_pieces), tuple(coded))
    assert less_memory < memory / 3


def test_a_model_of_the_first_rules_gives_the_numbers_that_it_gave():
    stored = Path(__file__).parents[1] / "data" / "first_key_rules.safetensors"
    expected = np.loadtxt(stored.with_suffix(".txt"), np.float32)
    encoder = sparknorm.load(stored)
    np.testing.assert_array_equal(encoder.predict(awkward(18)), expected)
    assert encoder.fingerprint().startswith("19e7def17d8039e8")


@pytest.mark.parametrize("treatment", [None, "scaled"])
def test_durations_may_come_as_text_but_not_as_bare_numbers(treatment):
    waits = pd.Series(pd.to_timedelta([*range(-90_000, 200_000, 1999), 0.25, -0.1, None], "s"))
    coding = coding_of(waits, treatment)
    iso = [None if pd.isna(wait) else wait.isoformat() for wait in waits]
    for texts in iso, waits.astype(str).mask(waits.isna()):
        assert slots(coding, texts) == slots(coding, waits)
    assert slots(coding, ["PT24H", "1 days", "1 day, 0:00:00"]) == slots(coding, ["P1D"]) * 3
    with pytest.raises(SchemaError, match="holds numbers, where durations"):
        slots(coding, [3600])
    for text in "3600", "P1M", "PT", "-1:00:00":
        with pytest.raises(InvalidRowsError, match="not a duration"):
            slots(coding, [text])


@pytest.mark.parametrize("other", ["<0.01", "?", None])
def test_a_bound_does_not_share_the_flag_of_missing_cells(other):
    amounts = list(map(str, AMOUNTS))
    assert coding_of([*amounts, ">100"]).missing == (">100",)
    with pytest.raises(DataError, match="a bound that would count as missing"):
        coding_of([*amounts, ">100", other])
