"""Every route gives the rows that the ordinary one gives, or fails where it fails."""

import contextlib
import decimal
import math
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
import pytest
from numpy.testing import assert_allclose
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.functions import array_to_vector
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from sparknorm import nn
from sparknorm.core.signature import object_array
from sparknorm.errors import ConfigError
from sparknorm.ml import ModuleTransformer, NNClassificationModel, Scaler
from sparknorm.spark import fit_statistics, internals, module_udf
from sparknorm.spark.parquet import scan as parquet_scan
from sparknorm.spark.statistics.profiles import profiles_of
from sparknorm.summaries.exact import ExactMoments
from tests.spark.support import (
    is_classic,
    needs_classic,
    needs_spark,
    no_jobs,
    setting,
    spark_version,
)

FAILS = "fails"
ROWS = [[1.0, 2.0], None, [3.0, 5.0], [4.0, 9.0]]
DOUBLES = pa.list_(pa.float64())
FIELD_IDS = "spark.sql.parquet.fieldId.read.enabled"


def doubling(route, **params):
    defaults = {"module": nn.MulConstant(2), "handleInvalid": "keep", "route": route}
    defaults |= {} if "inputCols" in params else {"inputCol": "x"}
    defaults |= {} if "outputCols" in params else {"outputCol": "y"}
    return ModuleTransformer(**defaults | params)


def ordinary(spark):
    """The route on which Spark's own reader supplies every value."""
    return "arrow" if internals.has_arrow_udf(spark) else "pandas"


def outcome(work):
    try:
        return work()
    except Exception:
        return FAILS


def put(folder, x, name="a", column="x", extra=None, **options):
    folder.mkdir(exist_ok=True)
    x = x if isinstance(x, pa.Array) else pa.array(x, DOUBLES)
    table = pa.table({"id": range(len(x)), column: x, **(extra or {})})
    pq.write_table(table, folder / f"{name}.parquet", **options)
    return str(folder)


def by_spark(spark, folder, *columns, settings=()):
    with contextlib.ExitStack() as stack:
        for name, value in dict(settings).items():
            stack.enter_context(setting(spark, name, value))
        spark.range(0, 300, 1, 1).selectExpr("id", *columns).write.parquet(str(folder))
    return spark.read.parquet(str(folder))


# Kinds of file. Each gives a DataFrame, and is marked with whether workers may read its files.

TABLES = {}
PAIR = "array(id + 0.5D, id * id + 0.25D) AS x"
LEGACY = {"spark.sql.parquet.writeLegacyFormat": "true"}


def kind(*, direct, slow=False, settings=(), later=()):
    """`settings` hold from the start, and those of `later` only once `transform` has returned."""

    def register(make):
        TABLES[make.__name__] = pytest.param(
            make, direct, dict(settings), dict(later), marks=[pytest.mark.slow] * slow
        )

    return register


def arrow_kind(name, x, *, direct, schema=None, **options):
    def make(spark, folder):
        reader = spark.read if schema is None else spark.read.schema(f"id long, x {schema}")
        return reader.parquet(put(folder, x(), **options))

    make.__name__ = name
    kind(direct=direct, slow=direct)(make)


