"""Test errors and CPU times of the default fit, beside LightGBM and CatBoost.

    python -m benchmarks.accuracy FOLDER [--tables bank flights] [--models sparknorm catboost]

FOLDER has a Parquet file for each table, and `peers.tsv`, whose columns `table`, `label` and `task`
list them. Every fifth row, from the first, is the test set. The error is 1 - AUC for the task
`binary`, log loss for `classes` and RMSE for `regression`. Every model runs on one thread. For a
peer that is not run, the error comes from its column in `peers.tsv`.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd
from sklearn import metrics

import sparknorm
from sparknorm.arrays import Array

PEERS = ("lightgbm", "catboost")
_ROUNDS_WITHOUT_GAIN = 50
_DATE = r"\d{4}-\d\d-\d\d|\d\d/\d\d/\d{4}"

# From all rows' features, the training rows' labels, which rows those are, and whether the labels
# are classes, to the predictions or probabilities of the other rows.
Learner = Callable[[pd.DataFrame, Array, Array, bool], Array]


def _sparknorm(x: pd.DataFrame, y: Array, trains: Array, classifies: bool, preset: str) -> Array:
    task = "classification" if classifies else "regression"
    model = sparknorm.fit(x[trains].assign(label=y), task=task, preset=preset)
    return np.stack(model.predict(x[~trains])["probability" if classifies else "prediction"].values)


def _for_trees(x: pd.DataFrame) -> pd.DataFrame:
    """Texts as categories, and a date as its instant, weekday, day of the year and hour."""
    columns = {}
    for name, column in x.items():
        if pd.api.types.is_numeric_dtype(column):
            columns[name] = column
        elif column.dropna().astype(str).str.match(_DATE).all():
            times = pd.to_datetime(column, utc=True)
            columns[name] = (times - times.min()).dt.total_seconds()
            for part in ("weekday", "dayofyear", "hour"):
                columns[f"{name} {part}"] = getattr(times.dt, part)
        else:
            columns[name] = column.fillna("").astype(str).astype("category")
    return pd.DataFrame(columns)


def _trees(x: pd.DataFrame, y: Array, trains: Array, classifies: bool, peer: str) -> Array:
    x = _for_trees(x)
    stops = np.random.default_rng(0).random(len(y)) < 0.1
    fitted, held_out = (x[trains][~stops], y[~stops]), (x[trains][stops], y[stops])
    model: Any
    if peer == "lightgbm":
        import lightgbm

        kind = lightgbm.LGBMClassifier if classifies else lightgbm.LGBMRegressor
        model = kind(n_estimators=2000, learning_rate=0.05, n_jobs=1, verbose=-1)
        stopping = lightgbm.early_stopping(_ROUNDS_WITHOUT_GAIN, verbose=False)
        model.fit(*fitted, eval_set=[held_out], callbacks=[stopping])
    else:
        import catboost

        kind = catboost.CatBoostClassifier if classifies else catboost.CatBoostRegressor
        categories = list(x.select_dtypes("category"))
        model = kind(thread_count=1, verbose=0, cat_features=categories, allow_writing_files=False)
        model.fit(*fitted, eval_set=held_out, early_stopping_rounds=_ROUNDS_WITHOUT_GAIN)
    return np.asarray((model.predict_proba if classifies else model.predict)(x[~trains]))


LEARNERS: dict[str, Learner] = {
    "sparknorm": partial(_sparknorm, preset="accurate"),
    "quick": partial(_sparknorm, preset="quick"),
    **{peer: partial(_trees, peer=peer) for peer in PEERS},
}


def error_of(task: str, y: Array, predicted: Array) -> float:
    if task == "binary":
        return float(1 - metrics.roc_auc_score(y, predicted[:, 1]))
    if task == "classes":
        return float(metrics.log_loss(y, predicted, labels=range(predicted.shape[1])))
    return float(np.sqrt(metrics.mean_squared_error(y, predicted)))


def measure(learner: Learner, table: pd.DataFrame, label: str, task: str) -> tuple[float, float]:
    """The test error, and the CPU seconds of the fit and of predicting the test rows."""
    trains, classifies = np.arange(len(table)) % 5 > 0, task != "regression"
    y = np.unique(table[label], return_inverse=True)[1] if classifies else table[label].to_numpy()
    started = time.process_time()
    with sparknorm.threads(1):
        predicted = learner(table.drop(columns=label), y[trains], trains, classifies)
    seconds = time.process_time() - started
    return error_of(task, y[~trains], predicted), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+")
    parser.add_argument("--models", nargs="+", choices=LEARNERS, default=["sparknorm", *PEERS])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    listed = pd.read_csv(arguments.folder / "peers.tsv", sep="\t", index_col="table")
    shown = list(dict.fromkeys([*arguments.models, *PEERS]))
    print("| Table |", " | ".join(shown), f"| {shown[0]} over the better peer |")
    print("|---" * (len(shown) + 2) + "|")
    # The first fit of a process also loads or compiles the kernels.
    sparknorm.fit(
        pd.DataFrame({"x": np.arange(1000) / 7, "label": np.arange(1000) % 2}), max_epochs=1
    )
    ratios = []
    for name, row in listed.loc[arguments.tables or listed.index].iterrows():
        table = pd.read_parquet(arguments.folder / f"{name}.parquet")
        errors = {peer: row[peer] for peer in PEERS if peer not in arguments.models}
        times = {}
        for model in arguments.models:
            errors[model], seconds = measure(LEARNERS[model], table, row["label"], row["task"])
            times[model] = f" in {seconds:.1f} s"
        ratios.append(errors[shown[0]] / min(errors[peer] for peer in PEERS))
        cells = [f"{errors[model]:.5g}{times.get(model, '')}" for model in shown]
        print(f"| {name} | {' | '.join(cells)} | {ratios[-1]:.3f} |", flush=True)
    print("| Geometric mean |" + " |" * len(shown), f"{geometric_mean(ratios):.3f} |")


if __name__ == "__main__":
    main()
