"""Tables, models and checkpoints on an S3 server, through Hadoop's s3a. See `make test-s3`."""

import json
import os
import socket
import sys
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

import sparknorm
from sparknorm import nn
from sparknorm.errors import ConfigError
from sparknorm.files import located, write_atomically
from sparknorm.ml import ModuleTransformer, Scaler, ScalerModel
from sparknorm.remote_paths import hidden_prefix
from sparknorm.spark.local import start_spark
from tests.cli.conftest import run  # noqa: F401
from tests.deployment.support import ROOT, running, wait_for

STORES = Path(os.environ.get("SPARKNORM_TEST_STORES", ""))
BUCKET = "s3a://bucket"
DOUBLING = ModuleTransformer(module=nn.MulConstant(2), inputCols=["x"], outputCols=["y"])

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not STORES.name, reason="run by `make test-s3`"),
]


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def status_of(port, method, path, content=None):
    """None while the server does not answer."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection, suppress(OSError):
        connection.request(method, path, content)
        return connection.getresponse().status
    return None


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """A server with one account and one bucket."""
    folder = tmp_path_factory.mktemp("s3")
    keys = {"accessKey": "test", "secretKey": "test"}
    account = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
    (folder / "accounts.json").write_text(json.dumps({"identities": [account]}))
    services = "s3", "master", "volume", "filer"
    names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    flags = ports | {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 32,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "accounts.json",
        "s3.iam": "false",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    weed = STORES / "seaweedfs/bin/weed", "server", *(f"-{k}={v}" for k, v in flags.items())
    port = ports["s3.port"]
    with (folder / "log").open("w") as log, running(*weed, log=log):
        wait_for(lambda: status_of(port, "GET", "/"))
        wait_for(
            lambda: status_of(ports["filer.port"], "PUT", "/buckets/bucket/ready", b"1") == 201
        )
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def spark(endpoint, tmp_path_factory):
    """The settings are in a file, from which the commands that are killed take them too."""
    jars = [*STORES.glob("hadoop-aws-*.jar"), *STORES.glob("aws-java-sdk-bundle-*.jar")]
    s3a = {
        "endpoint": endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "connection.ssl.enabled": "false",
        # The default chain of providers would ask the cloud's metadata service.
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": "test",
        "secret.key": "test",
    }
    settings = {f"spark.hadoop.fs.s3a.{name}": value for name, value in s3a.items()}
    settings["spark.driver.extraClassPath"] = ":".join(map(str, jars))
    settings["spark.sql.shuffle.partitions"] = 2
    folder = tmp_path_factory.mktemp("conf")
    (folder / "spark-defaults.conf").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_CONF_DIR", str(folder))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        session = start_spark("local[2]")
        yield session
        session.stop()


def kill_when(condition, *arguments):
    """Starts a command, and kills it with its JVM as soon as the condition holds."""
    kept = "SPARK_CONF_DIR", "SPARK_SUBMIT_OPTS", "AWS_EC2_METADATA_DISABLED"
    command = sys.executable, "-m", "sparknorm", *arguments, "--master", "local[2]"
    with running(*command, log=None, **{name: os.environ[name] for name in kept}) as process:
        wait_for(lambda: process.poll() is not None or condition(), seconds=900)
        assert process.poll() is None


def names(uri):
    """Those that are or hold a file. The server keeps emptied folders for a while."""

    def has_files(path):
        with suppress(FileNotFoundError):
            return path.is_file() or any(map(has_files, path.iterdir()))
        return False

    return sorted(path.name for path in located(uri).iterdir() if has_files(path))


def days(spark, values, offset=0):
    rows = [(day, float(offset + i)) for day in values for i in range(3)]
    return spark.createDataFrame(rows, "day int, x double").coalesce(1)


def by_day(table, column):
    rows = table.select("day", table[column].alias("y") if column == "y" else table[column][0])
    found = {}
    for day, value in sorted(rows.collect()):
        found.setdefault(day, []).append(value)
    return found


@pytest.mark.parametrize("folder", [BUCKET, f"{BUCKET}/models/a b+c%20"])
def test_a_model_file_and_a_stage_are_replaced_and_loaded(spark, folder):
    for net in (nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1))):
        net.save(file := f"{folder}/net.safetensors")
        assert sparknorm.load(file) == net
        DOUBLING.copy().setParams(module=net).write().overwrite().save(stage := f"{folder}/stage")
        assert ModuleTransformer.load(stage).getModule() == sparknorm.load(stage) == net
    assert not [name for name in names(f"{folder}/") if name.startswith(("_", "."))]


def test_a_scaler_is_updated_in_place(spark):
    scaler = Scaler(inputCols=["x"], outputCols=["z"], groupCols=["day"])
    first, second = days(spark, [1, 2]), days(spark, [2, 3], 10)
    scaler.fit(first).save(path := f"{BUCKET}/scalers/by_day")
    ScalerModel.load(path).update(second).write().overwrite().save(path)
    expected = scaler.fit(first.union(second)).statistics.collect()
    assert sorted(ScalerModel.load(path).statistics.collect()) == sorted(expected)


def test_tables_and_partitions_are_replaced(spark):
    path = f"{BUCKET}/tables/scored"
    DOUBLING.transformToParquet(days(spark, [7]), path)
    with pytest.raises(ConfigError, match="already exists"):
        DOUBLING.transformToParquet(days(spark, [1]), path)
    DOUBLING.transformToParquet(days(spark, [1, 2]), path, overwrite=True, partitionBy="day")
    DOUBLING.transformToParquet(
        days(spark, [2, 3], 10), path, partitionBy="day", replacePartitions=True
    )
    assert by_day(spark.read.parquet(path), "y") == {1: [0, 2, 4], 2: [20, 22, 24], 3: [20, 22, 24]}
    with pytest.raises(ConfigError, match="holds the input"):
        DOUBLING.transformToParquet(spark.read.parquet(path).drop("y"), path, overwrite=True)
    assert names(f"{BUCKET}/tables") == ["scored"]


def test_the_files_of_a_delta_table_are_refused(spark, run):  # noqa: F811
    days(spark, [1]).write.partitionBy("day").parquet(table := f"{BUCKET}/delta")
    write_atomically(f"{table}/_delta_log/{0:020}.json", b"{}")
    printed = run("fit", "--input", f"{table}/day=1", "--save", "m.safetensors", code=1)
    assert f"the Delta table {table}," in printed


def test_a_killed_driver_resumes_to_the_same_fingerprint(spark, run):  # noqa: F811
    folder = f"{BUCKET}/training"
    write_atomically(f"{folder}/digits.csv", (ROOT / "sparknorm/data/digits.csv").read_bytes())
    job = "train", ROOT / "conf/digits_train.toml", "--input", f"{folder}/digits.csv"
    train = *job, "--epochs", 150
    run(*train, "--save", f"{folder}/unbroken.safetensors")
    resumable = *train, "--checkpoint", f"{folder}/state", "--save", f"{folder}/resumed.safetensors"
    checkpoint = located(f"{folder}/state/checkpoint.safetensors")
    kill_when(checkpoint.exists, *resumable)
    assert not located(f"{folder}/resumed.safetensors").exists()
    saved = checkpoint.read_bytes()
    run(*resumable)
    first_epoch = json.loads(located(f"{folder}/resumed.history.json").read_bytes())[0]
    assert repr(first_epoch["seconds"]).encode() in saved  # It did not run again.
    resumed, unbroken = (
        sparknorm.load(f"{folder}/{name}.safetensors") for name in ("resumed", "unbroken")
    )
    assert resumed.fingerprint() == unbroken.fingerprint()
    assert names(f"{folder}/state") == ["checkpoint.safetensors"]


def test_after_a_killed_nightly_job_the_next_makes_every_partition_whole(spark, run):  # noqa: F811
    folder = f"{BUCKET}/nightly"
    source, out, model = (f"{folder}/{name}" for name in ("in", "out", "m.safetensors"))
    days(spark, range(4)).write.partitionBy("day").parquet(source)
    nn.MulConstant(2).save(model)
    places = "--model", model, "--input", source, "--output", out
    nightly = "predict", *places, "--columns", "x", "--partition-by", "day", "--incremental"
    assert "4 to score" in run(*nightly)
    days(spark, [4]).drop("day").write.parquet(f"{source}/day=4")
    assert "1 to score, 4 up to date" in run(*nightly)

    nn.MulConstant(3).save(model)
    # The marker says that an old partition has left its place.
    kill_when(located(f"{folder}/{hidden_prefix('out')}.marker").exists, *nightly)
    assert any(".lock." in name for name in names(folder))
    run(*nightly)
    assert by_day(spark.read.parquet(out), "output") == {day: [0, 3, 6] for day in range(5)}
    assert "0 to score, 5 up to date" in run(*nightly)
    assert [n for n in names(folder) if not n.endswith(".tmp")] == ["in", "m.safetensors", "out"]
