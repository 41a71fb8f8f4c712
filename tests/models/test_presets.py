"""What the default net learns, and what its label statistics must never give away."""

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import Model, nn, optim
from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.nn.tables import label_statistics
from sparknorm.nn.tables.tally import Tally
from sparknorm.nn.tables.texts import integer_hashes
from sparknorm.optim.fitting.member_weights import best_weights
from sparknorm.optim.step import graph_step
from tests.models.support import loans
from tests.tables.support import mixed


def visits(rows, seed=0):
    """The label follows from a whole number that is an id, and its order says nothing."""
    effects, rng = np.random.default_rng(9).normal(size=300), np.random.default_rng(seed)
    user, shop = rng.integers(300, size=rows), rng.integers(80, size=rows)
    columns = {"user": user, "shop": [f"s{i}" for i in shop], "size": rng.normal(size=rows)}
    return pd.DataFrame(columns).assign(label=effects[user] + rng.normal(size=rows) / 4)


def rmse(model, frame):
    return np.sqrt(np.mean((model.predict(frame).prediction - frame.label) ** 2))


def accuracy(model, frame):
    return (model.predict(frame).prediction == frame.label).mean()


@pytest.fixture(scope="module")
def of_visits():
    return sparknorm.fit(visits(2000), max_epochs=8)


def test_the_default_is_an_ensemble_and_quick_is_one_net():
    for preset, layer in ((None, nn.EnsembleLinear), ("quick", nn.Linear)):
        model = sparknorm.fit(loans(), "repaid", preset=preset, max_epochs=1)
        assert type(model.module.layers[1]) is layer


def test_a_preset_is_refused_beside_a_net():
    with pytest.raises(ConfigError, match="preset chooses the net"):
        sparknorm.fit(loans(), "repaid", preset="quick", module=nn.Linear(None, 2))


def test_whole_numbers_that_are_ids_are_learned_and_saved(of_visits, tmp_path):
    new = visits(500, seed=1)
    assert rmse(of_visits, new) < 0.5
    of_visits.save(tmp_path / "model.safetensors")
    loaded = Model.load(tmp_path / "model.safetensors")
    expected = of_visits.predict(new).prediction
    assert loaded.predict(new).prediction.equals(expected)
    assert loaded.predict(new[:1]).prediction[0] == expected[0]


def test_training_further_counts_no_row_twice_and_forgets_no_group(of_visits):
    before = of_visits.module.layers[0].statistics
    further = sparknorm.fit(
        visits(2000)[:300], module=of_visits.module, max_epochs=1, optimizer="adam"
    )
    after = further.module.layers[0].statistics
    assert np.isin(before.keys, after.keys).all()
    assert after.totals[:, 0].max() <= before.totals[:, 0].max() + 3
    assert rmse(further, visits(500, seed=1)) < 0.5


def test_a_new_net_on_a_fitted_encoder_forgets_the_earlier_label(of_visits):
    frame = visits(600).eval("label = -label")
    model = sparknorm.fit(frame, module=of_visits.module.layers[0], max_epochs=1)
    assert model.module.layers[0].statistics.totals[:, 0].max() < 20


@pytest.mark.parametrize("label", ["label", "town", "point"])
def test_the_bits_ignore_workers_row_order_a_resume_and_the_compiled_step(
    label, tmp_path, monkeypatch
):
    frame = mixed(500).dropna(subset=label).infer_objects()
    options = {"label": label, "max_epochs": 2, "validation_fraction": 0.2}
    expected = sparknorm.fit(frame, **options).fingerprint()

    def stop(record):
        if "validation_loss" in record:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        sparknorm.fit(frame, checkpoint_dir=tmp_path, on_progress=stop, **options)
    monkeypatch.setattr(graph_step, "with_chains", lambda graph, buffers: graph)
    resumed = sparknorm.fit(frame[::-1], checkpoint_dir=tmp_path, num_workers=3, **options)
    assert resumed.fingerprint() == expected


@pytest.mark.parametrize("most_groups", [100, 1 << 16])
def test_no_row_sees_its_own_label(most_groups, monkeypatch, rng):
    monkeypatch.setattr(label_statistics, "_MOST_GROUPS_OF_SEVERAL", most_groups)
    frame = visits(2000).assign(label=rng.normal(size=2000))
    model = sparknorm.fit(frame, max_epochs=2, batch_size=32)
    assert model.history[-1]["loss"] > 0.85
    other = sparknorm.fit(frame, max_epochs=2, batch_size=32, num_workers=3)
    assert other.fingerprint() == model.fingerprint()