FULL = [row for row in ROWS if row]
arrow_kind("zstd_pages_v2", lambda: ROWS, direct=True, compression="zstd", data_page_version="2.0")
arrow_kind("items", lambda: ROWS, direct=True, use_compliant_nested_type=False, row_group_size=1)
arrow_kind("fixed_size", lambda: pa.array(FULL, pa.list_(pa.float64(), 2)), direct=True)
arrow_kind("shorts", lambda: pa.array([[1, 2], [3, 5]], pa.list_(pa.int16())), direct=True)
arrow_kind("brotli", lambda: ROWS, direct=False, compression="brotli")
arrow_kind(
    "split_bytes",
    lambda: ROWS,
    direct=False,
    use_dictionary=False,
    use_byte_stream_split=["x.list.element"],
)
arrow_kind(
    "tensor", lambda: pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(FULL)), direct=False
)
arrow_kind("unsigned", lambda: pa.array([[1, 2**32 - 1]], pa.list_(pa.uint32())), direct=False)
arrow_kind(
    "widened", lambda: pa.array(ROWS, pa.list_(pa.float32())), direct=False, schema="array<double>"
)
arrow_kind("narrowed", lambda: ROWS, direct=False, schema="array<float>")
arrow_kind("decimals", lambda: pa.array([[decimal.Decimal("0.1")] * 2] * 2), direct=False)
if int(pa.__version__.partition(".")[0]) >= 26:
    arrow_kind("list_view", lambda: pa.array(ROWS, pa.list_view(pa.float64())), direct=False)


@kind(direct=True)
def vectors_by_spark(spark, folder):
    df = spark.range(0, 300, 1, 1).selectExpr("id", PAIR).withColumn("x", array_to_vector("x"))
    df.write.parquet(str(folder))
    return spark.read.parquet(str(folder)).where("id % 7 > 0")


@kind(direct=True, later={"spark.sql.caseSensitive": "true", FIELD_IDS: "true"})
def a_file_without_the_column(spark, folder):
    put(folder, ROWS, "b", column="other")
    return spark.read.schema("id long, x array<double>").parquet(put(folder, ROWS))


@kind(direct=True, slow=True)
def legacy_lists(spark, folder):
    return by_spark(spark, folder, "array(1D * id, if(id = 3, null, 2D)) AS x", settings=LEGACY)


@kind(direct=False, slow=True)
def legacy_lists_of_two_levels(spark, folder):
    return by_spark(spark, folder, PAIR, "array(array(1D, null)) AS other", settings=LEGACY)


