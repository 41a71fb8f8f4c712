from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparknorm
from sparknorm import Model, nn
from sparknorm.cli import main
from sparknorm.errors import ConfigError, DataError
from sparknorm.ml import as_stage
from tests.models.support import loans
from tests.models.test_module_treatment import embedder, reviews

NEW = 1000


def sales(count, seed, shops=5, new=0.0, slope=1.0, named=True):
    """A share `new` of the rows is from a further shop, which sells 6 more."""
    rng = np.random.default_rng(seed)
    shop = np.where(rng.random(count) < new, NEW, rng.integers(0, shops, count))
    x, kind = rng.normal(size=count), rng.choice(["a", "b", None], count)
    effect = np.where(shop == NEW, 6, shop % 3 / 2)
    label = 8 + slope * x + effect + (kind == "a") + rng.normal(0, 0.5, count)
    names = [f"shop{number}" for number in shop] if named else shop
    return pd.DataFrame({"x": x, "kind": kind, "shop": names, "label": label})


def rmse(model, rows):
    return np.sqrt(np.mean((model.predict(rows).prediction - rows.label) ** 2))


@pytest.fixture(scope="module")
def model():
    return sparknorm.fit(sales(1500, 0), preset="quick")


@pytest.mark.parametrize(
    ("preset", "shops", "named"),
    [("accurate", 64, True), ("accurate", 80, True), ("quick", 80, True), ("quick", 5, False)],
)
def test_a_new_shop_is_learned_and_the_old_ones_stay(preset, shops, named, tmp_path):
    def rows(count, seed, new=0.0):
        return sales(count, seed, shops, new, named=named)

    old = sparknorm.fit(rows(2000, 0), preset=preset, max_epochs=12)
    before = old.fingerprint()
    old.update(rows(300, 1, new=1)).save(tmp_path / "new.safetensors")
    new = Model.load(tmp_path / "new.safetensors")
    assert rmse(new, rows(500, 2, new=1)) < 0.75
    assert rmse(new, rows(2000, 3)) < 1.02 * rmse(old, rows(2000, 3))
    assert old.fingerprint() == before


@pytest.mark.parametrize("preset", ["accurate", "quick"])
def test_growing_changes_no_prediction(preset):
    def rows(count, seed, new):
        frame = sales(count, seed, 70, new)
        frame["item"] = frame.shop.where(frame.index % 9 > 0)
        return frame.assign(kind=frame.kind.mask(frame.shop == f"shop{NEW}", "c"))

    old = sparknorm.fit(rows(900, 0, 0), preset=preset, max_epochs=1)
    new, mixed = old.update(rows(40, 1, 1), learning_rate=0, max_steps=1), rows(300, 2, 0.3)
    assert new.module[0].width == old.module[0].width + 1
    assert new.module[0].table_rows == old.module[0].table_rows + 2
    expected = old.predict(mixed).prediction
    np.testing.assert_allclose(new.predict(mixed).prediction, expected, rtol=1e-5)


@pytest.mark.parametrize("count", [1, 30])
def test_few_rows_do_no_harm(model, count):
    unseen = sales(2000, 2)
    assert rmse(model.update(sales(count, 1)), unseen) < 1.01 * rmse(model, unseen)


def test_a_changed_relation_is_learned_by_its_share(model):
    new = model.update(pa.table(sales(1500, 1, slope=3)))
    low, high = (new.predict(sales(200, 2).assign(x=x)).prediction.mean() for x in (-1.0, 1.0))
    assert (high - low) / 2 == pytest.approx(2, abs=0.3)


def test_new_words_are_learned():
    def rows(count, word, effect):
        frame = sales(count, count)
        notes = [f"{word} order number {i}" for i in range(count)]
        return frame.assign(note=notes, label=frame.label + effect)

    old = sparknorm.fit(pd.concat([rows(500, "good", 1), rows(501, "bad", -1)]), preset="quick")
    new = old.update(rows(200, "superb", 4))
    assert rmse(new, rows(300, "superb", 4)) < 0.9
    assert rmse(new, rows(400, "good", 1)) < 1.05 * rmse(old, rows(400, "good", 1))


def test_summary_and_drift_cover_all_rows(model):
    first, second = sales(1500, 0), sales(500, 1, new=0.5, slope=1).assign(x=lambda f: f.x / 2)
    new, both = model.update(second, max_steps=1), pd.concat([first, second])
    assert "fitted to 2,000 rows" in new.summary()
    assert "6 categories" in new.summary()
    report = new.drift(both, bins=True).set_index("column")
    assert report.psi.max() < 0.01
    assert report.unseen_share["shop"] == 0
    assert f"shop{NEW}" in report.bin_names["shop"]
    coding = new.module[0].codings[-1]
    assert (coding.mean, coding.variance) == pytest.approx((both.x.mean(), both.x.var(ddof=0)))


def test_label_statistics_gain_the_new_rows():
    old = sparknorm.fit(sales(900, 0, 70), max_epochs=1)
    new = old.update(sales(100, 1, 70), max_steps=1)
    before, after = (each.module[0].statistics for each in (old, new))
    assert np.isin(before.keys, after.keys).all()
    assert after.totals[:, 0].sum() == before.totals[:, 0].sum() + 100 * len(before.crosses)


def test_rows_that_the_model_has_seen_are_not_counted_twice():
    rows = sales(900, 0, 300)
    old = sparknorm.fit(rows, max_epochs=1, patience=0, validation_fraction=0.0)

    def counted(model):
        return model.module[0].statistics.totals[:, 0].sum()

    assert counted(old.update(rows, max_steps=1)) == counted(old)
    assert counted(old.update(sales(900, 1, 300), max_steps=1)) > 1.5 * counted(old)


