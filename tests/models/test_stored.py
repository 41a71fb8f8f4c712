import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparknorm
from sparknorm import Model, nn, optim
from sparknorm.errors import FormatError
from tests.models.support import loans

DATA = Path(__file__).parents[1] / "data"
RELEASED = DATA / "tables_0_2"
EXPECTED = np.load(RELEASED / "expected.npz")
OPTIONS = {"optimizer": optim.Adam(0.05), "criterion": nn.CrossEntropy(), "batch_size": 32}


def test_one_file_holds_the_whole_model(tmp_path):
    model = sparknorm.fit(loans(), "repaid", threshold=0.8, prediction_col="pays", max_epochs=2)
    model.save(path := tmp_path / "model.safetensors")
    loaded = Model.load(path)
    assert (loaded.fingerprint(), loaded.summary()) == (model.fingerprint(), model.summary())
    assert (loaded.threshold, loaded.labels) == (0.8, ["no", "yes"])
    pd.testing.assert_frame_equal(loaded.predict(loans()), model.predict(loans()))
    assert sparknorm.load(path) == model.module
    assert model.with_threshold(0.5).fingerprint() != model.fingerprint()


@pytest.mark.parametrize(
    ("name", "key", "threshold", "column"),
    [("classifier", "classifier", 0.8, "pays"), ("from_command.safetensors", "command", 0.2, None)],
)
def test_released_models_open_with_their_threshold_and_labels(name, key, threshold, column):
    model = Model.load(RELEASED / name)
    scored = model.predict(loans(20, seed=1))
    assert (model.threshold, model.labels) == (threshold, ["no", "yes"])
    np.testing.assert_array_equal(np.stack(scored.probability), EXPECTED[key])
    np.testing.assert_array_equal(scored[column or "prediction"], EXPECTED[f"{key}_choice"])
    assert scored.labelIndex.tolist() == (scored.repaid == "yes").tolist()


def test_a_released_net_keeps_its_fingerprint():
    assert Model.load(RELEASED / "classifier").module.fingerprint() == EXPECTED["fingerprint"]


def test_a_net_that_was_saved_alone_says_what_it_predicts(tmp_path):
    frame = loans().drop(columns="repaid").assign(label=lambda rows: rows.years * 9)
    for model in sparknorm.fit(frame, max_epochs=1), sparknorm.fit(loans(), "repaid", max_epochs=1):
        model.module.save(path := tmp_path / "net.safetensors")
        found = Model.load(path).predict(frame).prediction
        pd.testing.assert_series_equal(found, model.predict(frame).prediction)


@pytest.mark.parametrize("name", ["module.safetensors", "stage"])
def test_a_released_scaler_opens_as_a_model(name):
    model = Model.load(DATA / "scaler" / name)
    scaler = model.module
    frame = pd.DataFrame({column: [1.0, None] for column in scaler.columns})
    frame[list(scaler.group_columns)] = [scaler.keys[0]] * 2
    scored = model.predict(frame).drop(columns=list(frame))
    found = np.array(scored.to_numpy().tolist(), float).reshape(2, -1)
    np.testing.assert_array_equal(found, scaler.predict(frame))


def test_a_pipeline_with_a_stage_before_the_model_is_refused_and_its_stages_open():
    with pytest.raises(FormatError, match="several modules"):
        Model.load(DATA / "format1/pipeline")
    for stage in (DATA / "format1/pipeline/stages").iterdir():
        assert Model.load(stage).module == sparknorm.load(stage)


@pytest.mark.parametrize("folder", [RELEASED / "checkpoint", DATA / "format3"])
def test_the_stored_checkpoint_of_a_table_fit_resumes(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "run")
    net, frame, epochs = nn.Sequential(nn.TableEncoder(), nn.Linear(None, 2)), loans(), set()
    x, options = frame[["years", "town"]], {"max_epochs": 4, **OPTIONS}
    resumed = optim.fit(
        net,
        x,
        frame.repaid,
        checkpoint_dir=tmp_path / "run",
        on_progress=lambda record: epochs.add(record["epoch"]),
        **options,
    ).module
    assert epochs == {3, 4}
    if folder.name == "format3":
        assert resumed == optim.fit(net, x, frame.repaid, **options).module
    else:
        np.testing.assert_array_equal(resumed.predict(loans(20, seed=1)), EXPECTED["resumed"])
