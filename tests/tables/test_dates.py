import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm.errors import DataError
from sparknorm.nn.tables import choice, profile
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
        (["03/04/2023", "04/05/2023", "05/06/2023"], None),
        (["13/04/2023", "04/13/2023", "05/06/2023"], None),
        (["13/04/2023", "2023-04-14", "15/04/2023"], None),
    ],
)
def test_the_whole_column_decides_the_order_however_it_is_split(texts, order, rows_at_once):
    (column,), merged = columns_of({"day": texts * 2}, ["day"]), {}
    for start in range(0, len(column), rows_at_once):
        profile.merge_into(merged, profile.parts_of(column.slice(start, rows_at_once), None, 99))
    (coding,), _ = choice.choose({"day": merged}, choice.Options({}, None, None))
    assert coding.account().startswith(f"time, {order}" if order else "3 categories")


def test_dates_that_do_not_tell_their_order_are_not_guessed():
    with pytest.raises(DataError, match="whether the day or the month comes first"):
        fitted({"day": ["03/04/2023", "04/05/2023"]}, {"day": "time"})
