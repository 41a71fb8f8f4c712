"""A whole model in plain onnxruntime, against `predict`."""

from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import Model, nn
from sparknorm.arrow_tables import as_table
from sparknorm.errors import ConfigError, FormatError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.tasks import Classification, FeatureExtraction, Regression
from sparknorm.nn.tables import profile
from tests.models import every_coding
from tests.models.support import loans
from tests.tables.support import fitted, mixed

onnx_package = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from sparknorm.formats import onnx  # noqa: E402
from sparknorm.formats.onnx import writer  # noqa: E402

DATA = Path(__file__).parents[2] / "data"


def session_of(model, **options):
    content = writer.serialize(model, **options)
    onnx_package.checker.check_model(content, full_check=True)
    domains = {opset.domain for opset in onnx_package.load_from_string(content).opset_import}
    assert domains <= {"", "ai.onnx.ml"}
    return onnxruntime.InferenceSession(content)


def as_input(column, declared):
    """A column in the form that the manual describes."""
    present = column.dropna()
    if declared.type == "tensor(string)":
        return np.array(["" if pd.isna(cell) else cell for cell in column], object)
    if declared.type == "tensor(int64)":
        return np.array([-(2**63) if cell is None else cell for cell in column], np.int64)
    if len(declared.shape) == 2:
        width = declared.shape[1]
        return np.array([cell or [np.nan] * width for cell in column], float).reshape(-1, width)
    if column.name in ("price", "rate"):
        return column.str.strip("% €").str.replace(",", ".").to_numpy(float, na_value=np.nan)
    if len(present) and isinstance(present.iloc[0], date | str):
        times = pd.to_datetime(column, utc=True, dayfirst=True)
        return np.array([np.nan if t is pd.NaT else t.timestamp() for t in times])
    return column.to_numpy(float, na_value=np.nan)


def check(model, frame, feeds=None, **options):
    session = session_of(model, **options)
    feeds = feeds or {put.name: as_input(frame[put.name], put) for put in session.get_inputs()}
    expected = model.predict(as_table(frame)).drop_columns(list(frame))
    assert [put.name for put in session.get_outputs()] == expected.column_names
    for rows in (slice(None), slice(1), slice(0)):
        found = session.run(None, {name: values[rows] for name, values in feeds.items()})
        for values, column in zip(found, expected.columns, strict=True):
            wanted = np.array(column.to_pylist())[rows]
            assert values.shape == wanted.shape
            if wanted.dtype.kind == "f":
                np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-4)
            else:
                assert values.tolist() == wanted.tolist()
    return session


@pytest.mark.parametrize(("label", "preset"), [("label", "accurate"), ("amount", "quick")])
def test_every_coding_with_nulls_and_unseen_values(label, preset):
    model, rows = every_coding.model(label, preset, False), every_coding.features(False)
    odd = rows[:6].copy()
    odd["town"] = pd.Series(["new", " b c ", "TRUE", "null", " ", "århus"], dtype=object)
    odd["code"] = pd.Series(["8", "012", "12.0", "07", "1.100", "7"], dtype=object)
    odd["shop"] = pd.Series([1000, 0, None, -4, 5, 6], dtype=object)
    odd["share"] = pd.Series([float(np.float32(0.1)), 0.3, 2.0, None, 0.1, -0.0], dtype=object)
    odd["size"] = odd["scaled"] = pd.Series([np.inf, -np.inf, 1e300, 0.0, -0.0, None], dtype=object)
    odd["serial"] = pd.Series([0, 1 - 2**63, 2**63 - 1, None, 2**60 + 1, 2**60 + 2], dtype=object)
    session = check(model, pd.concat([rows, odd], ignore_index=True))
    kinds = {put.name: put.type for put in session.get_inputs()}
    assert set(kinds) == set(rows)
    assert {name for name in kinds if kinds[name] == "tensor(string)"} == {"town", "street", "code"}
    check(model, odd.assign(town="", street=""))


