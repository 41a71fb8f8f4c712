"""Two network namespaces, joined by a veth pair and to nothing else. Needs root, ip and nft."""

import os
import re
import shutil
import sys
from contextlib import ExitStack, contextmanager

import pyspark
import pytest

from tests.deployment.support import ROOT, call, running, wait_for

pytestmark = pytest.mark.slow

ADDRESSES = "10.77.0.1", "10.77.0.2"
MASTER = f"spark://{ADDRESSES[0]}:7077"
SECURED = (
    "-Dspark.authenticate=true -Dspark.authenticate.secret=test -Dspark.network.crypto.enabled=true"
)


@pytest.fixture(scope="module")
def hosts():
    """For each host, what to put before a command that is to run there."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("needs root and iproute2")
    names = [f"sparknorm-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            call("ip", "netns", "add", name)
            stack.callback(call, "ip", "netns", "delete", name)
        pair = f"link add name link type veth peer name link netns {names[1]}"
        call("ip", "-n", names[0], *pair.split())
        for name, address in zip(names, ADDRESSES, strict=True):
            call("ip", "-n", name, "address", "add", f"{address}/24", "dev", "link")
            for device in ("link", "lo"):
                call("ip", "-n", name, "link", "set", "dev", device, "up")
        yield [("ip", "netns", "exec", name, "env", "-u", "SPARK_LOCAL_IP") for name in names]


@contextmanager
def standalone(hosts, log, launchers, options="", **variables):
    """A master on the first host, and on each host a worker that its launcher starts."""
    with ExitStack() as stack:
        daemon = variables | {
            "log": stack.enter_context(log.open("a")),
            "SPARK_DAEMON_JAVA_OPTS": f"{options} -Dspark.master.rest.enabled=false",
        }
        master = "docker/entrypoint.sh", "master", "--host", ADDRESSES[0]
        stack.enter_context(running(*hosts[0], *master, **daemon))
        wait_for(lambda: "New state: ALIVE" in log.read_text())
        for host, launcher, address in zip(hosts, launchers, ADDRESSES, strict=True):
            worker = "worker", MASTER, "--host", address, "--cores", 1
            stack.enter_context(running(*host, *launcher, *worker, **daemon))
        wait_for(lambda: log.read_text().count("Successfully registered") == 2)
        yield


@pytest.mark.skipif(not shutil.which("nft"), reason="needs nftables")
def test_encrypted_training_across_two_hosts_survives_a_cut_link(hosts, tmp_path):
    launchers, work = [["docker/entrypoint.sh"]] * 2, str(tmp_path / "work")
    with standalone(hosts, tmp_path / "log", launchers, SECURED, SPARK_WORKER_DIR=work):
        job = sys.executable, "-m", "tests.deployment.two_hosts_job", MASTER, tmp_path / "state"
        printed = call(*hosts[0], *job, PYSPARK_PYTHON=sys.executable, PYTHONPATH=str(ROOT))
    assert "two hosts: done" in printed


def commands_in_manual(word):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    (block,) = (block for block in blocks if word in block)
    return block


@pytest.fixture(scope="module")
def checkout(hosts, tmp_path_factory):
    """A copy of the project, in which the manual's commands have packed an environment."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("sparknorm", "jobs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    call("bash", "-ec", commands_in_manual("-m venv"), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def submit(hosts, checkout, tmp_path_factory):
    """Runs a job as the manual does, on executors that see none of the driver's files."""
    disks = tmp_path_factory.mktemp("disks")
    own_disk = "unshare", "--mount", "tests/deployment/own_disk.sh"
    hidden = tmp_path_factory.getbasetemp(), sys.prefix, ROOT
    launchers = [(*own_disk, disks / name, *pyspark.__path__, *hidden, "--") for name in "ab"]

    def run(job):
        commands = commands_in_manual("--archives").replace("spark://master:7077", MASTER)
        commands = commands.replace("jobs/doctor.py", job)
        return call(*hosts[0], "bash", "-ec", commands, cwd=checkout, PYTHONPATH=str(ROOT))

    with standalone(hosts, disks / "log", launchers):
        yield run


def test_the_doctor_is_content_with_a_packed_environment(submit):
    printed = submit("jobs/doctor.py")
    for check in ("Versions", "Engine", "Threads"):
        assert re.search(rf"{check}\W+ok", printed), printed
    assert "2 reach each other" in printed


@pytest.fixture(scope="module")
def outcomes(submit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    printed = submit(f"{ROOT}/tests/deployment/packed_job.py {folder}")
    assert "SparknormWarning" not in printed
    return dict(re.findall(r"^(\w+): (.*)", printed, re.M))


@pytest.mark.parametrize(
    ("trial", "outcome"),
    [
        ("isolation", "ok"),
        ("statistics", "ok"),
        ("fit_and_transform", "ok"),
        ("checkpoints_on_the_driver", "ok"),
        ("meeting_on_an_executor", "ok"),
        ("checkpoints_without_the_driver", "ConfigError: the executors do not share the check"),
        ("input_on_the_driver", "DataError: .*rows.parquet is on the driver's disk, but an exec"),
        ("table_on_the_driver", "ConfigError: .*executor"),
        ("stage_on_the_driver", "ConfigError: .* is on the driver's disk, which is not seen on"),
    ],
)
def test_executors_with_a_packed_environment_and_no_shared_disk(outcomes, trial, outcome):
    assert re.match(outcome, outcomes[trial]), outcomes[trial]
