"""A roll call on an executor, for a driver that workers cannot reach, as under Spark Connect.

Spark hands over a task's result only when the task ends, and ends a Python worker whose task fails.
So a short task starts the roll call as a process of its own, and returns the endpoint. That process
ends with the fit, or with its executor.
"""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import pyarrow as pa
import zmq
from pyspark.sql import SparkSession

from sparknorm.errors import CommunicationError
from sparknorm.spark.internals import setting
from sparknorm.spark.platform.remote_errors import remote_cause
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.training.addresses import LOOPBACK, SETTING, own_address
from sparknorm.spark.training.background import in_background
from sparknorm.spark.training.channel import PORTS_SETTING, Channel, Credentials
from sparknorm.spark.training.meeting import Network
from sparknorm.spark.training.roll_call import RollCall, TooFewWorkersError

# Spark reads the whole table before the first worker starts. If the job fails by then, none comes.
_SECONDS_FOR_FIRST_WORKER = 6 * 3600


@contextmanager
def on_an_executor(
    spark: SparkSession, network: Network, workers: int, worker_wait: float
) -> Iterator[str]:
    """Yield the endpoint of a new roll call, whose executor stays for the length of the block."""
    driver = setting(spark, "spark.driver.host")
    receive = ship(partial(start, network, workers, worker_wait, driver), spark)

    def task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        list(batches)
        yield pa.record_batch([[receive()()]], ["endpoint"])

    host = spark.range(1, numPartitions=1).mapInArrow(task, "endpoint string")
    with ExitStack() as stack:
        try:
            # Dynamic allocation releases an idle executor, unless that holds cached rows.
            stack.callback(host.persist().unpersist)
            with in_background(spark, host.collect) as rows:
                endpoint = rows.result()[0].endpoint
        except Exception as error:
            cause = remote_cause(error) or str(error).strip().partition("\n")[0]
            raise TooFewWorkersError(1, f"no executor can host their meeting ({cause})") from error
        yield endpoint


def start(network: Network, workers: int, worker_wait: float, driver: str) -> str:
    """Start the process here, on the interface that leads to `driver`, and give its endpoint."""
    towards = driver or socket.gethostname()
    address = LOOPBACK if network.local else own_address(LOOPBACK, [towards])
    request = {
        "encrypt": network.credentials.encrypt,
        "secret": network.credentials.secret.hex(),
        "address": address,
        "ports": network.ports and [network.ports.start, network.ports.stop],
        "workers": workers,
        "worker_wait": worker_wait,
        "timeout": network.timeout,
    }
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert process.stdin is not None
    assert process.stdout is not None
    with process.stdin:  # Other users could read the secret on a command line.
        json.dump(request, process.stdin)
    with process.stdout:
        endpoint = process.stdout.readline().strip()
    if not endpoint:
        raise CommunicationError(f"cannot listen on {address}; check {SETTING} and {PORTS_SETTING}")
    return endpoint


def _host(
    encrypt: bool,
    secret: str,
    address: str,
    ports: list[int] | None,
    workers: int,
    worker_wait: float,
    timeout: float,
) -> None:
    credentials = Credentials(encrypt, bytes.fromhex(secret))
    channel = Channel(credentials, address, range(*ports) if ports else None, zmq.ROUTER)
    roll_call = RollCall(channel, workers, worker_wait, timeout)
    with closing(channel), roll_call.running():
        print(channel.endpoint, flush=True)
        while not roll_call.has_succeeded:
            # After a failure it stays to tell Spark's retries, whose error the client will get.
            patience = timeout if roll_call.anyone_arrived else _SECONDS_FOR_FIRST_WORKER
            if roll_call.seconds_empty > patience:
                return
            time.sleep(0.5)


if __name__ == "__main__":
    _host(**json.load(sys.stdin))
