import pytest

import sparknorm
from sparknorm.errors import ConfigError, SparknormWarning
from sparknorm.ml import NNRegressor
from tests.models.test_presets import visits


def test_label_statistics_characters_and_a_wild_label_give_the_bits_of_a_frame(spark):
    frame = visits(1200)
    frame["page"] = [f"/{'ab'[i % 2]}x{'yz'[i % 3 % 2]}/{i}" for i in range(len(frame))]
    frame.loc[0, "label"] = -1e9
    with pytest.warns(SparknormWarning, match="far beyond all others"):
        expected = sparknorm.fit(frame, max_epochs=2)
    with pytest.warns(SparknormWarning, match="far beyond all others"):
        found = NNRegressor(maxEpochs=2, numWorkers=2).fit(
            spark.createDataFrame(frame).repartition(3)
        )
    assert "runs of characters" in expected.summary()
    assert found.model.fingerprint() == expected.fingerprint()


def test_a_preset_is_refused_beside_a_net(spark):
    estimator = NNRegressor(module=sparknorm.nn.Linear(None, 1), preset="accurate")
    with pytest.raises(ConfigError, match="preset chooses the net"):
        estimator.fit(spark.createDataFrame(visits(5)))