def test_one_row_and_an_export_know_the_new_values():
    def rows(count, seed, shops, new):
        frame = sales(count, seed, shops, new)
        is_new = frame.shop == f"shop{NEW}"
        floor = np.where(is_new, 9, np.arange(count) % 3)
        return frame.assign(kind=frame.kind.mask(is_new, "c"), floor=floor)

    new = sparknorm.fit(rows(900, 0, 70, 0), max_epochs=1).update(
        rows(100, 1, 90, 0.3), max_steps=30
    )
    assert new.module[0].codings[0].new_numbers == (9,)
    mixed = rows(60, 2, 90, 0.3)
    singly = [new.predict_one(row)["prediction"] for row in mixed.to_dict("records")]
    assert singly == new.predict(mixed).prediction.tolist()
    pytest.importorskip("tests.formats.onnx.test_export_models").check(new, mixed)


def test_a_classifier_keeps_its_classes_and_threshold():
    def rows(count, seed, new=0.0):
        frame = sales(count, seed, new=new)
        return frame.assign(label=1 + (frame.label > 10))

    old = sparknorm.fit(rows(600, 0), preset="quick", threshold=0.3, max_epochs=10)
    new = old.update(rows(100, 1, new=1))
    assert (new.task, new.labels) == (old.task, old.labels)
    assert (new.predict(rows(100, 2, new=1)).prediction == 2).mean() > 0.95
    with pytest.raises(DataError, match="the label 0, which the model does not know"):
        old.update(rows(10, 1).assign(label=0))


@pytest.mark.parametrize("criterion", ["mse", "poisson"])
def test_quantiles_stay_calibrated(criterion):
    old = sparknorm.fit(sales(3000, 0), preset="quick", criterion=criterion, quantiles=[0.1, 0.9])
    new = old.update(sales(1000, 1, new=0.5))
    assert new.task == old.task
    # The range of a new shop is stretched with its level, so it errs on the wide side.
    for rows, most in ((sales(1000, 2), 0.85), (sales(1000, 3, new=1), 0.95)):
        low, high = np.stack(new.predict(rows)["quantiles"]).T
        assert 0.75 < ((low <= rows.label) & (rows.label <= high)).mean() < most
        assert rmse(new, rows) < 0.75


def test_a_fit_from_a_fitted_net_is_an_update(model):
    rows = sales(50, 1, new=0.5)
    further = sparknorm.fit(rows, module=model.module, max_steps=5)
    assert further.module == model.update(rows, max_steps=5).module
    plain = sparknorm.fit(rows, module=model.module, max_steps=5, optimizer="adam")
    assert plain.module[0].width == model.module[0].width < further.module[0].width


@pytest.mark.parametrize("name", ["classifier", "from_command.safetensors"])
def test_a_model_of_the_first_release_is_updated(name):
    old = Model.load(Path(__file__).parents[1] / "data" / "tables_0_2" / name)
    rows = loans(60).assign(town="Quito", repaid="no")
    new = old.update(rows)
    assert (new.task.meaning(), new.inputs) == (old.task.meaning(), old.inputs)
    assert np.stack(new.predict(rows).probability)[:, 0].mean() > 0.9


def test_a_column_with_a_module_keeps_it():
    encoder = nn.TableEncoder({"ids": embedder()})
    old = sparknorm.fit(reviews(), module=encoder, preset="quick")
    new, unseen = old.update(reviews(50, seed=1)), reviews(seed=2).dropna()
    assert new.module[0].codings[-1].module == old.module[0].codings[-1].module
    assert (new.predict(unseen).predictedLabel == unseen.label).mean() > 0.95


def test_what_cannot_be_updated_is_refused(model):
    with pytest.raises(ConfigError, match="begins with a TableEncoder"):
        Model(nn.Linear(1, 1)).update(sales(5, 0))
    with pytest.raises(ConfigError, match="keeps the model's criterion"):
        model.update(sales(5, 0), criterion="poisson")
    with pytest.raises(ConfigError, match="threshold needs the task classification"):
        model.update(sales(5, 0), threshold=0.5)
    with pytest.raises(DataError, match="no valid rows"):
        model.update(sales(5, 0)[:0])


def test_any_workers_give_the_same_model(spark):
    old, rows = sparknorm.fit(sales(900, 0, 70), max_epochs=1), sales(150, 1, 70, new=0.3)
    expected = old.update(rows, max_steps=6).fingerprint()
    assert old.update(rows[::-1], max_steps=6, num_workers=3).fingerprint() == expected
    stage = as_stage(old)
    new = stage.update(spark.createDataFrame(rows).repartition(3), maxSteps=6, numWorkers=2)
    assert new.model.fingerprint() == expected
    assert stage.model.fingerprint() == old.fingerprint()


def test_the_command_updates_the_model_that_it_is_given(spark, tmp_path):
    old, rows = sparknorm.fit(loans(), "repaid", threshold=0.7, max_epochs=1), loans(40, seed=1)
    old.save(tmp_path / "old.safetensors")
    rows.assign(town="Quito").to_parquet(tmp_path / "new.parquet")
    paths = ["--model", tmp_path / "old.safetensors", "--input", tmp_path / "new.parquet"]
    paths += ["--save", tmp_path / "new.safetensors"]
    with pytest.raises(SystemExit, match="0"):
        main(["train", *map(str, paths), "--max-steps", "3"])
    new = Model.load(tmp_path / "new.safetensors")
    assert new.fingerprint() == old.update(rows.assign(town="Quito"), max_steps=3).fingerprint()
    assert new.threshold == 0.7
