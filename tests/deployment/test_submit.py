import os
import re
import shlex
import shutil
import socket
import sys
import threading
import zipfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import sparknorm
from tests.deployment.support import ROOT, call, running, wait_for

pytestmark = pytest.mark.slow

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
# Those of Spark's own options for an executor pod that Arrow needs.
EXECUTOR_JAVA_OPTIONS = [
    "-Dio.netty.tryReflectionSetAccessible=true",
    *(f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.nio", "sun.nio.ch")),
]
SUBMIT = "spark-submit", "--properties-file", "conf/spark-local.conf"


def test_spark_submit_fits_the_digits_from_a_job_file(tmp_path):
    model, out = tmp_path / "m.safetensors", tmp_path / "out"
    call(*SUBMIT, "jobs/fit.py", "conf/digits_fit.toml", "--save", model, "--output", out)
    pixels = pd.read_csv(ROOT / "sparknorm/data/digits.csv").to_numpy()[:, 2:] / 16
    assert_allclose(sparknorm.load(model)[1].running_var, pixels.var(axis=0, ddof=1), atol=1e-12)
    assert_allclose(
        np.linalg.norm(np.stack(pd.read_parquet(out).normalized), axis=1), np.ones(1797)
    )


def test_the_images_entry_script_trains_on_a_standalone_cluster(tmp_path):
    script = (
        "docker/entrypoint.sh submit --properties-file conf/spark-standalone.conf "
        '--master "$SPARKNORM_TEST_MASTER" jobs/train.py conf/digits_train.toml --save "$0"'
    )
    printed = call(
        "docker/with-cluster.sh", "standalone", "bash", "-c", script, tmp_path / "m.safetensors"
    )
    assert float(re.findall(r"epoch 20  loss (\S+)", printed)[0]) < 0.1
    assert "warning:" not in printed


def test_the_entry_scripts_kubernetes_roles_train_together(tmp_path):
    """A master with no workers stands in for the API server, and the test starts the "pods"."""
    log, model = tmp_path / "log", tmp_path / "m.safetensors"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def logged(pattern):
        wait_for(lambda: re.search(pattern, log.read_text()))
        return re.search(pattern, log.read_text())[1]

    with ExitStack() as stack:
        output = stack.enter_context(log.open("a"))

        def start(line, **variables):
            role = running("docker/entrypoint.sh", *shlex.split(line), log=output, **variables)
            return stack.enter_context(role)

        start(
            "master --host 127.0.0.1 --port 0 --webui-port 0",
            SPARK_MASTER_OPTS="-Dspark.master.rest.enabled=false",
        )
        driver = start(
            f"driver --master {logged('Starting Spark master at (spark://.*)')} "
            f"--conf spark.driver.port={port} --conf spark.ui.enabled=false "
            f"jobs/train.py conf/digits_train.toml --save {model}",
            SPARK_DRIVER_BIND_ADDRESS="127.0.0.1",
        )
        pod = {
            "SPARK_APPLICATION_ID": logged(r"Registered app .* with ID (\S+)"),
            "SPARK_DRIVER_URL": f"spark://CoarseGrainedScheduler@127.0.0.1:{port}",
            "SPARK_EXECUTOR_CORES": "1",
            "SPARK_EXECUTOR_MEMORY": "1g",
            "SPARK_EXECUTOR_POD_IP": "127.0.0.1",
            "SPARK_RESOURCE_PROFILE_ID": "0",
        }
        pod |= {f"SPARK_JAVA_OPT_{i}": option for i, option in enumerate(EXECUTOR_JAVA_OPTIONS)}
        for name in "12":
            start("executor", SPARK_EXECUTOR_ID=name, SPARK_EXECUTOR_POD_NAME=name, **pod)
        assert driver.wait(300) == 0, log.read_text()[-4000:]
    assert float(logged(r"epoch 20  loss (\S+)")) < 0.1
    assert "warning:" not in log.read_text()


@pytest.mark.skipif(
    os.getuid() != 0 or not any(Path("/usr/lib").glob("*/libnss_wrapper.so")),
    reason="needs root and Debian's libnss-wrapper",
)
def test_the_entry_script_names_a_user_id_that_has_no_name():
    stranger = "setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"
    printed = call(*stranger, "docker/entrypoint.sh", "id", "-un", SPARK_HOME="/nowhere")
    assert printed.strip() == "spark"


def test_the_entry_script_gives_an_executor_hadoops_folder_and_decommissions_it(tmp_path):
    """A script stands in for Java: it prints its arguments, and ends at the signal."""
    (java := tmp_path / "java").write_text(
        '#!/bin/bash\ntrap "echo handed over; exit" PWR\necho "$@"\nwhile sleep 0.1; do :; done\n'
    )
    java.chmod(0o755)
    names = "CORES", "ID", "MEMORY", "POD_IP", "POD_NAME"
    pod = {f"SPARK_EXECUTOR_{name}": "1" for name in names} | {
        **dict.fromkeys(["SPARK_DRIVER_URL", "SPARK_APPLICATION_ID"], "1"),
        "SPARK_RESOURCE_PROFILE_ID": "0",
        "SPARK_HOME": "/spark",
        "HADOOP_CONF_DIR": "/hadoop/conf",
        "TMPDIR": str(tmp_path),
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }
    log = tmp_path / "log"
    with log.open("w") as out, running("docker/entrypoint.sh", "executor", log=out, **pod) as jvm:
        wait_for(log.read_text)
        threading.Thread(target=jvm.wait).start()  # Reaps it, as the image's init would.
        call("docker/entrypoint.sh", "decommission", **pod)
    assert "-cp /spark/conf:/hadoop/conf:/spark/jars/*:" in log.read_text()
    assert log.read_text().endswith("handed over\n")


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist_reaches_91_percent(tmp_path):
    call(
        sys.executable,
        "jobs/fashion_mnist_to_parquet.py",
        FASHION_MNIST,
        tmp_path / "data/fashion-mnist",
    )
    job = ROOT / "jobs/train.py", ROOT / "conf/fashion_mnist.toml"
    printed = call("spark-submit", "--driver-memory", "2g", *job, cwd=tmp_path)
    assert float(re.findall(r"Test accuracy: (\S+)% of 10,000", printed)[0]) >= 91


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(
        ROOT / "sparknorm", folder / "sparknorm", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--quiet", ".", cwd=folder)
    return next(folder.glob("*.whl"))


def python_without_the_checkout(folder, *paths):
    """This environment's packages, less the editable install, which site.py would add."""
    script, packages = folder / "python", ":".join(map(str, [*paths, Path(np.__file__).parents[1]]))
    script.write_text(
        f'#!/bin/sh\nPYTHONPATH="$PYTHONPATH:{packages}" exec {sys.executable} -S "$@"\n'
    )
    script.chmod(0o755)
    return script


def test_the_demo_runs_from_a_wheel(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    python = python_without_the_checkout(tmp_path, tmp_path / "site")
    printed = call(python, "-m", "sparknorm", "demo", cwd=tmp_path, PYSPARK_PYTHON=str(python))
    assert "All agree with NumPy to 1e-12" in printed
    assert min(map(float, re.findall(r"(\d+\.\d+)%", printed))) >= 97
    fingerprints = re.findall(r"\b[0-9a-f]{16}\b", printed)
    assert (len(fingerprints), len(set(fingerprints))) == (7, 2)
    assert printed.count("The fingerprints are equal") == 2


def test_a_zip_serves_executors_that_lack_the_package(wheel, tmp_path):
    archive = shutil.copy(wheel, tmp_path / "sparknorm.zip")
    executors = f"PYSPARK_PYTHON={python_without_the_checkout(tmp_path)}"
    (job := tmp_path / "job.py").write_text(
        "import os\n"
        f"os.environ.update([{executors!r}.split('=')])\n"
        "from pyspark.sql import SparkSession\n"
        "from sparknorm import nn\n"
        "from sparknorm.spark import fit_statistics\n"
        "rows = SparkSession.builder.getOrCreate().range(9)\n"
        "print('variance', fit_statistics(nn.BatchNorm(1), rows, 'id').running_var)\n"
    )
    submit = "spark-submit", "--master", "local[1]"
    assert "has none that imports" in call(*submit, job, cwd=tmp_path, code=1)
    assert "variance [7.5]" in call(*submit, "--py-files", archive, job, cwd=tmp_path)
