"""python -m benchmarks.growth: time and memory at ten times the size, and traffic by workers."""

import time
from functools import partial
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose
from pyspark.sql import SparkSession
from pyspark.sql import functions as sf

from benchmarks.data import drain, mlp
from benchmarks.pretrained import MINILM, sentences
from sparknorm import nn, optim, pretrained
from sparknorm.collective import run_on_threads
from sparknorm.ml import ModuleTransformer, NNClassifier
from sparknorm.spark import fit_statistics
from sparknorm.spark.local import start_spark

# rows, features, partitions
SIZES = {
    "base": (100_000, 64, 20),
    "10x rows": (1_000_000, 64, 20),
    "10x features": (100_000, 640, 20),
    "10x partitions": (100_000, 64, 200),
}
MEMORY_BUDGET_MB = 16
MODEL_PARTITIONS = 200
PARTITIONS, WIDE = 1000, 2048


def descendants(pid):
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in task.read_text().split():
            yield child
            yield from descendants(child)


def processes(name):
    return [p for p in descendants("self") if name in Path(f"/proc/{p}/comm").read_text()]


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


def measured(work):
    """Seconds, and the peak resident megabytes of the driver, the largest worker and the JVM.

    A JVM fills its heap with garbage, so the heap that a collection leaves in use is given too.
    """
    for pid in ["self", *processes("python"), *processes("java")]:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Linux: restart the peak.
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    worker, jvm = (max(map(peak_megabytes, processes(name))) for name in ("python", "java"))
    runtime = SparkSession.active().sparkContext._jvm.java.lang.Runtime.getRuntime()
    runtime.gc()
    heap = (runtime.totalMemory() - runtime.freeMemory()) >> 20
    return f"{seconds:.1f} s, {peak_megabytes('self')} / {worker} / {jvm} ({heap}) MB"


def jobs(spark, rows, features, partitions):
    x = sf.expr(f"transform(sequence(1, {features}), i -> float(hash(id, i) / 2e9))")
    df = spark.range(rows, numPartitions=partitions).select(
        x.alias("x"), (sf.col("id") % 10).alias("label")
    )
    scaler = nn.Sequential(nn.BatchNorm(features), nn.Normalize())
    estimator = NNClassifier(
        module=mlp(features),
        featuresCol="x",
        batchSize=512,
        maxEpochs=1,
        numWorkers=2,
        memoryBudgetMB=MEMORY_BUDGET_MB,
    )
    return [
        lambda: fit_statistics(scaler, df, "x"),
        lambda: drain(ModuleTransformer(module=scaler, inputCol="x").transform(df)),
        lambda: estimator.fit(df),
    ]


def many_partitions(spark):
    """Each partition has one wide row, so the time goes into tasks and into merging."""
    x = sf.array_repeat(sf.col("id").cast("double"), WIDE)
    df = spark.range(PARTITIONS, numPartitions=PARTITIONS).select(x.alias("x"))

    def fit():
        variance = fit_statistics(nn.BatchNorm(WIDE), df, "x").running_var
        assert_allclose(variance, np.arange(PARTITIONS).var(ddof=1), rtol=1e-12)

    return measured(fit)


def large_model(spark):
    """One row in each of many partitions, so that the time is what a task costs beside the net."""
    print(f"\n| Model | {MODEL_PARTITIONS} partitions, first transform | Again |\n|---|---|---|")
    df = spark.range(MODEL_PARTITIONS, numPartitions=MODEL_PARTITIONS)
    for rows in (MODEL_PARTITIONS, 800_000):
        # An embedding's maths costs the same at any size.
        net = nn.Embedding(rows, 64)
        stage = ModuleTransformer(module=net, inputCol="id")
        times = [measured(lambda stage=stage: drain(stage.transform(df))) for _ in range(2)]
        print(f"| {net.weight.nbytes / 1e6:.2f} MB | {' | '.join(times)} |", flush=True)


def growth():
    spark = start_spark("local[2]", {"spark.driver.memory": "1g", "spark.log.level": "ERROR"})
    print("Memory: the driver / the largest worker / the JVM (its heap in use afterwards)\n")
    for job in jobs(spark, *SIZES["base"]):
        job()
    print("| Size | Statistics | Transform | One epoch |\n|---|---|---|---|")
    for name, size in SIZES.items():
        print(f"| {name} | " + " | ".join(map(measured, jobs(spark, *size))) + " |", flush=True)
    print(f"\nStatistics of {PARTITIONS:,} partitions of {WIDE} features: {many_partitions(spark)}")
    large_model(spark)
    spark.stop()


def table_memory():
    """The default net, with a column of ids whose labels it counts."""
    spark = start_spark("local[2]", {"spark.driver.memory": "1g", "spark.log.level": "ERROR"})
    columns = [f"hash(id, {i}) / 2e9 AS x{i}" for i in range(8)]
    columns += ["concat('shop ', pmod(hash(id), 5000)) AS shop", "pmod(hash(id, 0), 2) AS label"]
    estimator = NNClassifier(maxEpochs=1, numWorkers=2, memoryBudgetMB=MEMORY_BUDGET_MB)
    print("\n| Rows of a raw table | One epoch of the default net |\n|---|---|")
    for rows in (200_000, 2_000_000):
        df = spark.range(rows, numPartitions=20).selectExpr(*columns)
        print(f"| {rows:,} | {measured(partial(estimator.fit, df))} |", flush=True)
    spark.stop()


def embedding_memory():
    """A worker holds the model once, whatever the number of rows."""
    spark, net = start_spark("local[2]", {"spark.log.level": "ERROR"}), pretrained(MINILM)
    stage = ModuleTransformer(module=net, inputCol="text")
    texts = sf.array(*map(sf.lit, sentences(np.random.default_rng(0), 200)["text"]))
    size = sum(array.nbytes for array in net.parameters().values()) >> 20
    print(f"\nMiniLM has {size} MB.\n\n| Sentences | Embedding |\n|---|---|")
    for name, rows in (("400, loading the model", 400), ("400", 400), ("4,000", 4000)):
        df = spark.range(rows, numPartitions=2).select(texts[sf.col("id") % 200].alias("text"))
        print(f"| {name} | {measured(partial(drain, stage.transform(df)))} |", flush=True)
    spark.stop()


def traffic():
    net, x = mlp(64), np.ones((8, 64), np.float32)

    def one_step(collective):
        trainer = optim.Trainer(net, optim.SGD(0.1), nn.CrossEntropy(), collective)
        trainer.module.forward(x, collective)
        of_moments, rounds = collective.bytes_sent, collective.rounds
        trainer.step(x, np.zeros(len(x)))
        return collective.bytes_sent - of_moments, of_moments, collective.rounds - rounds

    gradient_bytes = sum(array.nbytes for array in net.parameters().values())
    print(f"\nThe gradients are {gradient_bytes / 1000:.0f} kB.\n")
    print("| Workers | kB that each sends in a step | For moments | Rounds |\n|---|---|---|---|")
    for workers in (2, 4, 8, 16, 32, 64):
        sent, of_moments, rounds = max(run_on_threads(workers, one_step))
        print(f"| {workers} | {sent / 1000:.0f} | {of_moments / 1000:.0f} | {rounds} |")


if __name__ == "__main__":
    growth()
    table_memory()
    embedding_memory()
    traffic()
