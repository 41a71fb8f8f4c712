"""What differs between pandas 2 and 3, tested under either."""

import pandas as pd
import pytest
from pyspark.sql.pandas.utils import require_minimum_pandas_version

import sparknorm
from sparknorm import cli
from tests.ports.bits import sales


def test_a_fit_ignores_the_unit_of_times_and_the_type_of_texts():
    features, labels = sales(100)
    fingerprints = set()
    for unit, text in ("ns", object), ("us", "string[pyarrow]"):
        times = {name: features[name].dt.as_unit(unit) for name in ("seen", "paid", "waited")}
        frame = features.assign(**times, label=labels["sold"])
        frame = frame.astype(dict.fromkeys(["town", "price", "note", "written", "label"], text))
        fingerprints.add(sparknorm.fit(frame, max_steps=1).fingerprint())
    assert len(fingerprints) == 1


@pytest.mark.filterwarnings("always")
def test_a_command_does_not_repeat_pyspark_s_warning_about_pandas_3(monkeypatch, capsys):
    monkeypatch.setattr(pd, "__version__", "3.0.0")
    monkeypatch.setattr(cli, "app", lambda *_, **__: require_minimum_pandas_version())
    cli.main([])
    assert capsys.readouterr().err == ""
