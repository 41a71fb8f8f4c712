"""`sparknorm demo`: the whole product on the handwritten digits."""

from collections.abc import Callable, Iterable
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import kernels, nn
from sparknorm.arrays import Array
from sparknorm.cli.io import catalog
from sparknorm.cli.io.writing import TableTarget
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.session import open_session
from sparknorm.errors import SparknormError
from sparknorm.files import AnyPath
from sparknorm.frames.inputs import Inputs
from sparknorm.ml import ModuleTransformer, NNClassifier
from sparknorm.models.model import Model
from sparknorm.spark import fit_statistics, internals


def run(folder: AnyPath, overwrite: bool, section: config.Spark) -> None:
    folder = folder.resolve()
    scaler_path, classifier_path = folder / "scaler.safetensors", folder / "classifier.safetensors"
    catalog.check_free([scaler_path, classifier_path], overwrite)
    spark = open_session(section, local_master="local[2]")
    table_path = folder / "digits.parquet"
    scheme = "file://" if isinstance(table_path, Path) else ""
    target = TableTarget(spark, f"{scheme}{table_path}", overwrite)
    target.check([])
    with (files("sparknorm") / "data" / "digits.csv").open("rb") as file:
        table = pd.read_csv(file)
    pixels = table.to_numpy(np.float64)[:, 2:]
    rows = list(zip(table.id.tolist(), table.label.tolist(), pixels.tolist(), strict=True))
    df = spark.createDataFrame(rows, "id long, label long, pixels array<double>").cache()
    terminal.say(
        f"{len(pixels):,} handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI, CC BY 4.0)"
    )

    scaler = _fit_every_way(df, pixels)
    catalog.save_model(
        Model(scaler, inputs=Inputs("pixels", (64,))), scaler_path, overwrite=overwrite
    )
    stage = ModuleTransformer(module=scaler, inputCol="pixels", outputCol="normalized")
    with terminal.working("transforming the table"):
        target.write(stage.transform(df), "parquet")
    route = "arrow_udf" if internals.has_arrow_udf(spark) else "mapInArrow"
    terminal.say(
        f"\n2. Transformed the table on the {kernels.active().name.title()} kernels "
        f"and the Arrow route ({route})"
    )

    catalog.save_model(_train_every_way(spark, table), classifier_path, overwrite=overwrite)
    terminal.say(f"\nModel: {scaler_path}\nOutput: {table_path}\nClassifier: {classifier_path}")


def _fit_every_way(df: DataFrame, pixels: Array) -> nn.Module:
    net = nn.Sequential(nn.MulConstant(1 / 16), nn.BatchNorm(64, eps=0), nn.Normalize())
    layouts = {
        "1 partition": df.coalesce(1),
        "7 partitions, shuffled": df.repartition(7),
        "10 partitions, sorted by label": df.repartitionByRange(10, "label"),
        "16 partitions, 13 or more empty": df.repartition(16, sf.col("label") % 3),
    }
    expected = (pixels / 16).mean(axis=0), (pixels / 16).var(axis=0, ddof=1)
    errors, fingerprints = {}, {}
    for name, layout in layouts.items():
        with terminal.working(f"fitting on {name}"):
            fitted = fit_statistics(net, layout, "pixels")
        layer = fitted.modules()["1"]
        pairs = zip((layer.running_mean, layer.running_var), expected, strict=True)
        errors[name] = [np.abs(found - wanted).max() for found, wanted in pairs]
        fingerprints[name] = _short_fingerprint(fitted)
    terminal.say("\n1. Cluster-wide statistics, and their largest difference from NumPy's")
    terminal.show_table(
        ["Layout", "Mean", "Variance", "Fingerprint"],
        [(k, f"{m:.1e}", f"{v:.1e}", fingerprints[k]) for k, (m, v) in errors.items()],
    )
    if not np.max(list(errors.values())) <= 1e-12:
        raise SparknormError("the statistics differ from NumPy's by more than 1e-12")
    terminal.say("All agree with NumPy to 1e-12")
    _compare(fingerprints.values())
    return fitted


def _train_every_way(spark: SparkSession, table: pd.DataFrame) -> Model:
    training, held_out = table[table.id % 5 != 0].drop(columns="id"), table[table.id % 5 == 0]
    training = training.loc[:, training.any()]  # Some pixels at the edge are always blank.
    df = spark.createDataFrame(training)
    fits: dict[str, Callable[[], Model]] = {
        "pandas, without Spark": lambda: sparknorm.fit(training, label="label"),
        "1 worker, sorted by label": lambda: NNClassifier().fit(df.orderBy("label")).model,
        "2 workers, 7 partitions": lambda: NNClassifier(numWorkers=2).fit(df.repartition(7)).model,
    }
    rows = []
    for name, fit in fits.items():
        with terminal.working(f"training on {name}"):
            model = fit()
        accuracy = (model.predict(held_out).prediction == held_out.label).mean()
        loss = model.history[-1]["loss"]
        rows.append((name, f"{loss:.9f}", f"{accuracy:.2%}", _short_fingerprint(model)))
    terminal.say("\n3. The default model of the raw table, with a fifth of the rows held out")
    terminal.show_table(["Run", "Final loss", "Accuracy", "Fingerprint"], rows)
    _compare(row[-1] for row in rows)
    return model


def _short_fingerprint(fitted: nn.Module | Model) -> str:
    return fitted.fingerprint()[:16]


def _compare(fingerprints: Iterable[str]) -> None:
    if len(set(fingerprints)) == 1:
        terminal.say("The fingerprints are equal: every bit is the same")
    elif kernels.active().name == "numpy":
        terminal.say("The fingerprints differ, as only the Numba kernels promise the same bits")
    else:
        raise SparknormError("the fingerprints differ, though they must not")