@kind(direct=True)
def a_flipped_bit(spark, folder):
    plain = {"spark.sql.parquet.compression.codec": "none"}
    df = by_spark(spark, folder, PAIR, settings=plain)
    (path,) = folder.glob("*.parquet")
    status, value = path.stat(), np.float64(150.5).tobytes()
    path.write_bytes(path.read_bytes().replace(value, b"\1" + value[1:]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return df


@kind(direct=False, later={"spark.sql.caseSensitive": "true"})
def another_case(spark, folder):
    put(folder, ROWS, "b", column="X")
    return spark.read.schema("id long, x array<double>").parquet(put(folder, ROWS))


@kind(direct=False, later={FIELD_IDS: "True"})
def field_ids(spark, folder):
    folder.mkdir()
    fields = [pa.field(n, DOUBLES, metadata={"PARQUET:field_id": i}) for n, i in ("x1", "z2")]
    table = pa.table([ROWS, ROWS[::-1], range(4)], pa.schema([*fields, ("id", pa.int64())]))
    pq.write_table(table, folder / "a.parquet")
    x = st.StructField("x", st.ArrayType(st.DoubleType()), metadata={"parquet.field.id": 2})
    return spark.read.schema(st.StructType([x]).add("id", "long")).parquet(str(folder))


def with_a_damaged_page(folder):
    put(folder, ROWS, "b", use_dictionary=False)
    start = pq.read_metadata(folder / "b.parquet").row_group(0).column(1).data_page_offset
    with (folder / "b.parquet").open("r+b") as file:
        file.seek(start)
        file.write(b"\xff" * 32)
    return put(folder, ROWS)


@kind(direct=False)
def corrupt_files_ignored_by_option(spark, folder):
    return spark.read.option("IGNORECorruptFiles", "True").parquet(with_a_damaged_page(folder))


@kind(direct=False, settings={"spark.sql.files.ignoreCorruptFiles": "TRUE"})
def corrupt_files_ignored_by_setting(spark, folder):
    return spark.read.parquet(with_a_damaged_page(folder))


@kind(direct=True, slow=True)
def a_corrupt_file(spark, folder):
    return spark.read.parquet(with_a_damaged_page(folder))


@kind(direct=False)
def a_column_named_metadata(spark, folder):
    decoy = [{"file_path": "file:/nowhere", "row_index": 0}] * 4
    return spark.read.parquet(put(folder, ROWS, extra={"_METADATA": decoy})).select("id", "x")


@kind(direct=False, slow=True)
def a_partition_on_another_file_system(spark, folder):
    needs_classic(spark)
    put(folder, [[666.0, 666.0]])
    remote = put(folder.with_name("remote"), ROWS)
    mount = f"fs.viewfs.mounttable.elsewhere.link.{folder}"
    spark.sparkContext._jsc.hadoopConfiguration().set(mount, f"file://{remote}")
    spark.sql("DROP TABLE IF EXISTS elsewhere")
    spark.sql(
        "CREATE TABLE elsewhere (id long, x array<double>, day int) USING parquet "
        f"PARTITIONED BY (day) LOCATION 'file://{folder}-table'"
    )
    spark.sql("ALTER TABLE elsewhere ADD PARTITION (day=1)")
    spark.sql(f"ALTER TABLE elsewhere PARTITION (day=1) SET LOCATION 'viewfs://elsewhere{folder}'")
    return spark.table("elsewhere")


def results(spark, df, route, later):
    """What a transform, a statistics pass and a Scaler give. Each may be `FAILS`."""
    with no_jobs(spark):
        scored = doubling(route).transform(df)
    with contextlib.ExitStack() as stack:
        for name, value in later.items():
            stack.enter_context(setting(spark, name, value))
        rows = outcome(lambda: sorted(map(repr, scored.select("id", "y").collect())))
    fit = lambda: fit_statistics(  # noqa: E731
        nn.BatchNorm(2), df, "x", ddof=0, handle_invalid="skip", route=route
    )
    scaler = Scaler(inputCol="x", route=route)
    return scored.schema, rows, outcome(fit), outcome(lambda: scaler.fit(df).module)


@pytest.mark.parametrize(("make", "direct", "settings", "later"), TABLES.values(), ids=TABLES)
def test_workers_read_only_files_that_they_read_as_spark_does(
    spark, tmp_path, make, direct, settings, later
):
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(setting(spark, name, value))
        df = make(spark, tmp_path / "table")
        if direct and is_classic(spark):
            expected = results(spark, df, ordinary(spark), later)
            assert (expected[1] == FAILS) == (make.__name__ in ("a_flipped_bit", "a_corrupt_file"))
            assert results(spark, df, "parquet", later) == expected
        else:
            with no_jobs(spark), pytest.raises(ConfigError, match="the parquet route takes"):
                doubling("parquet").transform(df)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "direct", "settings", "later"), TABLES.values(), ids=TABLES)
def test_every_route_on_every_kind_of_file(spark, tmp_path, make, direct, settings, later):
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.enter_context(setting(spark, name, value))
        df = make(spark, tmp_path / "table")
        expected = results(spark, df, ordinary(spark), later)
        for route in ("auto", "pandas"):
            assert results(spark, df, route, later) == expected


# Tables of a key k and a number x.


def with_the_partition_column_in_a_file(spark, folder):
    folder.mkdir()
    put(folder / "k=1", pa.array([1.0, 2.0]), extra={"k": pa.array([7, 7], pa.int32())})
    put(folder / "k=2", pa.array([3.0, 5.0]))
    return spark.read.parquet(str(folder))


def with_a_file_listed_twice(spark, folder):
    path = put(folder, pa.array([1.0, 2.0, 4.0]), extra={"k": [1, 1, 2]}, row_group_size=2)
    return spark.read.parquet(path, f"{path}/a.parquet", f"{path}/./a.parquet")


