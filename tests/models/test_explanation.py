"""Contributions add up, are Shapley values, and depend on nothing but their row."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparknorm
from sparknorm import Model, nn
from sparknorm.errors import ConfigError, DataError, SchemaError
from sparknorm.models.explanation import importance
from sparknorm.models.tasks import Regression
from sparknorm.nn.tables.background import background
from sparknorm.nn.tables.coder import Layout
from tests.models.support import loans
from tests.models.test_module_treatment import embedder, reviews
from tests.models.test_stored import RELEASED


def values_of(found):
    return pd.DataFrame(found.contributions.tolist())


def totals(found):
    return found.base.to_numpy() + values_of(found).sum(axis=1).to_numpy()


def orders(rows=400, seed=0):
    """A column of each kind, with nulls."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "price": np.where(rng.random(rows) < 0.2, np.nan, rng.lognormal(size=rows)),
            "months": rng.choice([12.0, 36.0, 60.0], rows),
            "shop": [None if n < 5 else f"s{n}" for n in rng.integers(90, size=rows)],
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(300, size=rows), "D"),
            "note": [" ".join(rng.choice(list("abcdefgh"), n)) for n in rng.integers(9, size=rows)],
            "tags": [
                list(rng.choice(["new", "gift", "bulk"], n)) for n in rng.integers(3, size=rows)
            ],
            "size": list(rng.normal(size=(rows, 2))),
            "same": 1,
        }
    )
    frame["y"] = frame.months / 12 + frame.note.str.count("a") + frame.tags.map(len)
    return frame


@pytest.fixture(scope="module")
def of_orders():
    with pytest.warns(UserWarning, match="left out"):
        return sparknorm.fit(orders(), label="y", task="regression", max_epochs=8)


def test_every_kind_of_column_is_one_player(of_orders):
    rows = orders(6, seed=1).set_axis([5, 5, 3, 2, 1, 0])
    found = of_orders.explain(rows, top_k=2)
    assert list(found) == [*rows, "prediction", "base", "contributions", "reasons"]
    assert list(values_of(found)) == ["day", "months", "note", "price", "shop", "size", "tags"]
    np.testing.assert_allclose(totals(found), found.prediction, atol=1e-9)
    for values, reasons in zip(found.contributions, found.reasons, strict=True):
        largest = sorted(values, key=lambda name: -abs(values[name]))[:2]
        assert reasons == [{"column": name, "contribution": values[name]} for name in largest]
    alone = of_orders.explain(rows[4:5], top_k=2)
    assert alone.contributions.tolist() == found.contributions.tolist()[4:5]
    table = of_orders.explain(pa.Table.from_pandas(rows[::-1]), top_k=2)
    assert list(map(dict, table["contributions"].to_pylist())) == found.contributions.tolist()[::-1]
    assert list(of_orders.explain(rows[:0])) == list(found)


def test_the_background_is_distributed_as_the_training_rows(of_orders):
    encoder = of_orders.module[0]
    layout = Layout(encoder.codings)
    real, made = layout.unpacked(encoder.split()[0].predict(orders())), background(encoder, 2000)
    gaps = (made.fixed.mean(axis=0) - real.fixed.mean(axis=0)) / real.fixed.std(axis=0)
    # A real bag holds a repeated word once, with more weight.
    np.testing.assert_allclose(np.delete(gaps, layout.bags), 0, atol=0.05)
    assert made.pairs[:, 1].sum() / 2000 == pytest.approx(real.pairs[:, 1].sum() / 400, rel=0.1)


@pytest.mark.parametrize("labels", [["no", "yes"], [1, 2], ["a", "b", "c"]])
def test_a_classifier_is_explained_in_log_odds(labels):
    rows = loans()
    rows["repaid"] = pd.qcut(rows.years, len(labels), labels).tolist()
    found = sparknorm.fit(rows, label="repaid", max_epochs=2).explain(rows[:8])
    probabilities = np.stack(found.probability)
    p = probabilities.max(axis=1) if len(labels) > 2 else probabilities[:, -1]
    np.testing.assert_allclose(totals(found), np.log(p / (1 - p)), atol=1e-4)


@pytest.mark.parametrize("options", [{"criterion": "poisson"}, {"quantiles": [0.1, 0.9]}])
def test_counts_and_quantiles_are_explained_in_the_units_of_the_label(options):
    rows = loans().assign(visits=lambda frame: np.exp(frame.years).round())
    model = sparknorm.fit(rows, label="visits", task="regression", max_epochs=2, **options)
    found = model.explain(rows[:4])
    np.testing.assert_allclose(totals(found), model.predict(rows[:4]).prediction, atol=1e-9)


def test_a_released_model_is_explained():
    found = Model.load(RELEASED / "classifier").explain(loans(5))
    np.testing.assert_allclose(totals(found), np.stack(found.rawPrediction)[:, 1], atol=1e-9)


