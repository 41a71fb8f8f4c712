"""The Scaler on Spark, against MLlib's scalers and against SQL."""

from functools import partial

from numpy.testing import assert_allclose
from pyspark.ml.feature import RobustScaler, StandardScaler, VectorAssembler
from pyspark.sql import functions as sf

from benchmarks import data
from benchmarks.harness import OURS, Result, interleaved
from sparknorm.ml import Scaler

ROUNDS = 5
ROWS, GROUPS = 1_000_000, 10_000
NAMES = [f"c{i}" for i in range(20)]
OUTPUTS = [f"z{i}" for i in range(20)]
SIZE = f"{ROWS:,} x {len(NAMES)}"


def _table(spark, folder, rows=ROWS):
    def columns(rng, count):
        values = {name: rng.normal(i, 1 + i % 3, count) for i, name in enumerate(NAMES)}
        return values | {"store": rng.integers(GROUPS, size=count)}

    return spark.read.parquet(data.write(folder, rows, columns, 250_000))


def _scaler(**params):
    return Scaler(inputCols=NAMES, outputCols=OUTPUTS, **params)


def fits(spark, scratch):
    df = _table(spark, scratch / "scaler-fits")
    assembled = VectorAssembler(inputCols=NAMES, outputCol="v").transform(df)
    peers = {
        "standard": (StandardScaler(inputCol="v", outputCol="z", withMean=True), "std", 1e-10),
        "robust": (RobustScaler(inputCol="v", outputCol="z", withCentering=True), "range", 1e-2),
    }
    for method, (peer, scale, tolerance) in peers.items():
        name = f"assembler and {type(peer).__name__}"
        contestants = {
            OURS: partial(_scaler(method=method).fit, df),
            name: partial(peer.fit, assembled),
            "scan": partial(data.drain, df.select(NAMES)),
        }
        ours, theirs = contestants[OURS]().module.table[0, 1], getattr(contestants[name](), scale)
        assert_allclose(ours, theirs.toArray(), rtol=tolerance)
        yield Result(
            f"Scaler, {method} fit, {SIZE}", interleaved(contestants, ROUNDS), {name: 2}, "scan"
        )


def _by_sql(df):
    moments = df.groupBy("store").agg(
        *(sf.avg(name).alias(f"mean_{name}") for name in NAMES),
        *(sf.stddev(name).alias(f"std_{name}") for name in NAMES),
    )
    scaled = (f"({x} - mean_{x}) / std_{x} AS {z}" for x, z in zip(NAMES, OUTPUTS, strict=True))
    return df.join(sf.broadcast(moments), "store").selectExpr(*df.columns, *scaled)


def groups(spark, scratch):
    df = _table(spark, scratch / "scaler-groups")
    ways = {
        OURS: lambda: _scaler(groupCols=["store"]).fit(df).transform(df),
        "groupBy and join": partial(_by_sql, df),
    }
    assert_allclose(*(data.first_rows(way(), *OUTPUTS) for way in ways.values()), atol=1e-10)
    contestants = {name: lambda way=way: data.drain(way()) for name, way in ways.items()}
    work = f"Scaler, fit and transform, {SIZE} in {GROUPS:,} groups"
    yield Result(work, interleaved(contestants, ROUNDS), {"groupBy and join": round(1 / 1.5, 2)})


def updates(spark, scratch):
    seen, new = (
        _table(spark, scratch / "scaler-seen"),
        _table(spark, scratch / "scaler-new", 100_000),
    )
    after_many, after_few = _scaler().fit(seen), _scaler().fit(seen.where("id < 10000"))
    refit = partial(_scaler().fit, seen.union(new))
    assert after_many.update(new).module == refit().module
    contestants = {
        OURS: partial(after_many.update, new),
        "the same after 10,000 rows": partial(after_few.update, new),
        "one fit on all rows": refit,
    }
    work = f"Scaler, update by 100,000 rows after {ROWS:,}"
    yield Result(work, interleaved(contestants, ROUNDS), {"the same after 10,000 rows": 0.9})