def with_keys_in_another_case(spark, folder):
    put(folder, pa.array([3.0, 5.0]), "b", extra={"K": [2, 2]})
    return spark.read.parquet(put(folder, pa.array([1.0, 2.0]), extra={"k": [1, 1]}))


def with_merged_schemas(spark, folder):
    put(folder, pa.array([3.0, 5.0]), "b")
    put(folder, pa.array([1.0, 2.0]), extra={"k": [1, 1]})
    return spark.read.option("mergeSchema", "true").parquet(str(folder))


def with_a_missing_file(spark, folder):
    for name in "ab":
        put(folder, pa.array([1.0, 2.0]), name, extra={"k": [1, 2]})
    df = spark.read.option("ignoreMissingFiles", "true").parquet(str(folder))
    (folder / "b.parquet").unlink()
    return df


def with_a_key_from_the_metadata(spark, folder):
    df = spark.read.parquet(put(folder, pa.array([1.0, 2.0]), extra={"k": [7, 7]}))
    return df.withColumn("k", sf.col("_metadata.row_index"))


def with_swapped_names(spark, folder):
    df = spark.read.parquet(put(folder, pa.array([1, 1, 2]), extra={"k": [3, 5, 7]}))
    return df.toDF("id", "k", "x")


@pytest.mark.parametrize(
    "make",
    [
        with_the_partition_column_in_a_file,
        with_a_file_listed_twice,
        *(
            pytest.param(make, marks=pytest.mark.slow)
            for make in (
                with_keys_in_another_case,
                with_merged_schemas,
                with_a_missing_file,
                with_a_key_from_the_metadata,
                with_swapped_names,
            )
        ),
    ],
)
def test_every_summary_counts_the_rows_that_spark_reads(spark, tmp_path, make):
    with setting(spark, "spark.sql.files.minPartitionNum", 1):
        df = make(spark, tmp_path / "table")
        frame = pd.DataFrame(df.select("k", "x").collect(), columns=["k", "x"], dtype=float)
        scaler = Scaler(inputCol="x", groupCols=["k"]).fit(df).module
        net = fit_statistics(nn.BatchNorm(2), df, ["k", "x"], handle_invalid="skip")
        profile = profiles_of(df, {"k": "number"}, 9)["k"]["number"]
    groups = frame.fillna(-1).groupby("k").x
    moments = [ExactMoments.unpack(packed.moments) for packed in scaler.summaries()[1:]]
    assert [-1 if key is None else key for (key,) in scaler.keys] == list(groups.groups)
    assert [group.count[0] for group in moments] == groups.count().tolist()
    assert [group.mean[0] for group in moments] == groups.mean().tolist()
    assert_allclose(net.running_var, frame.dropna().var())
    assert (profile.count[0], profile.mean[0]) == (frame.k.count(), frame.k.mean())


def test_a_dotted_name_beside_a_struct(spark, tmp_path):
    df = spark.read.parquet(put(tmp_path, [[1.0]], column="a.b", extra={"a": [{"b": 5.0}]}))
    assert doubling("auto", inputCol="a.b").transform(df).first().y == [2.0]


@pytest.mark.slow
def test_a_file_replaced_after_spark_read_it_is_an_error(spark, tmp_path):
    needs_classic(spark)
    folder = put(tmp_path / "table", ROWS)
    put(tmp_path, ROWS[::-1], "new")
    os.utime(tmp_path / "new.parquet", (5, 5))

    @sf.udf("boolean")
    def replace_the_file(_):
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "new.parquet").replace(f"{folder}/a.parquet")
        return True

    scored = doubling("parquet").transform(spark.read.parquet(folder).where(replace_the_file("id")))
    with pytest.raises(Exception, match="has changed since it was listed"):
        scored.collect()


