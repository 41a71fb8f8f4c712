"""`sparknorm demo`: the whole product on the handwritten digits."""

from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import kernels, nn, optim
from sparknorm.arrays import Array
from sparknorm.cli.io.writing import TableTarget
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.session import open_session
from sparknorm.errors import SparknormError
from sparknorm.files import AnyPath
from sparknorm.formats import catalog
from sparknorm.ml import ModuleTransformer, NNClassifier
from sparknorm.spark import fit_statistics
from sparknorm.spark.platform import internals


def run(folder: AnyPath, overwrite: bool, section: config.Spark) -> None:
    folder = folder.resolve()
    scaler_path, classifier_path = folder / "scaler.safetensors", folder / "classifier.safetensors"
    catalog.check_free([scaler_path, classifier_path], overwrite)
    spark = open_session(section, local_master="local[2]")
    table_path = folder / "digits.parquet"
    scheme = "file://" if isinstance(table_path, Path) else ""
    target = TableTarget(spark, f"{scheme}{table_path}", overwrite)
    target.check([])
    df, pixels = _digits(spark)
    terminal.say(
        f"{len(pixels):,} handwritten digits of 8x8 pixels (Alpaydin and Kaynak, UCI, CC BY 4.0)"
    )

    scaler = _fit_every_way(df, pixels)
    catalog.save_model(
        catalog.Model(scaler, (64,), {"columns": ["pixels"]}), scaler_path, overwrite=overwrite
    )
    stage = ModuleTransformer(module=scaler, inputCol="pixels", outputCol="normalized")
    with terminal.working("transforming the table"):
        target.write(stage.transform(df), "parquet")
    route = "arrow_udf" if internals.has_arrow_udf(spark) else "mapInArrow"
    terminal.say(
        f"\n2. Transformed the table on the {kernels.active().name.title()} kernels "
        f"and the Arrow route ({route})"
    )

    fitted = _train_every_way(df)
    job = {
        "columns": ["pixels"],
        "task": "classification",
        "criterion": nn.CrossEntropy().to_json(),
    }
    catalog.save_model(catalog.Model(fitted, (64,), job), classifier_path, overwrite=overwrite)
    terminal.say(f"\nModel: {scaler_path}\nOutput: {table_path}\nClassifier: {classifier_path}")


def _digits(spark: SparkSession) -> tuple[DataFrame, Array]:
    with (files("sparknorm") / "data" / "digits.csv").open("rb") as file:
        table = pd.read_csv(file).to_numpy()
    pixels = table[:, 2:].astype(np.float64)
    rows = list(zip(table[:, 0].tolist(), table[:, 1].tolist(), pixels.tolist(), strict=True))
    return spark.createDataFrame(rows, "id long, label long, pixels array<double>").cache(), pixels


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


def _train_every_way(df: DataFrame) -> nn.Module:
    sparknorm.seed(0)
    net = nn.Sequential(
        nn.MulConstant(1 / 16),
        *(nn.Linear(64, 128, bias=False), nn.BatchNorm(128), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(128, 10),
    )
    estimator = NNClassifier(
        module=net,
        optimizer=optim.SGD(0.1, momentum=0.9, weight_decay=1e-3, schedule=optim.Cosine()),
        featuresCol="pixels",
        batchSize=64,
        maxEpochs=20,
        preciseStatistics=True,
    )
    training, held_out = df.where("id % 5 != 0"), df.where("id % 5 = 0")
    runs = {
        "1 worker": (1, training),
        "2 workers, sorted by label": (2, training.orderBy("label")),
        "2 workers, 7 partitions": (2, training.repartition(7)),
    }
    rows = []
    for name, (workers, data) in runs.items():
        with terminal.working(f"training on {name}"):
            model = estimator.setParams(numWorkers=workers).fit(data)
            right = sf.avg((sf.col("prediction") == sf.col("label")).cast("double"))
            accuracy = model.transform(held_out).select(right).collect()[0][0]
        loss = model.history[-1]["loss"]
        rows.append((name, f"{loss:.9f}", f"{accuracy:.2%}", _short_fingerprint(model.module)))
    terminal.say(
        "\n3. Training in float32 with batch norm and dropout, a fifth of the rows held out"
    )
    terminal.show_table(["Run", "Final loss", "Accuracy", "Fingerprint"], rows)
    _compare(row[-1] for row in rows)
    return model.module


def _short_fingerprint(module: nn.Module) -> str:
    return module.fingerprint()[:16]


def _compare(fingerprints: Iterable[str]) -> None:
    if len(set(fingerprints)) == 1:
        terminal.say("The fingerprints are equal: every bit is the same")
    elif kernels.active().name == "numpy":
        terminal.say("The fingerprints differ, as only the Numba kernels promise the same bits")
    else:
        raise SparknormError("the fingerprints differ, though they must not")
