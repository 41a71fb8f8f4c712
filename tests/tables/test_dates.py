import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparknorm
from sparknorm.errors import DataError
from sparknorm.nn.tables import choice, dates, profile
from sparknorm.nn.tables.raw import columns_of
from tests.tables.support import fitted

TIMES = pd.Series(pd.date_range("2023-01-01 00:05", periods=120, freq="73h"))


@pytest.mark.parametrize(
    "form",
    [
        "%Y/%m/%d",
        "%Y/%-m/%-d %-H:%M",
        "%d.%m.%Y",
        "%d-%m-%Y %H:%M:%S",
        "%-m/%-d/%Y",
        "%-m/%-d/%Y %-I:%M %p",
        "%b %-d %Y",
        "%B %d, %Y, %I:%M:%S %p",
        "%d-%b-%Y",
        "%d%b%Y",
        "%A, %-d %B %Y",
        "%a %b %d %H:%M:%S %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y-%m",
        "%b %Y",
    ],
)
def test_a_written_date_is_encoded_as_the_date_itself(form):
    texts = TIMES.dt.strftime(form).where(TIMES.index != 7)
    times = pd.to_datetime(texts, format=form.replace("%-", "%"))
    encoder, expected = fitted({"day": texts}), fitted({"day": times}).predict({"day": times})
    np.testing.assert_array_equal(encoder.predict({"day": texts}), expected)
    np.testing.assert_array_equal(encoder.predict({"day": times}), expected)


def test_a_saved_model_remembers_that_the_day_comes_first(tmp_path):
    fitted({"day": TIMES.dt.strftime("%d/%m/%Y")}).save(tmp_path / "m.safetensors")
    encoder = sparknorm.load(tmp_path / "m.safetensors")
    written, iso = encoder.predict({"day": ["03/04/2023", "2023-04-03"]})
    assert written.tolist() == iso.tolist()
    with pytest.raises(DataError, match="'04/13/2023', which is not a date or a time with the day"):
        encoder.predict({"day": ["04/13/2023"]})


@pytest.mark.parametrize("rows_at_once", [1, 3])
@pytest.mark.parametrize(
    ("texts", "order"),
    [
        (["03/04/2023", "13/04/2023", "05/06/2023"], "day first"),
        (["1/1/2023", "2/1/2023", "3/1/2023"], "month first"),
        (["13/04/2023", "2023-04-14", "05/04/2023"], "day first"),
        (["unknown", "04/13/2023", "05/04/2023"], "month first"),
    ],
)
def test_the_whole_column_decides_the_order_however_it_is_split(texts, order, rows_at_once):
    (column,), merged = columns_of({"day": texts * 2}, ["day"]), {}
    for start in range(0, len(column), rows_at_once):
        profile.merge_into(merged, profile.parts_of(column.slice(start, rows_at_once), None, 99))
    (coding,), _ = choice.choose({"day": merged}, choice.Options({}, None, None), {})
    assert coding.account().startswith(f"time, {order}")


@pytest.mark.parametrize("treatments", [{}, {"day": "time"}])
@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["03/04/2023", "04/05/2023"], "'03/04/2023', and no .* the day or the month comes first"),
        (["13/04/2023", "04/13/2023"], "'13/04/2023', with the day first, but also '04/13/2023'"),
        (["1/31/24", "2/13/24"], "'1/31/24', which .* write the dates as in 2024-01-31"),
        (["31-Jan-24", "13-Feb-24"], "'13-Feb-24', which"),
        (["2024-01-31 12:00 CST", "2024-02-01 12:00 CST"], "'2024-01-31 12:00 CST', which"),
    ],
)
def test_dates_that_could_be_meant_in_two_ways_are_refused(texts, message, treatments):
    with pytest.raises(DataError, match=f"column 'day' holds {message}"):
        fitted({"day": texts * 9}, treatments)
    assert fitted({"day": texts * 9}, {"day": "category"}).codings[0].account() == "2 categories"


def test_a_text_is_read_alike_among_few_and_among_many():
    forms = ["%Y-%m-%d", "%Y-%m-%d %H", "%d.%m.%Y %H:%M+02:00", "%B %d, %Y", "%H:%M", "%d/%m/%y"]
    forms += ["%Y-%m-%dT%H:%M:%S.25", "%Y-%m-%d %H:%M-03:30"]
    texts = pa.array([text for form in forms for text in TIMES.dt.strftime(form)])
    alone = [dates.read(texts[at : at + 1], "day first")[0] for at in range(len(texts))]
    np.testing.assert_array_equal(dates.read(texts, "day first"), alone)
    for order, seconds in dates.read_in_each_order(texts).items():
        np.testing.assert_array_equal(seconds, dates.read(texts, order))
    with_a_bad_day = pa.array([*texts.to_pylist(), "2023-02-30"])
    np.testing.assert_array_equal(dates.read(with_a_bad_day, "day first"), [*alone, np.nan])
    assert np.isnan(alone).sum() == len(TIMES)
    assert alone[2 * len(TIMES)] == pd.Timestamp("2023-01-01 00:05+02:00").timestamp()
