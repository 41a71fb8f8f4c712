"""`sparknorm demo`: the whole product on the handwritten digits."""

from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import kernels, nn, optim
from sparknorm.arrays import Array
from sparknorm.cli import config, terminal
from sparknorm.cli.session import open_session
from sparknorm.cli.writing import TableTarget
from sparknorm.core.tree import flatten
from sparknorm.errors import SparknormError
from sparknorm.formats import catalog
from sparknorm.ml import ModuleTransformer, NNClassifier
from sparknorm.spark import fit_statistics, internals


def run(folder: Path, overwrite: bool, section: config.Spark) -> None:
    folder = folder.resolve()
    scaler_path, classifier_path = folder / "scaler.safetensors", folder / "classifier.safetensors"
    catalog.check_free([scaler_path, classifier_path], overwrite)
    spark = open_session(section, local_master="local[2]")
    table_path = folder / "digits.parquet"
    target = TableTarget(spark, f"file://{table_path}", overwrite)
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

    fitted = _train_both_ways(df)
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
    net = nn.Sequential(nn.MulConstant(1 / 16), nn.BatchNorm(64), nn.Normalize())
    layouts = {
        "1 partition": df.coalesce(1),
        "7 partitions, shuffled": df.repartition(7),
        "10 partitions, sorted by label": df.repartitionByRange(10, "label"),
        "16 partitions, 13 or more empty": df.repartition(16, sf.col("label") % 3),
    }
    expected = (pixels / 16).mean(axis=0), (pixels / 16).var(axis=0, ddof=1)
    errors = {}
    for name, layout in layouts.items():
        with terminal.working(f"fitting on {name}"):
            fitted = fit_statistics(net, layout, "pixels")
        layer = fitted.modules()["1"]
        pairs = zip((layer.running_mean, layer.running_var), expected, strict=True)
        errors[name] = [np.abs(found - wanted).max() for found, wanted in pairs]
    terminal.say("\n1. Cluster-wide statistics, and their largest difference from NumPy's")
    terminal.show_table(
        ["Layout", "Mean", "Variance"],
        [(k, f"{m:.1e}", f"{v:.1e}") for k, (m, v) in errors.items()],
    )
    if not np.max(list(errors.values())) <= 1e-12:
        raise SparknormError("the statistics differ from NumPy's by more than 1e-12")
    terminal.say("All agree with NumPy to 1e-12")
    return fitted


def _train_both_ways(df: DataFrame) -> nn.Module:
    sparknorm.seed(0)
    net = nn.Sequential(
        nn.MulConstant(1 / 16),
        *(nn.Linear(64, 128, bias=False), nn.BatchNorm(128), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(128, 10),
    )
    estimator = NNClassifier(
        module=net.astype(np.float64),
        optimizer=optim.SGD(0.1, momentum=0.9, weight_decay=1e-3, schedule=optim.Cosine()),
        featuresCol="pixels",
        batchSize=64,
        maxEpochs=20,
        preciseStatistics=True,
    )
    training, held_out = df.where("id % 5 != 0"), df.where("id % 5 = 0")
    runs = {
        "1 worker": (1, training),
        "2 workers, rows sorted by label": (2, training.orderBy("label")),
    }
    rows, modules = [], []
    for name, (workers, data) in runs.items():
        with terminal.working(f"training on {name}"):
            model = estimator.setParams(numWorkers=workers).fit(data)
            right = sf.avg((sf.col("prediction") == sf.col("label")).cast("double"))
            accuracy = model.transform(held_out).select(right).collect()[0][0]
        rows.append((name, f"{model.history[-1]['loss']:.12f}", f"{accuracy:.2%}"))
        modules.append(model.module)
    terminal.say(
        "\n3. Training with synchronized batch norm and dropout, a fifth of the rows held out"
    )
    terminal.show_table(["Run", "Final loss", "Held-out accuracy"], rows)
    first, second = (flatten(module).arrays for module in modules)
    difference = max(np.abs(first[name] - second[name]).max() for name in first)
    terminal.say(f"Largest difference between the two models' weights: {difference:.1e}")
    return modules[-1]