def test_the_ordinary_route_is_taken_where_vetting_is_costly_or_forbidden(
    spark, tmp_path, monkeypatch
):
    needs_classic(spark)
    needs_spark(spark, 4, 1)
    df = spark.read.parquet(put(tmp_path, ROWS))

    def reads_files(route):
        return "row_index" in doubling(route).transform(df)._jdf.queryExecution().toString()

    assert reads_files("auto")
    for limit in ("MOST_FILES", "MOST_FOOTER_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(parquet_scan, limit, 0)
            assert not reads_files("auto")
            assert reads_files("parquet")
    monkeypatch.setattr(internals, "classic_context", lambda spark: None)
    assert not reads_files("auto")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("javac"), reason="compiles a key service")
def test_encrypted_files_take_the_ordinary_route(tmp_path):
    (tmp_path / "Keys.java").write_text("""
        public class Keys implements org.apache.parquet.crypto.keytools.KmsClient {
          public void initialize(org.apache.hadoop.conf.Configuration c, String i, String u, String t) {}
          public String wrapKey(byte[] key, String id) { return java.util.HexFormat.of().formatHex(key); }
          public byte[] unwrapKey(String key, String id) { return java.util.HexFormat.of().parseHex(key); }
        }""")  # noqa: E501
    jars = f"{pyspark.__path__[0]}/jars/*"
    subprocess.run(["javac", "-proc:none", "-cp", jars, "Keys.java"], cwd=tmp_path, check=True)
    job = f"""
        from sparknorm import nn
        from sparknorm.ml import ModuleTransformer
        from sparknorm.spark.local import start_spark

        factory = "org.apache.parquet.crypto.keytools.PropertiesDrivenCryptoFactory"
        spark = start_spark("local[1]", {{
            "spark.driver.extraClassPath": {str(tmp_path)!r},
            "spark.hadoop.parquet.encryption.kms.client.class": "Keys",
            "spark.hadoop.parquet.crypto.factory.class": factory,
        }})
        for plain_footer in ("true", "false"):
            path = {str(tmp_path)!r} + "/" + plain_footer
            spark.sql("SELECT array(1D, 2D) AS x").write.options(**{{
                "parquet.encryption.column.keys": "a:x.list.element",
                "parquet.encryption.footer.key": "b",
                "parquet.encryption.plaintext.footer": plain_footer,
            }}).parquet(path)
            stage = ModuleTransformer(module=nn.MulConstant(2), inputCol="x")
            print(stage.transform(spark.read.parquet(path)).first().output)
        """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(job)], capture_output=True)
    assert done.stdout.decode().count("[2.0, 4.0]") == 2, done.stderr.decode()


# Integers, text, free lengths and several inputs.


class Shout(nn.Module):
    """Text or bytes in capitals."""

    kind: str = nn.config()

    @property
    def input_type(self):
        return nn.TensorType(self.kind)

    def output_type(self, x):
        return x

    def apply(self, x, ctx):
        return object_array([row.upper() for row in x]), None


def passing(*kinds):
    """A net that gives back its inputs, which have these types."""
    types = {f"in{i}": nn.TensorType(*kind) for i, kind in enumerate(kinds)}
    net = nn.Graph(list(types), [f"{name}_out" for name in types], input_types=types)
    for name in types:
        net.add(nn.Identity(), name, f"{name}_out")
    return net