def test_sparsity_takes_away_the_weights_of_a_useless_feature(rng):
    x = rng.normal(size=(2000, 2)).astype(np.float32)
    first = nn.EnsembleLinear(None, (0, 0), 1, bias=False, sparsity=(0.5, 0))
    options = {"optimizer": optim.Adam(0.02), "criterion": nn.MSE(), "max_epochs": 20}
    net = nn.Sequential(first, nn.EnsembleMean(2))
    fit = optim.fit(net, x, x[:, 0] + rng.normal(size=2000), **options)
    useful, useless = fit.module.layers[0].shared_weight
    assert useless[0] == 0 != useless[1]
    assert useful.min() > 0.8


def test_a_table_of_repeated_rows_still_teaches_about_new_ones(rng):
    x = rng.normal(size=(1000, 3))
    frame = pd.DataFrame(x, columns=list("abc")).assign(label=x[:, 0] + x[:, 1])
    assert rmse(sparknorm.fit(pd.concat([frame[:500]] * 3), max_epochs=8), frame[500:]) < 0.4


def test_a_rare_class_is_predicted(rng):
    def table(rows, rare):
        x = rng.normal(size=(rows, 5))
        x[:rare, :2] += 3
        return pd.DataFrame(x, columns=list("abcde")).assign(label=np.arange(rows) < rare)

    model = sparknorm.fit(table(3000, 9))
    assert accuracy(model, table(200, 200)) > 0.35
    assert accuracy(model, table(2000, 0)) > 0.995


def test_one_wild_label_does_not_drown_the_others(rng):
    frame = pd.DataFrame({"x": rng.normal(size=400)}).eval("label = 10 * x")
    with pytest.warns(SparknormWarning, match="1 of 400 labels far beyond all others"):
        model = sparknorm.fit(frame.assign(label=[1e9, *frame.label[1:]]))
    assert rmse(model, frame) < 2.5


@pytest.mark.parametrize(
    ("letters", "cues"),
    [("กขคงจฉชซญดตถทนบ", ("แมว", "ปลา")), ("的一是不了人我在有他", ("上下", "下上")),
     ("abcdefg/-", ("/shop/", "/news/"))],
)  # fmt: skip
def test_text_without_spaces_is_read_in_runs_of_characters(letters, cues, rng):
    labels = rng.integers(2, size=700)
    noise = ["".join(row) for row in rng.choice(list(letters), (700, 8))]
    texts = [text[:4] + cues[y] + text[4:] for text, y in zip(noise, labels, strict=True)]
    frame = pd.DataFrame({"text": texts, "label": labels})
    model = sparknorm.fit(frame[:500], max_epochs=5)
    assert "runs of characters" in model.summary()
    assert accuracy(model, frame[500:]) > 0.95
    assert model.predict(frame[:1].assign(text=None)).prediction.notna().all()


def test_texts_that_differ_only_in_their_numbering_are_ids():
    frame = loans().assign(customer=[f"CUST-{i:05}" for i in range(120)])
    with pytest.warns(SparknormWarning, match=r"'customer' \(looks like an id\)"):
        sparknorm.fit(frame, "repaid", max_epochs=1)


@pytest.mark.parametrize("count", [500, 9000, 200_000])
def test_a_tally_estimates_how_many_values_it_saw(count):
    tally = Tally.of(integer_hashes(np.arange(count).repeat(4)), 4096)
    assert tally.distinct == pytest.approx(count, rel=0.3)


def test_equal_members_weigh_the_same_and_a_bad_one_nothing():
    assert best_weights(np.ones(4), 0.9, 0).tolist() == [0.25] * 4
    assert best_weights(np.ones(4), 1.0, 0).tolist() == [0.25] * 4
    assert best_weights(np.array([1.0, 1.0, 3.0]), 1.4, 0).tolist() == [0.5, 0.5, 0]
    assert best_weights(np.array([1.0, 3.0]), 1.4, chance=2).tolist() == [0.5, 0.5]
