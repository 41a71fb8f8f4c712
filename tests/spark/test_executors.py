"""What happens inside the Python workers: decoding, threads, memory and users' own layers."""

import gc
import os
import resource
import uuid
import weakref
from pathlib import Path

import numpy as np
import pytest
from pyspark import cloudpickle
from pyspark.sql import functions as sf

import sparknorm
from sparknorm import nn
from sparknorm.ml import ModuleTransformer
from sparknorm.spark import fit_statistics, module_udf
from sparknorm.spark.platform import python_worker, shipping
from tests.spark.support import column, needs_classic, needs_spark, table


def probe(spark, measure, partitions=1):
    """What `measure(layer)` returns on the executors, once for each partition."""

    class Probe(nn.Module):
        token = nn.transient()

        def apply(self, x, ctx):
            return np.tile(np.array(measure(self), float), (len(x), 1)), None

    df = spark.range(partitions, numPartitions=partitions)
    return df.withColumn("y", module_udf(Probe())(sf.col("id")))


def test_a_class_defined_outside_any_module_runs_on_executors(spark):
    class Shifted(nn.MulConstant):
        shift = nn.config(default=0.0)

        def apply(self, x, ctx):
            return x * self.constant + self.shift, lambda g: g * self.constant

    layer = Shifted(2.0)
    layer.shift = 1.0
    df = table(spark, np.array([[1.0], [3.0]]))
    fitted = fit_statistics(nn.Sequential(layer, nn.BatchNorm(1, eps=0)), df, "x", ddof=0)
    assert fitted[1].running_mean == [5]
    assert column(df.withColumn("y", module_udf(fitted)("x"))).tolist() == [[-1], [1]]


def test_a_model_is_decoded_once_per_worker_and_partitions_are_kept(spark):
    def identity_of_the_copy(layer):
        layer.token = layer.token or uuid.uuid4().int % 2**40
        return [os.getpid(), layer.token]

    out = probe(spark, identity_of_the_copy, partitions=200)
    rows = out.select("y", sf.spark_partition_id().alias("part")).collect()
    assert len({row.part for row in rows}) == 200
    assert len({tuple(row.y) for row in rows}) == len({row.y[0] for row in rows}) < 20


def test_the_cache_of_models_is_bounded():
    first = shipping.ship(nn.MulConstant(0))
    decoded = first()
    assert first() is decoded
    for constant in range(1, python_worker.CACHED_JOBS + 1):
        shipping.ship(nn.MulConstant(constant))()
    assert first() is not decoded


def test_older_jobs_make_room_for_a_large_one(monkeypatch):
    monkeypatch.setattr(python_worker, "CACHED_BYTES", 100_000)
    monkeypatch.setattr(python_worker, "_BYTES_WORTH_COLLECTING", 0)
    first, second = (shipping.ship([nn.Linear(100, 150)]) for _ in range(2))
    decoded = weakref.ref(first()[0])
    second()
    assert decoded() is None


@pytest.mark.oldest
@pytest.mark.connect
def test_a_large_net_travels_beside_the_tasks_and_stages_share_it(spark, monkeypatch):
    monkeypatch.setattr(shipping, "BROADCAST_BYTES", 1 << 20)

    class Named(nn.Linear):
        token = nn.transient()

        def apply(self, x, ctx):
            self.token = self.token or uuid.uuid4().int % 2**40
            return np.tile([os.getpid(), self.token, self.weight.max()], (len(x), 1)), None

    net = Named(1, 600_000)
    assert len(cloudpickle.dumps(shipping.ship([net], spark))) < 10_000
    df, rows = spark.range(8, numPartitions=8), []
    for name in "yz":
        stage = ModuleTransformer(module=net, inputCol="id", outputCol=name)
        rows += [tuple(row[name]) for row in stage.transform(df).collect()]
    assert len(set(rows)) == len({row[0] for row in rows})
    assert {row[2] for row in rows} == {float(net.weight.max())}
    net.weight[-1] = 7
    scored = stage.transform(df.limit(1)).select("z")
    del stage, net
    gc.collect()
    assert scored.first().z[2] == 7


def test_repeated_transforms_leave_no_copies(spark):
    needs_classic(spark)
    stage = ModuleTransformer(module=nn.Linear(1, 200_000), inputCol="id")
    folder, df = Path(spark.sparkContext._temp_dir), spark.range(1)
    files = set(folder.iterdir())
    before = spark.sparkContext.broadcast(0)
    for _ in range(3):
        stage.transform(df)
    after = spark.sparkContext.broadcast(0)
    assert after._jbroadcast.id() - before._jbroadcast.id() == 2
    before.destroy()
    after.destroy()
    assert set(folder.iterdir()) == files
    held = weakref.ref(shipping._last_of_module[id(stage.module)])
    del stage
    gc.collect()
    assert held() is None


def test_another_version_on_the_executor_is_named(monkeypatch):
    receive = shipping.ship(nn.ReLU())
    monkeypatch.setattr(sparknorm, "__version__", "0.0.1")
    with pytest.raises(RuntimeError, match=r"driver has version .* has version 0\.0\.1"):
        receive()


def test_threads_follow_task_cpus_and_the_engine_follows_the_driver(spark):
    def threads_and_engine(layer):
        import numba
        import threadpoolctl

        from sparknorm import kernels

        blas = max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())
        own = kernels.threads.thread_count()
        return [blas, own, numba.config.NUMBA_NUM_THREADS, kernels.active().name == "numba"]

    assert probe(spark, threads_and_engine).first().y == [1, 1, 1, 1]
    with sparknorm.engine("numpy"):
        assert probe(spark, threads_and_engine).first().y[3] == 0


@pytest.mark.slow
def test_a_partition_of_images_over_2_gib_streams_through_in_under_1_gb(spark):
    needs_spark(spark, 4, 1)
    needs_classic(spark)

    class PeakMegabytes(nn.Module):
        def apply(self, x, ctx):
            return np.full(
                (len(x), 1), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            ), None

    rows = 3700
    assert rows * 3 * 224 * 224 * 4 > 2**31
    df = spark.range(rows, numPartitions=1).selectExpr("array_repeat(float(id), 150528) AS x")
    net = nn.Sequential(nn.BatchNorm(3), PeakMegabytes())
    net = fit_statistics(net, df, "x", input_shape=(3, 224, 224))
    assert net[0].running_mean == pytest.approx([(rows - 1) / 2] * 3)
    out = ModuleTransformer(module=net, inputCol="x", inputShape=[3, 224, 224]).transform(df)
    count, peak = out.select(sf.count("output"), sf.max(out.output[0])).first()
    assert count == rows
    assert peak < 1000