TYPED_COLUMNS = {
    "large": [2**63 - 1, None, -(2**53) - 1, 0],
    "small": pa.array([1, 2, None, 0], pa.int32()),
    "pair": [[2**62 + 1, 1], [0, None], None, [2, 3]],
    "tags": pa.array([[1, 2, 3], [], None, [0, None]], pa.list_(pa.int32())),
    "series": [[0.5], [1.0, 2.0], [math.nan], []],
    "x": ROWS,
    "text": ["é", "", None, "a\0b"],
    "blob": [b"\xffa", None, b"", b"b"],
}
ONE, PAIRS, MANY = (("integer", shape) for shape in ((), (2,), (None,)))
# The net, the columns that it takes, and the number of rows that are valid.
TYPED = {
    "integer array": (lambda: passing(PAIRS), ["pair"], 2),
    "several": (
        lambda: passing(ONE, MANY, ("float", (2,)), ("text",)),
        ["large", "tags", "v", "text"],
        1,
    ),
    "text": (lambda: Shout("text"), ["text"], 3),
    "bytes": (lambda: Shout("bytes"), ["blob"], 3),
    "one integer": (lambda: passing(ONE), ["large"], 3),
    "integer columns": (lambda: passing(PAIRS), [["large", "small"]], 2),
    "integers in a Vector": (lambda: passing(PAIRS), ["v"], 3),
    "ids of any length": (lambda: nn.Embedding(4, 2, "sum"), ["tags"], 2),
    "floats of any length": (lambda: passing(("float", (None,))), ["series"], 3),
    "one column twice": (lambda: passing(("float", (2,)), PAIRS), ["x", "x"], 3),
    "scalar groups": (lambda: passing(("float", (2,)), ONE), [["small", "id"], "small"], 3),
}


@pytest.fixture(scope="module")
def typed_table(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("typed")
    pq.write_table(pa.table({"id": range(4), **TYPED_COLUMNS}), folder / "a.parquet")
    df = spark.read.parquet(str(folder))
    return df.withColumn("v", sf.when(df.x.isNotNull(), array_to_vector("x")))


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (i > 1)) for i, name in enumerate(TYPED)]
)
def test_every_route_agrees_on_typed_inputs_or_declines(spark, typed_table, tmp_path, name):
    make, columns, valid = TYPED[name]
    net = make()
    inputs = dict(zip(net.input_names or ["input"], columns, strict=True))
    df = typed_table.select("id", *{*np.hstack(columns).tolist()} - {"id"})

    def stage(route):
        return ModuleTransformer(module=net, inputMap=inputs, handleInvalid="keep", route=route)

    def content(scored):
        return scored.dtypes, sorted(map(repr, scored.collect()))

    expected = content(stage("pandas").transform(df))
    assert sum("output=None" not in row for row in expected[1]) == valid
    for route in ("sql", "parquet", "arrow"):
        try:
            with no_jobs(spark):
                scored = stage(route).transform(df)
        except ConfigError as error:
            assert f"the {route} route takes" in str(error)  # noqa: PT017
            assert route != ordinary(spark)
        else:
            assert content(scored) == expected
    stage("auto").transformToParquet(df, tmp_path / "out")
    assert content(spark.read.parquet(str(tmp_path / "out"))) == expected


# Filters and joins before and after the stage.


@pytest.fixture(scope="module")
def with_a_null_row(spark, tmp_path_factory):
    extra = {name: [row and row[i] for row in ROWS] for i, name in enumerate("ab")}
    return spark.read.parquet(put(tmp_path_factory.mktemp("table"), ROWS, extra=extra))


def scored_by(spark, way):
    """A function that adds y, twice the first value of each row, and fails on a null."""
    if way == "parquet":
        needs_classic(spark)
    if way == "module_udf":
        needs_spark(spark, 4, 0)
        return lambda df: df.withColumn("y", module_udf(nn.MulConstant(2))("x")[0])
    columns = {"inputCols": ["a", "b"]} if way == "sql" else {}
    return doubling(way, handleInvalid="error", outputCols=["y", "z"], **columns).transform


@pytest.mark.parametrize("way", ["sql", "parquet", "arrow", "pandas", "module_udf"])
@pytest.mark.oldest
@pytest.mark.connect
def test_a_stage_sees_only_the_rows_that_reach_it(spark, with_a_null_row, way):
    score, df = scored_by(spark, way), with_a_null_row
    wanted = spark.range(0, 4, 1, 1).where("id != 1")
    before = df.where(df.id != 1) if way == "parquet" else df.join(wanted, "id")
    after = score(before).where("y > 2").join(wanted.selectExpr("2D * id + 2 AS y"), "y")
    assert sorted(row.y for row in after.select("y").collect()) == [6, 8]
    with pytest.raises(Exception, match=r"column '[xa]' has a null row"):
        score(df).where("y > 2").select("y").collect()


