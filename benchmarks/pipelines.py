"""Statistics and transforms on Spark, from Parquet to Parquet or to a sink that discards rows."""

from functools import partial

import numpy as np
from numpy.testing import assert_allclose
from pyspark.ml import PipelineModel
from pyspark.ml.feature import Normalizer, StandardScaler, VectorAssembler
from pyspark.ml.functions import array_to_vector, predict_batch_udf, vector_to_array
from pyspark.sql.types import ArrayType, FloatType

from benchmarks import data
from benchmarks.harness import OURS, Result, interleaved
from sparknorm import nn
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import fit_statistics

ROUNDS = 5
WIDTH = 256
# What a table that is not plain Parquet gets.
BY_ARROW = 'sparknorm, route="arrow"'


def _features(rng, rows):
    return {"x": rng.standard_normal((rows, WIDTH), np.float32) + 3}


def _mllib_scaler(column):
    return StandardScaler(withMean=True, inputCol=column, outputCol="scaled")


def statistics(spark, scratch):
    for rows, target in (200_000, 2), (1_000_000, 3):
        df = spark.read.parquet(data.write(scratch / f"statistics-{rows}", rows, _features))
        contestants = {
            OURS: partial(fit_statistics, nn.BatchNorm(WIDTH), df, "x"),
            "StandardScaler.fit": partial(
                _mllib_scaler("v").fit, df.select(array_to_vector("x").alias("v"))
            ),
            BY_ARROW: partial(fit_statistics, nn.BatchNorm(WIDTH), df, "x", route="arrow"),
            "scan": partial(data.drain, df.select("x")),
        }
        assert_allclose(
            contestants[OURS]().running_var ** 0.5,
            contestants["StandardScaler.fit"]().std,
            rtol=1e-10,
        )
        seconds = interleaved(contestants, ROUNDS)
        yield Result(
            f"Statistics, {rows:,} x {WIDTH}", seconds, {"StandardScaler.fit": target}, "scan"
        )


def vector_statistics(spark, scratch):
    """Vectors as Spark stores them. Snappy compresses those of floats, which both must undo."""
    for kind, dtype in ("doubles", np.float64), ("floats", np.float32):

        def columns(rng, rows, dtype=dtype):
            return {"x": rng.standard_normal((rows, 200), dtype)}

        arrays = spark.read.parquet(data.write(scratch / kind, 250_000, columns))
        arrays.select(array_to_vector("x").alias("v")).write.parquet(str(scratch / f"{kind}-v"))
        df = spark.read.parquet(str(scratch / f"{kind}-v"))
        contestants = {
            OURS: partial(fit_statistics, nn.BatchNorm(200), df, "v"),
            "StandardScaler.fit": partial(_mllib_scaler("v").fit, df),
        }
        ours, theirs = (fit() for fit in contestants.values())
        assert_allclose(ours.running_var**0.5, theirs.std, rtol=1e-10)
        work = f"Statistics, 250,000 Vectors of 200 {kind}"
        yield Result(work, interleaved(contestants, ROUNDS, 2), {"StandardScaler.fit": 3})


def _fitted(df, vector):
    """The same scaling and L2 normalization, as our module and as MLlib's stages."""
    scaler = _mllib_scaler(vector).fit(df)
    layer = nn.BatchNorm(len(scaler.mean), eps=0)
    layer.running_mean, layer.running_var = scaler.mean.toArray(), scaler.std.toArray() ** 2
    stages = PipelineModel([scaler, Normalizer(inputCol="scaled", outputCol="y")])
    return nn.Sequential(layer, nn.Normalize()), stages


def _race(work, frames, kept, targets, scan):
    """`frames` are DataFrames with the result in y. Only `kept` and y reach the sink."""
    for frame in frames.values():
        assert_allclose(data.first_rows(frame, "y"), data.first_rows(frames[OURS], "y"), atol=1e-6)
    contestants = {
        name: partial(data.drain, frame.select(*kept, "y")) for name, frame in frames.items()
    }
    return Result(
        work,
        interleaved(contestants | {"scan": partial(data.drain, scan)}, ROUNDS),
        targets,
        "scan",
    )


