"""Reports agree with scikit-learn, and do not depend on the order or the split of the rows."""

from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn import metrics

from sparknorm import Model, nn
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.frames.inputs import Inputs
from sparknorm.models.evaluation.regression import RegressionReport, error_sums
from sparknorm.models.evaluation.sums import Sums
from sparknorm.models.tasks import Classification, Regression


def passing_on(task, columns="x", names=None, **inputs):
    """A model whose net gives its input."""
    net = nn.Sequential(nn.MulConstant(1.0))
    net.class_names = names
    return Model(net, task, Inputs(columns, **inputs))


def classifier(names=None, handle_invalid="error", **options):
    task = Classification(criterion=nn.CrossEntropy(), **options)
    return passing_on(task, names=names, handle_invalid=handle_invalid)


def table(scores, labels):
    flat = pa.array(np.asarray(scores, float).ravel())
    return pa.table(
        {"x": pa.FixedSizeListArray.from_arrays(flat, scores.shape[1]), "label": labels}
    )


def two_classes(margins, labels):
    return table(np.column_stack([0 * margins, margins]), labels)


def chances(model, rows):
    return (
        model.predict(rows)["probability"]
        .combine_chunks()
        .flatten()
        .to_numpy()
        .reshape(len(rows), -1)
    )


def noisy(rng, rows):
    z = rng.normal(size=rows)
    return z, (z + rng.normal(size=rows) > 0.5).astype(int)


def test_two_classes_agree_with_scikit_learn(rng):
    z, y = noisy(rng, 2000)
    rows, model = two_classes(z.round(1), np.array(["no", "yes"])[y]), classifier(("no", "yes"))
    p, report = chances(model, rows)[:, 1], model.with_threshold(0.3).evaluate(rows)
    bins = pd.Series(p - y).groupby(np.ceil(p * 10)).sum()
    assert report.metrics == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, p > 0.3),
            "auc": metrics.roc_auc_score(y, p),
            "f1": metrics.f1_score(y, p > 0.3),
            "log_loss": metrics.log_loss(y, p),
            "calibration_error": bins.abs().sum() / len(y),
        },
        rel=1e-12,
    )
    assert report.confusion().to_numpy().tolist() == metrics.confusion_matrix(y, p > 0.3).tolist()
    assert f"AUC: {metrics.roc_auc_score(y, p):.4f}\n" in str(report)


@pytest.mark.parametrize(
    "spread",
    [
        lambda z, rng: z,
        lambda z, rng: 1 + z * 1e-6,
        lambda z, rng: z * 60,
        lambda z, rng: z - 60,
        lambda z, rng: np.where(rng.random(len(z)) < 0.5, 1 + z * 1e-5, z * 9),
    ],
    ids=["plain", "crowded", "saturated", "tiny", "a crowd among others"],
)
def test_the_auc_of_many_scores_is_close_in_any_order(spread, rng):
    z, y = noisy(rng, 40_000)
    rows, model = two_classes(spread(z, rng), y), classifier()
    report = model.evaluate(rows)
    expected = metrics.roc_auc_score(y, chances(model, rows)[:, 1])
    assert report.metrics["auc"] == pytest.approx(expected, abs=2e-5)
    assert model.evaluate(rows.take(np.argsort(z))) == report


@pytest.mark.parametrize("count", [3, 30])
def test_several_classes_agree_with_scikit_learn(count, rng):
    y = rng.integers(count, size=900)
    rows = table(rng.integers(3, size=(900, count)) + np.eye(count)[y], y)
    p, report = chances(classifier(), rows), classifier().evaluate(rows)
    assert report.metrics["auc"] == pytest.approx(metrics.roc_auc_score(y, p, multi_class="ovr"))
    assert report.metrics["f1"] == pytest.approx(metrics.f1_score(y, p.argmax(1), average="macro"))
    assert report.metrics["log_loss"] == pytest.approx(metrics.log_loss(y, p))
    assert ("largest cells" in str(report)) == (count == 30)
    with pytest.raises(ConfigError, match="two classes"):
        report.best_threshold()


def test_thousands_of_classes_keep_small_sums(rng):
    report = classifier().evaluate(table(np.eye(2000)[:50], np.arange(50)))
    assert (report.metrics["accuracy"], report.metrics["auc"]) == (1, None)
    assert len(report._sums.pack()) < 10_000


