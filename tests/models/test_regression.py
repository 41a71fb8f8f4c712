"""Counts, quantiles, dated rows, and validation scores that hold for new rows."""

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import Model, nn
from sparknorm.errors import ConfigError, DataError
from sparknorm.ml import NNRegressor
from tests.models.support import loans

LEVELS = [0.1, 0.5, 0.9]


def visits(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(size=rows)})
    return frame.assign(label=rng.poisson(np.exp(1.2 * frame.a)))


def spread(rows, seed):
    frame = visits(rows, seed)
    noise = np.random.default_rng(seed + 9).normal(size=rows)
    return frame.assign(label=500 + 30 * frame.a + 10 * np.exp(frame.b / 2) * noise)


def sales(days=365 + 28):
    rng, day = np.random.default_rng(0), np.repeat(np.arange(days), 4)
    frame = pd.DataFrame(
        {"day": np.datetime64("2023-01-01") + day, "offer": rng.normal(size=len(day))}
    )
    frame["label"] = 100 + 100 * day / 365 + 5 * frame.offer + rng.normal(size=len(day))
    return frame.assign(day=frame.day.dt.date)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.Poisson(),
        nn.Poisson(from_log=False),
        nn.Quantiles([0.2, 0.7]),
        nn.Quantiles([0.2, 0.7], nn.Poisson()),
    ],
)
def test_the_gradient_is_that_of_the_loss(criterion, rng):
    width = 3 if isinstance(criterion, nn.Quantiles) else 1
    output, target = rng.uniform(0.1, 2, (6, width)), rng.integers(0, 4, (6, 1))
    direction = rng.normal(size=output.shape) * 1e-6
    change = criterion.forward(output + direction, target) - criterion.forward(
        output - direction, target
    )
    assert change == pytest.approx(2 * (criterion.backward(output, target) * direction).sum(), 1e-5)


def test_the_poisson_loss_is_half_the_deviance(rng):
    from sklearn.metrics import mean_poisson_deviance

    rates, counts = rng.uniform(0.1, 5, (9, 1)), rng.integers(0, 5, (9, 1))
    found = nn.Poisson().forward(np.log(rates), counts)
    assert 2 * found == pytest.approx(mean_poisson_deviance(counts, rates))


def test_counts_are_never_predicted_below_zero(tmp_path):
    model, new = sparknorm.fit(visits(1500, 0), criterion="poisson"), visits(2000, 1)
    model.save(tmp_path / "model.safetensors")
    found = Model.load(tmp_path / "model.safetensors").predict(new).prediction
    assert found.min() > 0
    assert np.median(np.abs(np.log(found) - 1.2 * new.a)) < 0.15
    np.testing.assert_array_equal(model.module.predict(new).ravel(), found)
    with pytest.raises(DataError, match="'label': a label is below 0"):
        sparknorm.fit(new.assign(label=new.label - 1), criterion="poisson")


@pytest.mark.parametrize(("table", "criterion"), [(spread, None), (visits, "poisson")])
def test_ranges_never_cross_and_hold_their_share_of_new_rows(table, criterion):
    model = sparknorm.fit(table(4000, 0), quantiles=LEVELS, criterion=criterion)
    scored = model.predict(table(5000, 1))
    low, middle, high = np.stack(scored["quantiles"]).T
    assert ((low <= middle) & (middle <= high) & (low >= 0)).all()
    coverage = ((low <= scored.label) & (scored.label <= high)).mean()
    assert 0.77 < coverage < 0.83
    assert model.evaluate(table(5000, 1)).metrics["coverage"] == pytest.approx(coverage)
    assert np.corrcoef(high - low, scored.b if criterion is None else scored.a)[0, 1] > 0.6


@pytest.mark.parametrize("options", [{}, {"time_col": "day"}])
def test_the_days_after_the_last_are_predicted_near_its_level(options):
    past, future = sales()[:1460], sales()[1460:]
    found = sparknorm.fit(past, **options).predict(future)
    assert abs(found.prediction.mean() - past.label[-28:].mean()) < 7
    assert np.corrcoef(found.prediction, found.offer)[0, 1] > 0.7


def test_with_a_time_column_the_latest_rows_validate():
    frame = sales(300)
    frame.loc[1080:, "label"] += 200
    models = (sparknorm.fit(frame, max_epochs=5, time_col=name) for name in (None, "day"))
    anywhere, latest = (min(r["validation_loss"] for r in model.history) for model in models)
    assert latest > 20 * anywhere


def test_duplicates_do_not_flatter_the_validation_score(rng):
    def table(rows):
        frame = pd.DataFrame(rng.normal(size=(rows, 6)), columns=list("abcdef"))
        return frame.assign(label=frame.a + rng.normal(size=rows) > 0)

    model = sparknorm.fit(pd.concat([table(600)] * 5))
    claimed = min(model.history, key=lambda record: record["validation_loss"])
    assert claimed["validation_accuracy"] < model.evaluate(table(3000)).metrics["accuracy"] + 0.1


@pytest.mark.parametrize(
    ("label", "options", "error", "message"),
    [
        ("repaid", {"quantiles": LEVELS}, ConfigError, "quantiles needs the task regression"),
        ("repaid", {"criterion": "poisson"}, ConfigError, "criterion needs the task regression"),
        (
            "years",
            {"criterion": "CrossEntropy"},
            ConfigError,
            "criterion CrossEntropy is for class",
        ),
        ("years", {"quantiles": [0.9, 0.1]}, ConfigError, "quantiles must be a rising list"),
        ("years", {"time_col": "town"}, DataError, "timeCol: column 'town' must hold dates"),
        ("years", {"time_col": "t", "validation_indicator_col": "v"}, ConfigError, "timeCol and"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused_by_name(label, options, error, message):
    with pytest.raises(error, match=message):
        sparknorm.fit(loans(), label, **options)


def test_spark_gives_the_same_model_and_ranges(spark):
    frame = sales(60).assign(day=lambda rows: rows.day.astype(str))
    local = sparknorm.fit(
        frame, time_col="day", criterion="poisson", quantiles=LEVELS, max_epochs=2
    )
    df = spark.createDataFrame(frame).coalesce(1)
    fitted = NNRegressor(timeCol="day", criterion="poisson", quantiles=LEVELS, maxEpochs=2).fit(df)
    assert fitted.model.fingerprint() == local.fingerprint()
    found = fitted.transform(df).toPandas()["quantiles"]
    np.testing.assert_array_equal(np.stack(found), np.stack(local.predict(frame)["quantiles"]))


def test_a_later_day_does_not_fall_to_the_mean_where_each_day_has_its_own_level(rng):
    day = np.repeat(np.arange(230), 20)
    frame = pd.DataFrame({"day": np.datetime64("2023-01-01") + day, "x": rng.normal(size=len(day))})
    frame["label"] = day / 2 + 10 * rng.normal(size=230)[day] + frame.x
    found = sparknorm.fit(frame[day < 200]).predict(frame[day >= 200]).prediction
    assert abs(found.mean() - 95) < 15