def shapley_through_predict(model, row, others):
    names = list(others)

    def worth(coalition):
        return model.predict(others.assign(**row[list(coalition)])).prediction.mean()

    worths = {frozenset(c): worth(c) for n in range(len(names) + 1) for c in combinations(names, n)}
    return [
        sum(
            (worths[c | {name}] - worths[c]) / (len(names) * math.comb(len(names) - 1, len(c)))
            for c in worths
            if name not in c
        )
        for name in names
    ]


@pytest.mark.parametrize("names", ["abc", "abcde"])
def test_contributions_are_the_shapley_values_of_real_rows(names, rng):
    x = pd.DataFrame({name: rng.normal(size=1500) for name in names})
    x["c"] = rng.lognormal(sigma=0.7, size=len(x))
    rows = x.assign(y=x.a * x.b + x.c + (x.a > 0) * (x.b > 0) * (x.c > 1))
    model = sparknorm.fit(rows, label="y", max_epochs=8)
    exact = [shapley_through_predict(model, x.iloc[row], x) for row in range(3)]
    np.testing.assert_allclose(values_of(model.explain(x[:3])), exact, atol=0.06)


def test_a_linear_label_has_its_terms_as_contributions(rng):
    x = pd.DataFrame({"a": rng.normal(5, 1, 2000), "b": rng.random(2000) * 4})
    x["noise"], x["shop"] = rng.normal(size=2000), [f"s{n}" for n in rng.integers(150, size=2000)]
    model = sparknorm.fit(x.assign(y=3 * x.a - 2 * x.b + rng.normal(size=2000) / 4), label="y")
    found = model.explain(x[:40])
    terms = pd.DataFrame({"a": 3 * (x.a - x.a.mean()), "b": -2 * (x.b - x.b.mean())})
    errors = values_of(found) - terms.assign(noise=0, shop=0)[:40]
    assert (errors.abs().mean() < 0.12).all()
    assert found.base[0] == pytest.approx(model.predict(x).prediction.mean(), abs=0.05)
    ranking = model.importance(x[:40])
    assert ranking.column.tolist()[:2] == ["a", "b"]
    np.testing.assert_allclose(ranking.importance, values_of(found).abs().mean()[ranking.column])


def test_a_sample_counts_copies_and_ignores_the_order(monkeypatch):
    model = sparknorm.fit(loans(), label="repaid", max_epochs=2, preset="quick")
    distinct = loans(200, seed=1).drop(columns="repaid")
    distinct.loc[0, "years"] = 3
    places = np.append(np.arange(200), np.zeros(200, int))
    exact = values_of(model.explain(distinct)).abs().iloc[places].mean()
    monkeypatch.setattr(importance, "SAMPLE_ROWS", 40)
    monkeypatch.setattr(importance, "BUCKETS", 128)
    found = model.importance(distinct.iloc[places])
    np.testing.assert_allclose(found.importance, exact[found.column], rtol=0.15)
    assert found.equals(model.importance(distinct.iloc[places[::-1]]))
    with pytest.raises(DataError, match="no valid rows"):
        model.importance(distinct[:0])


def test_a_module_and_a_z_score_are_players():
    rows = reviews().assign(stars=lambda frame: np.arange(len(frame)) % 5)
    encoder = nn.TableEncoder({"ids": embedder(), "stars": "scaled"})
    model = sparknorm.fit(rows, label="label", module=encoder, max_epochs=2)
    found = model.explain(rows[:4])
    assert {"ids", "stars"} <= set(values_of(found))
    np.testing.assert_allclose(totals(found), np.stack(found.rawPrediction)[:, 1], atol=1e-9)


def test_invalid_rows_are_kept_or_skipped():
    model = sparknorm.fit(loans(), label="repaid", max_epochs=1, preset="quick")
    rows = pd.DataFrame({"years": ["1.5", "many", "0"], "town": "Oslo"})
    with pytest.raises(DataError, match="years"):
        model.explain(rows)
    keeping, skipping = (
        replace(model, inputs=replace(model.inputs, handle_invalid=how)) for how in ("keep", "skip")
    )
    kept = keeping.explain(rows)
    assert kept.contributions[1] is kept.reasons[1] is None
    assert skipping.explain(rows).reasons.to_dict() == kept.reasons.drop(1).to_dict()
    assert skipping.explain(pa.table(rows))["reasons"].to_pylist() == kept.reasons.drop(1).tolist()
    assert keeping.importance(rows).equals(model.importance(rows.drop(1)))


def test_what_cannot_be_explained_is_refused(of_orders):
    with pytest.raises(ConfigError, match="keeps no distribution"):
        Model(nn.Linear(2, 1), Regression()).explain(orders(2))
    with pytest.raises(ConfigError, match="only a classifier or a regressor"):
        Model(of_orders.module).importance(orders(2))
    with pytest.raises(ConfigError, match="number of reasons"):
        of_orders.explain(orders(2), top_k=0)


def test_a_column_that_is_no_input_is_not_replaced():
    model = sparknorm.fit(loans(), "repaid", max_epochs=1)
    with pytest.raises(SchemaError, match="'reasons' already exists"):
        model.explain(loans(2).assign(reasons="by the clerk"))
