import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparknorm
from sparknorm import Model, nn, optim
from sparknorm.core.type_inference import table_columns
from sparknorm.errors import ConfigError, DataError, SchemaError, ShapeError
from sparknorm.models.prediction import predicted
from sparknorm.optim.fitting.labels import classes_among
from tests.models.support import loans

QUICK = {"max_epochs": 3}


def test_the_defaults_learn_a_table_and_predict_adds_the_columns_of_transform():
    model, new = sparknorm.fit(loans(400), label="repaid"), loans(200, seed=1)
    scored = model.predict(new.set_index(new.index * 2))
    added = ["rawPrediction", "probability", "prediction", "predictedLabel", "labelIndex"]
    assert list(scored) == [*new, *added]
    assert scored.index.tolist() == list(range(0, 400, 2))
    assert model.labels == ["no", "yes"]
    assert (scored.predictedLabel == scored.repaid).mean() > 0.8
    assert model.summary().startswith("Predicts 'repaid', one of 2 classes: 'no', 'yes'")


def test_a_fit_and_its_model_never_import_pyspark(tmp_path):
    program = (
        "import sys, pandas as pd, sparknorm\n"
        "frame = pd.DataFrame({'x': [0.5, 1.5, 2.5, 3.5], 'label': list('aabb')})\n"
        "sparknorm.fit(frame, max_epochs=1).save('model.safetensors')\n"
        "sparknorm.Model.load('model.safetensors').predict(frame)\n"
        "assert 'pyspark' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_order_of_rows_and_columns_the_workers_and_the_kind_of_frame_change_nothing():
    frame = loans()
    options = {"label": "repaid", "validation_fraction": 0.2, **QUICK}
    expected = sparknorm.fit(frame, **options).fingerprint()
    others = frame.sample(frac=1, random_state=0)[["repaid", "town", "years"]]
    assert sparknorm.fit(others, num_workers=2, **options).fingerprint() == expected
    assert sparknorm.fit(pa.Table.from_pandas(others), **options).fingerprint() == expected
    assert (
        sparknorm.fit(frame, features_cols=["years", "town"], **options).fingerprint() == expected
    )
    assert sparknorm.fit(frame, seed=1, **options).fingerprint() != expected


@pytest.mark.parametrize("kind", [pa.Table, pa.RecordBatch])
def test_arrow_comes_back_as_arrow_and_names_may_have_any_case(kind):
    model, frame = sparknorm.fit(loans(), label="Repaid", **QUICK), loans(9, seed=1)
    scored = model.predict(kind.from_pandas(frame.rename(columns=str.upper)))
    assert isinstance(scored, kind)
    assert scored["probability"].to_pylist() == [*map(list, model.predict(frame).probability)]
    assert model.predict(kind.from_pandas(frame[:0])).schema.names[3:] == scored.schema.names[3:]


@pytest.mark.parametrize(
    ("labels", "is_classifier"),
    [(np.arange(120) % 20, True), (np.arange(120) % 21, False), (np.arange(120) % 2 / 2, False)],
)
def test_the_task_follows_from_the_label(labels, is_classifier):
    model = sparknorm.fit(loans().assign(label=labels), **QUICK)
    assert (model.labels is not None) == is_classifier


def test_a_regressor_predicts_numbers_or_arrays_in_the_units_of_its_label():
    frame = loans(300).drop(columns="repaid")
    frame["label"] = [[1e9 + 50 * years, -years] for years in frame.years]
    scored = sparknorm.fit(frame).predict(frame)
    errors = np.stack(scored.prediction) - np.stack(scored.label)
    assert (errors.std(axis=0) < 0.25 * np.stack(scored.label).std(axis=0)).all()


def test_labels_one_and_two_keep_their_numbers_and_take_a_threshold():
    frame = loans(300).assign(repaid=lambda rows: 1 + (rows.repaid == "yes"))
    model = sparknorm.fit(frame, label="repaid", threshold=0.3)
    scored = model.predict(frame)
    probabilities = np.stack(scored.probability)
    assert (probabilities[:, 0] == 0).all()
    np.testing.assert_array_equal(scored.prediction, 1 + (probabilities[:, 2] > 0.3))
    assert (scored.prediction == scored.repaid).mean() > 0.8
    assert set(model.with_threshold(1).predict(frame).prediction) == {1}


@pytest.mark.parametrize(
    ("found", "known", "classes"),
    [
        ([3, 1], (), (0, 1, 2, 3)),
        ([1, -1], (), (-1, 1)),
        ([2020, 2019], (), (2019, 2020)),
        ("ba", (), ("a", "b")),
        ("cb", ("a", "b", "c"), ("a", "b", "c")),
        ("ca", ("b", "c"), ("b", "c", "a")),
        ("yx", ("a", "b"), ("x", "y")),
    ],
)
def test_class_numbers_and_known_classes_stay_what_they_are(found, known, classes):
    assert classes_among(found, known) == classes


def test_a_net_keeps_the_numbers_of_its_classes_on_rows_that_lack_one():
    net, x = nn.Linear(1, 3), np.repeat([[-1.0], [1.0]], 20, axis=0)
    net.class_names = ["a", "b", "c"]
    options = {"optimizer": optim.Adam(0.5), "criterion": nn.CrossEntropy()}
    trained = optim.fit(net, x, np.repeat(["b", "c"], 20), **options).module
    assert trained.class_names == ("a", "b", "c")
    assert trained.predict(x[[0, -1]]).argmax(axis=1).tolist() == [1, 2]


def test_columns_that_other_tools_keep_for_themselves_are_no_features():
    frame = loans().assign(w=1.0, held=np.arange(120) % 9 == 0, probability=np.arange(120) % 7)
    for name in (
        "",
        "_c0",
        "Unnamed: 0",
        "__index_level_0__",
        "_rescued_data",
        "_hoodie_commit_time",
    ):
        frame[name] = np.arange(120) % 3
    options = {"weight_col": "w", "validation_indicator_col": "held", **QUICK}
    model = sparknorm.fit(frame, label="repaid", **options)
    assert table_columns(model.module) == ("probability", "town", "years")
    with pytest.raises(SchemaError, match="'prediction' already exists, and may hold an earlier"):
        sparknorm.fit(frame.assign(prediction=1.0), label="repaid")


def test_invalid_rows_follow_handle_invalid():
    frame = loans().astype({"years": object})
    frame.loc[3, "repaid"] = None
    with pytest.raises(DataError, match="'repaid' has a null row"):
        sparknorm.fit(frame, label="repaid")
    skipping = sparknorm.fit(frame, label="repaid", handle_invalid="skip", **QUICK)
    without = sparknorm.fit(frame.drop(3), label="repaid", **QUICK)
    assert skipping.module == without.module
    frame.loc[5, "years"] = "seven"
    with pytest.raises(DataError, match=r"'years' holds 'seven'.*handleInvalid"):
        without.predict(frame)
    assert skipping.predict(frame).index.tolist() == [*range(5), *range(6, 120)]
    keeping = sparknorm.fit(loans(), label="repaid", handle_invalid="keep", **QUICK).predict(frame)
    assert keeping.predictedLabel.isna().tolist() == [row == 5 for row in range(120)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"label": "repayed"}, SchemaError, "no column 'repayed'; did you mean 'repaid'"),
        ({"epochs": 2}, ConfigError, "unknown option 'epochs'; did you mean 'max_epochs'"),
        ({"maxEpochs": 2}, ConfigError, "did you mean 'max_epochs'"),
        ({"max_epochs": 0}, ConfigError, "max_epochs must be at least 1"),
        ({"task": "regression"}, SchemaError, "'repaid' holds .*string values, not numbers"),
        ({"task": "regression", "threshold": 0.5}, ConfigError, "threshold needs the task classif"),
        ({"label": "town", "threshold": 0.5}, ShapeError, "needs two classes, but there are 3"),
        ({"features_cols": ["town", "REPAID"]}, ConfigError, "cannot be one of the features"),
        ({"class_weights": {"maybe": 2}}, ConfigError, "no row has the label 'maybe'"),
    ],
)
def test_what_cannot_work_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        sparknorm.fit(loans(), **{"label": "repaid"} | options)


