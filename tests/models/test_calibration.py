"""Default predictions have the level of their labels, and are no surer than the rows allow."""

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm.errors import ConfigError, TrainingError
from sparknorm.ml import NNRegressor
from sparknorm.nn.tables.tally import Tally
from sparknorm.optim.fitting.calibration import _quantile
from sparknorm.optim.fitting.levelling import layer_to_level


def claims(rows, seed=0):
    """Amounts that are mostly 0, and otherwise have a heavy tail."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.random((rows, 4)), columns=list("abcd"))
    amounts = rng.lognormal(8, 1, rows)
    return frame.assign(label=np.where(rng.random(rows) < 0.1 * frame.a, amounts, 0))


def fitted_on_most(frame, **options):
    """The model, and the rows that it trained on."""
    marked = frame.assign(held=frame.index % 10 == 0)
    model = sparknorm.fit(marked, validation_indicator_col="held", max_epochs=3, **options)
    return model, frame[~marked.held]


@pytest.mark.parametrize("options", [{}, {"criterion": "poisson", "quantiles": [0.9]}])
def test_predicted_amounts_add_up_to_the_labels(options):
    frame = claims(800).assign(weight=lambda f: 1 + 9 * (f.b > 0.5))
    model, trained_on = fitted_on_most(frame, weight_col="weight", **options)
    predicted = model.predict(trained_on).prediction @ trained_on.weight
    assert predicted == pytest.approx(trained_on.label @ trained_on.weight, rel=1e-3)
    assert layer_to_level(model.module) is None
    other, _ = fitted_on_most(frame[::-1], weight_col="weight", num_workers=2, **options)
    assert other.fingerprint() == model.fingerprint()
    row = frame.iloc[0].to_dict()
    assert model.predict_one(row)["prediction"] == model.predict(frame[:1]).prediction[0]


@pytest.mark.parametrize(("usual", "rare"), [(0, 1), (2, 1)])
def test_the_probabilities_of_a_rare_class_add_up_to_its_rows(usual, rare):
    frame = claims(1500).assign(label=lambda f: np.where(f.label > 5000, rare, usual))
    model, trained_on = fitted_on_most(frame)
    expected = np.stack(model.predict(trained_on).probability)[:, rare].sum()
    assert expected == pytest.approx((trained_on.label == rare).sum(), rel=0.03)


def test_a_classifier_of_a_hundred_noisy_rows_is_not_sure():
    frame = claims(1100).assign(label=lambda f: f.pop("d") < 0.25 + f.a / 2)
    model = sparknorm.fit(frame[:100])
    assert model.evaluate(frame[100:]).metrics["log_loss"] < 0.8


def test_a_range_from_few_rows_errs_on_the_wide_side():
    residuals = Tally.of_numbers(np.arange(1.0, 17), 64)
    assert [_quantile(residuals, level) for level in (0.1, 0.9)] == [1, 16]
    residuals = Tally.of_numbers(np.arange(1.0, 30), 64)
    assert [_quantile(residuals, level) for level in (0.1, 0.5, 0.9)] == [3, 15, 27]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": "balanced"}, "'label' has 60 different numbers in 60 rows"),
        ({"threshold": 0.3}, "'label' has 60 different numbers in 60 rows"),
        ({"time_col": "Label"}, "cannot also be timeCol"),
        ({"learning_rate": 0}, "learning rate of 0"),
    ],
)
def test_a_setting_that_makes_no_sense_is_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        sparknorm.fit(claims(60).assign(label=np.arange(60) * 7), **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_fit_that_diverges_names_the_learning_rate():
    with pytest.raises(TrainingError, match="learning rate"):
        sparknorm.fit(claims(250), learning_rate=1e4)


def test_an_update_does_not_learn_again_what_the_offsets_correct():
    frame = claims(3000).eval("label = 100 * a + 50 * d").drop(columns="d")
    # After so few steps the net's own quantiles are far off, and the offsets are large.
    old = sparknorm.fit(frame[:800], preset="quick", quantiles=[0.1, 0.9], max_epochs=2)
    new, unseen = old.update(frame[800:2000]), frame[2000:]
    low, high = np.stack(new.predict(unseen)["quantiles"]).T
    assert 0.73 < ((low <= unseen.label) & (unseen.label <= high)).mean() < 0.87


def test_spark_levels_to_the_same_bits(spark):
    frame = claims(300)
    fitted = NNRegressor(maxEpochs=2, numWorkers=2).fit(spark.createDataFrame(frame))
    assert fitted.model.fingerprint() == sparknorm.fit(frame, max_epochs=2).fingerprint()