@pytest.mark.parametrize("costs", [(1, 1), (1, 5), (7.5, 1), (0, 1), (1, 0)])
def test_the_best_threshold_costs_least_for_labels_one_and_two(costs, rng):
    z, y = noisy(rng, 300)
    rows = table(np.column_stack([z * 0 - 1, z * 0, z]), y + 1)
    model = classifier((0, 1, 2), binary_classes=(1, 2))
    report, p = model.evaluate(rows), chances(model, rows)[:, 2]
    assert report.metrics["f1"] == pytest.approx(metrics.f1_score(y, p > 0.5))
    assert list(report.confusion()) == ["1", "2"]

    def cost(said):
        return costs[0] * (said > y).sum() + costs[1] * (said < y).sum()

    chosen = model.with_threshold(report.best_threshold(*costs)).predict(rows)["prediction"]
    assert cost(chosen.to_numpy() - 1) == min(cost(p > threshold) for threshold in [0, *p])


def test_rows_without_a_label_are_left_out_and_unknown_labels_are_wrong():
    x = [[0, 1], [1, 0], [0, 1], [1, 0], None]
    frame = pd.DataFrame({"x": x, "LABEL": ["b", "a", None, "?", "a"], "prediction": 5})
    with pytest.raises(DataError, match="null row"):
        classifier(("a", "b")).evaluate(frame)
    report = classifier(("a", "b"), "skip").evaluate(frame)
    assert (report.rows, report.unknown_rows, report.metrics["accuracy"]) == (3, 1, 2 / 3)
    assert "prediction: 2\n1 of 3 rows have a label" in str(report)
    renamed = classifier(("a", "b"), "keep", prediction_col="", probability_col="p")
    assert renamed.evaluate(frame) == report
    with pytest.raises(DataError, match=r"such as 'z'; it knows \['a', 'b'\]"):
        renamed.evaluate(frame.assign(LABEL="z"))
    for nothing in frame.assign(LABEL=None), frame[:0]:
        with pytest.raises(DataError, match="no row has both"):
            renamed.evaluate(nothing)
    with pytest.raises(SchemaError, match="no column 'label'"):
        renamed.evaluate(frame[["x"]])
    with pytest.raises(ConfigError, match="only a classifier or a regressor"):
        Model(renamed.module).evaluate(frame)


@pytest.mark.parametrize(("width", "kind"), [(1, "double"), (3, "vector")])
def test_a_regressor_agrees_with_scikit_learn(width, kind, rng):
    x = rng.normal(1e3, 1, size=(5000, width)).astype(np.float32).astype(float)
    y = x + rng.normal(size=x.shape) * np.arange(1, width + 1) / 4
    rows = table(x, y[:, 0] if width == 1 else list(y))
    model = passing_on(Regression(prediction_type=kind))
    expected = {
        "rmse": metrics.mean_squared_error(y, x) ** 0.5,
        "mae": metrics.mean_absolute_error(y, x),
        "r2": metrics.r2_score(y, x),
    }
    assert model.evaluate(rows).metrics == pytest.approx(expected, rel=1e-12)
    assert model.evaluate(rows.take(np.argsort(y[:, 0])).to_pandas()) == model.evaluate(rows)


def test_odd_labels_of_a_regressor():
    model, frame = passing_on(Regression()), pd.DataFrame({"x": [1.0, 2.0, 3.0]})
    report = model.evaluate(frame.assign(label=[Decimal("1.5"), Decimal("1.5"), None]))
    assert report.metrics == {"rmse": 0.5, "mae": 0.5, "r2": None}
    with pytest.raises(DataError, match="'label' holds infinity"):
        model.evaluate(frame.assign(label=np.inf))
    with pytest.raises(SchemaError, match="not numbers"):
        model.evaluate(frame.assign(label="a"))
    wide = replace(model, task=Regression(prediction_type="vector"))
    assert wide.evaluate(table(np.ones((2, 2)), [[2, None], [None, None]])).metrics["mae"] == 1
    with pytest.raises(DataError, match="length 3, where 2"):
        wide.evaluate(table(np.ones((1, 2)), [[1, 2, 3]]))


def test_coverage_includes_its_ends(tmp_path):
    sums = error_sums(np.arange(5.0)[:, None], np.full((5, 1), 2.0), np.tile([1, 2, 3], (5, 1)))
    report = RegressionReport(Sums.unpack(sums.pack()), r"$\frac$", (0.1, 0.5, 0.9))
    assert report.metrics["coverage"] == 3 / 5
    report.plot(tmp_path / "errors.svg")
    assert "Coverage: 60.0%, for 80.0% intended" in (tmp_path / "errors.svg").read_text()


def test_class_names_are_drawn_as_text(rng, tmp_path):
    names, (z, y) = (r"$\frac{$", "_$5 to $9"), noisy(rng, 50)
    report = classifier(names).evaluate(two_classes(z, np.array(names)[y]))
    report.plot(tmp_path / "report.png")
    assert (tmp_path / "report.png").read_bytes().startswith(b"\x89PNG")