def test_a_wide_net_scores_a_few_rows_at_a_time():
    seen = []

    class Watch(nn.Module):
        keeps_shape = True

        def apply(self, x, ctx):
            seen.append(len(x))
            return x, None

    net = nn.Sequential(nn.Linear(1, 1 << 15), Watch(), nn.Linear(1 << 15, 1))
    frame = pd.DataFrame({"features": np.float32(np.arange(300))})
    scored = Model(net).predict(frame)
    assert (max(seen), sum(seen)) == (64, 300)
    np.testing.assert_array_equal(np.stack(scored.output), net.predict(frame.to_numpy()))


def test_labels_that_are_blank_or_numbers_as_text_make_no_classes():
    frame = loans()
    frame.loc[::9, "repaid"] = " "
    assert sparknorm.fit(frame, "repaid", handle_invalid="skip", **QUICK).labels == ["no", "yes"]
    with pytest.raises(DataError, match="'years' holds numbers as text"):
        sparknorm.fit(frame.astype(str), "years")
    codes = frame.assign(label=pd.Categorical(np.arange(120) % 30))
    assert len(sparknorm.fit(codes, **QUICK).labels) == 30


def test_predict_reads_an_index_and_replaces_no_column():
    model, frame = sparknorm.fit(loans(), "repaid", **QUICK), loans(9)
    found = model.predict(frame.set_index("town")).prediction
    assert found.tolist() == model.predict(frame).prediction.tolist()
    with pytest.raises(SchemaError, match="'prediction' already exists"):
        model.predict(frame.assign(Prediction=1))


def test_a_default_classifier_has_a_head_to_cut():
    model = sparknorm.fit(loans(), "repaid", max_epochs=1)
    assert sparknorm.without_head(model.module).predict(loans()[:2]).shape == (2, 384)


def test_the_onnxruntime_engine_refuses_a_raw_table():
    model = sparknorm.fit(loans(), "repaid", max_epochs=1)
    with pytest.raises(ConfigError, match="takes no raw table"):
        predicted(model.module, model.task, model.inputs, loans(), engine="onnxruntime")