def test_texts_are_trimmed_and_their_numbers_read_as_in_predict():
    known = ["7", "-3", "0", "1.5", "01", "1", "2e3", "a", "a\tb", "9" * 17, "8" * 20]
    others = ["+7", "7e0", "7.", "0" * 12 + "7", "-03.0", "-3E+0", "-0", "+1", "1e0", "1.50"]
    others += ["15e-1", "1.5e0", "2000", "2.0E3", "+" + "9" * 17, "9" * 16 + "8", "+" + "8" * 20]
    others += [
        "\ta",
        "a\r\n",
        " \n\n a\tb \t ",
        "\t",
        "a\nb",
        "\xa0+7\u3000",
        "\x1fa\x85",
        "\u200ba",
    ]
    rows = pd.DataFrame({"a/b: c": known * 9, "größe": ["x", "y", "z"] * 33})
    model = Model(fitted(rows, dict.fromkeys(rows, "category")))
    check(model, pd.DataFrame({"a/b: c": [*known, *others], "größe": "y\n"}))
    with pytest.raises(FormatError, match="'' has no name"):
        writer.serialize(fitted(rows.rename(columns={"größe": ""})))


def test_the_calendar():
    starts = [datetime(year, 1, 1, 6, tzinfo=UTC) for year in (1899, 1968, 1999, 2099)]
    rows = pd.DataFrame(
        {"at": [start + timedelta(i + 0.01 * i) for start in starts for i in range(800)]}
    )
    check(Model(fitted(rows, bins=400)), rows)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ([1, 2], {"threshold": 0.45}),
        ([1, 2], {"module": nn.Sequential(nn.TableEncoder(), nn.Linear(None, 3))}),
        ([True, False], {"prediction_col": "", "raw_prediction_col": ""}),
        ([10, 20, 30], {"probability_col": "p"}),
        (["a", "b"], {"module": nn.Sequential(nn.TableEncoder(), nn.Linear(None, 1))}),
        ([1e9 + 0.5, 1e9 + 1.25, 1e9 + 3], {"task": "regression"}),
        ([[0.5, 1.0], [1.5, 3.0]], {"task": "regression"}),
        ([0, 1, 5], {"task": "regression", "criterion": "poisson", "quantiles": [0.1, 0.5, 0.9]}),
    ],
)
def test_every_decoding_of_a_fit(labels, options):
    rows = loans().assign(repaid=labels * (120 // len(labels)))
    model = sparknorm.fit(rows, "repaid", max_epochs=1, **options)
    check(model, rows.drop(columns="repaid"))


@pytest.mark.parametrize(
    ("last", "outputs", "task"),
    [
        (nn.LogSoftmax(), 3, Classification()),
        (nn.Softmax(), 2, Classification()),
        (nn.Sigmoid(), 1, Classification(threshold=0.4)),
        (nn.Identity(), 4, Classification(threshold=0.4, binary_classes=(1, 3))),
        (nn.Identity(), 3, Regression(criterion=nn.Quantiles([0.1, 0.9], nn.Poisson(), [1, -1]))),
        (nn.Identity(), 2, FeatureExtraction()),
        (nn.Identity(), 2, FeatureExtraction(output_cols=["a", "b"])),
    ],
)
def test_a_model_of_arrays_gets_its_decoding(last, outputs, task, rng):
    x = rng.normal(size=(20, 4)).astype(np.float32)
    model = Model(nn.Sequential(nn.Linear(4, outputs), last), task, Inputs("features"))
    check(model, pd.DataFrame({"features": list(x)}), {"input": x})


def test_thousands_of_texts_with_their_label_statistics(rng, tmp_path):
    rows = pd.DataFrame(
        {
            name: [f"{name} {i}" for i in rng.integers(count, size=6000)]
            for name, count in (("user", 2000), ("film", 70))
        }
    )
    encoder = nn.TableEncoder(dict.fromkeys(rows, "category"))
    sparknorm.fit(rows.assign(label=rng.normal(size=6000)), module=encoder, max_epochs=1).save(
        tmp_path / "m"
    )
    model = Model.load(tmp_path / "m")
    assert len(model.module[0].statistics.keys) > 2000
    check(model, pd.concat([rows, rows[:5].assign(user="new")]))
    later = rows[:300].assign(user="new", label=rng.normal(size=300))
    check(sparknorm.fit(later, module=model.module, optimizer="Adam", max_epochs=1), later)


def test_a_refit_with_a_new_category_in_a_small_column(rng):
    rows = pd.DataFrame(
        {"user": [f"u{i % 70}" for i in range(2100)], "size": ["s", "m", "l"] * 700}
    )
    model = sparknorm.fit(rows.assign(label=rng.normal(size=2100)), max_epochs=1)
    check(model, rows[:50])
    later = rows[:300].assign(size="xl", label=rng.normal(size=300))
    check(sparknorm.fit(later, module=model.module, optimizer="Adam", max_epochs=1), later)


@pytest.mark.parametrize("preset", ["accurate", "quick"])
def test_an_updated_model(preset):
    model, rows = every_coding.updated(preset)
    check(model, rows)


def test_a_bare_net_gives_its_output():
    net, rows = sparknorm.fit(loans(), "repaid", max_epochs=1).module, loans(5)
    feeds = {"years": rows["years"].to_numpy(), "town": rows["town"].to_numpy(object)}
    np.testing.assert_allclose(
        session_of(net).run(["output"], feeds)[0], net.predict(rows), atol=1e-5
    )
    with pytest.raises(ConfigError, match="takes a raw table"):
        writer.serialize(net, (2,))


def test_stored_categories_keep_their_rules():
    encoder = sparknorm.load(DATA / "table_encoder.safetensors")[0]
    kept = [c for c in encoder.codings if c.column in ("town", "street", "size", "day")]
    encoder.set_codings(kept, {}, seed=0)
    check(Model(encoder), mixed()[["town", "street", "size", "day"]])


def test_columns_that_onnx_cannot_express_are_named(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match=r"'note' is read as \d+ words; fit with .*\n.*'tags'"):
        onnx.save(every_coding.model(), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    rows = pd.DataFrame({"x": [f"s{i % 300}" for i in range(900)], "y": 1.0})
    with pytest.raises(FormatError, match="'x' has its categories hashed"):
        writer.serialize(fitted(rows[["x"]], {"x": "category"}, max_categories=16))
    with pytest.raises(FormatError, match="'y' is read by a module"):
        writer.serialize(fitted(rows[["y"]], {"y": nn.Linear(1, 2).freeze()}))
    monkeypatch.setattr(profile, "MOST_TEXTS", 299)
    with pytest.raises(FormatError, match="'x' has categories whose texts the model does not"):
        writer.serialize(fitted(rows[["x"]], {"x": "category"}))


def test_what_else_is_refused():
    @dataclass(frozen=True)
    class Tempered(nn.CrossEntropy):
        def probabilities(self, output):
            return super().probabilities(output / 2)

    model = sparknorm.fit(loans(), "repaid", max_epochs=1)
    with pytest.raises(FormatError, match="how Tempered reads an output"):
        writer.serialize(replace(model, task=replace(model.task, criterion=Tempered())))
    with pytest.raises(FormatError, match="both an input and an output named 'years'"):
        writer.serialize(replace(model, task=replace(model.task, prediction_col="years")))


def test_the_command_converts_a_model_of_a_table(tmp_path):
    from sparknorm.cli import main

    model = sparknorm.fit(loans(), "repaid", max_epochs=1)
    model.save(tmp_path / "m.safetensors")
    with pytest.raises(SystemExit, match="0"):
        main(["convert", str(tmp_path / "m.safetensors"), str(tmp_path / "m.onnx")])
    assert (tmp_path / "m.onnx").read_bytes() == writer.serialize(model)
