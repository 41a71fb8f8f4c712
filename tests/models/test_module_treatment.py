import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import Model, nn
from sparknorm.errors import ConfigError


def reviews(rows=200, seed=0):
    """Only the first two ids of a row tell its label."""
    rng = np.random.default_rng(seed)
    is_good = rng.random(rows) < 0.5
    ids = [
        [int(good), int(good), *rng.integers(2, 9, rng.integers(3)).tolist()] for good in is_good
    ]
    ids[::25] = [None] * len(ids[::25])
    return pd.DataFrame({"ids": ids, "price": rng.normal(size=rows), "label": is_good})


def embedder(scale=1e-3):
    return nn.Sequential(nn.Embedding(9, 6, pooling="mean"), nn.MulConstant(scale)).freeze()


@pytest.mark.parametrize("columns", [["ids", "price", "label"], ["ids", "label"]])
def test_a_module_reads_its_column_at_any_scale_and_is_saved_with_the_model(columns, tmp_path):
    encoder, new = nn.TableEncoder({"ids": embedder()}), reviews(seed=1)
    model = sparknorm.fit(reviews()[columns], module=encoder)
    assert "ids" in model.summary()
    assert "6 numbers from a module; 4.0% null" in model.summary()
    model.save(tmp_path / "model.safetensors")
    loaded = Model.load(tmp_path / "model.safetensors")
    assert loaded.fingerprint() == model.fingerprint()
    scored = loaded.predict(new)
    assert (scored.predictedLabel == new.label)[new.ids.notna()].mean() > 0.95
    np.testing.assert_array_equal(loaded.predict(new[7:8]).probability[7], scored.probability[7])


def test_the_workers_do_not_change_a_model_with_a_module():
    encoder = nn.TableEncoder({"ids": embedder()})
    one, two = (
        sparknorm.fit(reviews(), module=encoder, max_epochs=2, num_workers=n) for n in (1, 2)
    )
    assert one.fingerprint() == two.fingerprint()


def test_a_module_that_expects_to_learn_or_gives_no_vector_is_refused():
    with pytest.raises(ConfigError, match=r"'ids' would not be trained; call freeze\(\)"):
        nn.TableEncoder({"ids": embedder().unfreeze()})
    with pytest.raises(ConfigError, match="must give one vector of a fixed size"):
        nn.TableEncoder({"ids": nn.ReLU()})