@pytest.mark.parametrize("way", ["sql", "parquet", "arrow"])
def test_rows_and_outputs_that_are_not_used_are_not_checked(spark, with_a_null_row, way):
    needs_spark(spark, 4, 1)
    scored = scored_by(spark, way)(with_a_null_row)
    assert len(scored.select("id").collect()) == 4
    assert [row.y for row in scored.where("id > 1").collect()] == [6, 8]


@pytest.mark.parametrize("invalid", ["error", "skip"])
@pytest.mark.parametrize("route", ["sql", "parquet", "arrow", "pandas"])
def test_a_filter_on_another_column_reaches_the_scan(spark, with_a_null_row, route, invalid):
    needs_classic(spark)
    if route == "arrow":
        needs_spark(spark, 4, 1)
    columns = {"inputCols": ["a", "b"]} if route == "sql" else {}
    scored = with_a_null_row
    for name in ("y", "z"):
        stage = doubling(route, outputCol=name, handleInvalid=invalid, **columns)
        scored = stage.transform(scored)
    plan = scored.where("id > 1")._jdf.queryExecution().executedPlan().toString()
    assert "GreaterThan(id,1)" in plan
    assert plan.count("sparknorm_arrow(") + plan.count("sparknorm_pandas(") == 2 * (route != "sql")


def test_module_udf_works_within_an_aggregate(spark, with_a_null_row):
    doubled = module_udf(nn.MulConstant(2))("x")[0]
    assert with_a_null_row.where("id != 1").agg(sf.sum(doubled)).first()[0] == 16


@pytest.mark.parametrize("invalid", ["error", "skip", "keep"])
def test_the_plan_of_the_sql_route_grows_linearly(spark, invalid):
    needs_classic(spark)

    def plan_length(width, stages):
        names = [f"c{i}" for i in range(width)]
        df = spark.range(9).selectExpr(*(f"id + {i}D AS {name}" for i, name in enumerate(names)))
        net = nn.BatchNorm(width)
        net = net if invalid == "keep" else nn.Sequential(net, nn.Normalize())
        stage = doubling(
            "sql", module=net, inputCols=names, outputCols=names, handleInvalid=invalid
        )
        for _ in range(stages):
            df = stage.transform(df)
        plan = df.where("c0 > 0").toDF(*(f"d{name}" for name in names))._jdf.queryExecution()
        with setting(spark, "spark.sql.debug.maxToStringFields", 10_000):
            return len(plan.optimizedPlan().toString())

    assert plan_length(16, 4) < 1.3 * 8 * plan_length(4, 2)


@pytest.mark.parametrize("invalid", ["error", "skip", "keep"])
def test_the_jvm_can_compile_the_code_of_the_sql_route(spark, invalid):
    needs_classic(spark)
    names = [f"c{i}" for i in range(28 if spark_version(spark) >= (4,) else 24)]
    df = spark.range(9).selectExpr(*(f"nullif(id, {i}D) + 1D AS {n}" for i, n in enumerate(names)))
    net = nn.Sequential(nn.MulConstant(2), nn.BatchNorm(len(names)), nn.Normalize())
    stage = doubling("sql", module=net, inputCols=names, handleInvalid=invalid)
    stages = stage.transform(df.localCheckpoint())._jdf.queryExecution().debug().codegenToSeq()
    sizes = [stages.apply(i)._3().maxMethodCodeSize() for i in range(stages.size())]
    # HotSpot interprets a longer method, which makes the route ten times as slow.
    assert 0 < max(sizes) < 8000


