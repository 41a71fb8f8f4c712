"""Two network namespaces, joined by a veth pair and to nothing else. Needs root, ip and nft."""

import os
import shutil
import sys
from contextlib import ExitStack

import pytest

from tests.deployment.support import call, running, wait_for

ADDRESSES = "10.77.0.1", "10.77.0.2"
MASTER = f"spark://{ADDRESSES[0]}:7077"
SECURED = (
    "-Dspark.authenticate=true -Dspark.authenticate.secret=test -Dspark.network.crypto.enabled=true"
)


@pytest.fixture
def hosts():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    names = [f"sparknorm-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            call("ip", "netns", "add", name)
            stack.callback(call, "ip", "netns", "delete", name)
        call(
            "ip",
            "-n",
            names[0],
            "link",
            "add",
            "name",
            "link",
            "type",
            "veth",
            "peer",
            "name",
            "link",
            "netns",
            names[1],
        )
        for name, address in zip(names, ADDRESSES, strict=True):
            call("ip", "-n", name, "address", "add", f"{address}/24", "dev", "link")
            for device in ("link", "lo"):
                call("ip", "-n", name, "link", "set", "dev", device, "up")
        yield [
            ("ip", "netns", "exec", name, "env", f"SPARK_LOCAL_IP={ip}")
            for name, ip in zip(names, ADDRESSES, strict=True)
        ]


@pytest.mark.slow
def test_encrypted_training_across_two_hosts_survives_a_cut_link(hosts, tmp_path):
    log, options = tmp_path / "log", f"{SECURED} -Dspark.master.rest.enabled=false"
    with ExitStack() as stack:
        daemon = {
            "log": stack.enter_context(log.open("a")),
            "SPARK_DAEMON_JAVA_OPTS": options,
            "SPARK_WORKER_DIR": str(tmp_path / "work"),
        }
        stack.enter_context(
            running(*hosts[0], "docker/entrypoint.sh", "master", "--host", ADDRESSES[0], **daemon)
        )
        wait_for(lambda: "New state: ALIVE" in log.read_text())
        for host, address in zip(hosts, ADDRESSES, strict=True):
            worker = "worker", MASTER, "--host", address, "--cores", 1
            stack.enter_context(running(*host, "docker/entrypoint.sh", *worker, **daemon))
        wait_for(lambda: log.read_text().count("Successfully registered") == 2)
        job = sys.executable, "-m", "tests.deployment.two_hosts_job", MASTER, tmp_path / "state"
        assert "two hosts: done" in call(*hosts[0], *job, PYSPARK_PYTHON=sys.executable)