def transforms(spark, scratch):
    others = [f"other{i}" for i in range(30)]

    def columns(rng, rows):
        return _features(rng, rows) | {name: rng.random(rows) for name in others}

    df = spark.read.parquet(data.write(scratch / "transforms", 200_000, columns))
    vectors = df.withColumn("v", array_to_vector("x"))
    net, mllib = _fitted(vectors, "v")
    mean, scale = net[0].running_mean.astype("f4"), (net[0].running_var ** -0.5).astype("f4")

    def make_predict():
        def predict(x):
            y = (x - mean) * scale
            y /= np.sqrt(np.einsum("ij,ij->i", y, y))[:, None]
            return y

        return predict

    udf = predict_batch_udf(
        make_predict,
        return_type=ArrayType(FloatType()),
        batch_size=2048,
        input_tensor_shapes=[[WIDTH]],
    )
    frames = {
        OURS: ModuleTransformer(module=net, inputCol="x", outputCol="y").transform(df),
        "predict_batch_udf": df.withColumn("y", udf("x")),
        "MLlib": mllib.transform(vectors),
        BY_ARROW: ModuleTransformer(
            module=net, inputCol="x", outputCol="y", route="arrow"
        ).transform(df),
    }
    targets = {"predict_batch_udf": 3.5, "MLlib": 1.3}
    work = f"Transform, 200,000 x {WIDTH}, array column"
    yield _race(work, frames, [], targets, df.select("x"))
    yield _race(f"{work} beside 30 others", frames, others, targets, df.drop("id"))

    vectors.select("id", "v").write.parquet(path := str(scratch / "vectors"))
    stored = spark.read.parquet(path)
    frames = {
        OURS: ModuleTransformer(module=net, inputCol="v", outputCol="y").transform(stored),
        "MLlib": mllib.transform(stored),
        BY_ARROW: ModuleTransformer(
            module=net, inputCol="v", outputCol="y", route="arrow"
        ).transform(stored),
    }
    work = f"Transform, 200,000 x {WIDTH}, Vector in and out"
    yield _race(work, frames, [], {}, stored.select("v"))


def files(spark, scratch):
    df = spark.read.parquet(data.write(scratch / "files", 200_000, _features))
    vectors = df.withColumn("v", array_to_vector("x"))
    net, mllib = _fitted(vectors, "v")
    stage = ModuleTransformer(module=net, inputCol="x", outputCol="y")
    # MLlib's Vectors hold doubles. Like us, it writes floats here, which are half the bytes.
    theirs = mllib.transform(vectors).select(
        *df.columns, vector_to_array("y", "float32").alias("y")
    )
    writers = {
        OURS: partial(stage.transformToParquet, df, overwrite=True),
        "MLlib": partial(theirs.write.parquet, mode="overwrite"),
        "sparknorm, Spark's writer": partial(stage.transform(df).write.parquet, mode="overwrite"),
    }
    paths = {name: str(scratch / f"files-{i}") for i, name in enumerate(writers)}
    contestants = {name: partial(write, paths[name]) for name, write in writers.items()}
    seconds = interleaved(contestants, ROUNDS)
    ours, *others = (spark.read.parquet(path) for path in paths.values())
    for other in others:
        assert (other.schema, other.count()) == (ours.schema, ours.count())
        assert_allclose(
            data.first_rows(other, "x", "y"), data.first_rows(ours, "x", "y"), atol=1e-6
        )
    yield Result(f"Parquet to Parquet, 200,000 x {WIDTH}", seconds, {"MLlib": 3})


def scalars(spark, scratch):
    names = [f"c{i}" for i in range(20)]
    path = data.write(
        scratch / "scalars",
        1_000_000,
        lambda rng, rows: {n: rng.random(rows) for n in names},
        250_000,
    )
    df = spark.read.parquet(path)
    assembled = VectorAssembler(inputCols=names, outputCol="v").transform(df)
    net, mllib = _fitted(assembled, "v")
    frames = {
        OURS: ModuleTransformer(module=net, inputCols=names, outputCol="y").transform(df),
        "MLlib": mllib.transform(assembled),
    }
    yield _race(
        "Transform, 1,000,000 rows of 20 scalar columns", frames, [], {"MLlib": 2}, df.drop("id")
    )
    frames[OURS] = ModuleTransformer(module=net, inputCol="v", outputCol="y").transform(assembled)
    work = "Transform, the same as Vectors from VectorAssembler"
    yield _race(work, frames, [], {}, assembled.select("v"))