def test_the_sql_route_takes_a_stream(spark, with_a_null_row, tmp_path):
    source = put(tmp_path / "in", ROWS, extra={"a": [1.0, None, 3.0, 4.0]})
    stream = spark.readStream.schema("id long, a double").parquet(source)
    stage = doubling("sql", inputCols=["a"], outputCols=["y"], handleInvalid="skip")
    writer = stage.transform(stream).where("y > 2").writeStream.trigger(availableNow=True)
    query = writer.start(str(tmp_path / "out"), checkpointLocation=str(tmp_path / "state"))
    query.awaitTermination(120)
    assert sorted(row.y for row in spark.read.parquet(str(tmp_path / "out")).collect()) == [6, 8]


# What the outputs hold.


@pytest.mark.parametrize("route", ["sql", "arrow", "pandas"])
def test_keep_loses_only_the_invalid_cell_where_columns_do_not_mix(spark, route):
    df = spark.sql("VALUES (1D, 10D), (2D, null), (double('nan'), 30D), (double('inf'), null)")
    columns = {"inputCols": df.columns, "outputCols": df.columns}
    net = nn.Sequential(nn.MulConstant(2), nn.ReLU())
    rows = doubling(route, module=net, **columns).transform(df.coalesce(1)).collect()
    assert list(map(tuple, rows)) == [(2, 20), (4, None), (None, 60), (None, None)]
    with pytest.raises(ConfigError, match="give outputCols new names"):
        doubling(route, module=nn.Normalize(), **columns).transform(df)
    mixed = doubling(route, module=nn.Normalize(), **columns | {"outputCols": ["a", "b"]})
    assert tuple(mixed.transform(df.coalesce(1)).collect()[1]) == (2, None, None, None)


@pytest.mark.parametrize("route", ["arrow", "pandas"])
def test_nan_that_the_net_gives_is_not_taken_for_an_invalid_row(spark, route):
    df = spark.sql("SELECT array(-1D, 1D) AS x")
    for outputs in ({"outputCols": ["p", "q"]}, {"outputCol": "y"}):
        stage = doubling(route, module=nn.Log(), handleInvalid="skip", **outputs)
        (row,) = stage.transform(df).drop("x").collect()
        assert_allclose(np.ravel(row), [math.nan, 0])


@pytest.mark.parametrize("route", ["auto", "pandas"])
def test_output_vectors_carry_their_size(spark, route):
    df = spark.sql("SELECT 1D AS a, 2D AS b, array(1D, 2D) AS x")
    df = VectorAssembler(inputCols=["a", "b"], outputCol="v").transform(df)
    df = df.withColumn("bare", array_to_vector("x"))

    def size(frame, name="y"):
        return frame.select(name).schema[0].metadata.get("ml_attr", {}).get("num_attrs")

    def size_after(**params):
        return size(doubling(route, outputType="vector", **params).transform(df))

    assert size_after(inputCol="v") == size_after(inputCols=["a", "b"]) == 2
    assert size_after(inputCol="bare", module=nn.BatchNorm(2)) == 2
    assert size_after(inputCol="x", module=nn.Sequential(nn.ReLU(), nn.Linear(2, 5))) == 5
    assert size_after(inputCol="bare") is None
    graph = nn.Graph("x").add(nn.ReLU(), "x", "same").add(nn.Linear(2, 3), "x", "wide")
    assert size(doubling(route, module=graph, inputCol="v").transform(df), "y.wide") == 3
    classes = NNClassificationModel(module=nn.Linear(2, 3), featuresCol="bare", route=route)
    assert [size(classes.transform(df), c) for c in ("rawPrediction", "probability")] == [3, 3]
    udf = module_udf(nn.Linear(2, 4), output_type="vector", route=route)
    assert size(df.select(udf("a", "b")), "output") == 4
    assert size(doubling(route, inputCol="v", outputCol="a.b").transform(df), "`a.b`") == 2
    assembler = VectorAssembler(inputCols=["y", "a"], outputCol="all", handleInvalid="keep")
    assert size(assembler.transform(doubling(route, inputCol="v").transform(df)), "all") == 3
