"""`sparknorm doctor`: what a job needs of a cluster, and how to mend what it lacks."""

import json
import platform
import socket
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import threadpoolctl
from pyspark import TaskContext
from pyspark.sql import SparkSession

import sparknorm
from sparknorm import kernels
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.failures import cause_of
from sparknorm.cli.job.session import open_session
from sparknorm.optim.fitting.settings import Resources
from sparknorm.spark.local import java_version
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.training import cluster
from sparknorm.spark.training.launch import run_together
from sparknorm.spark.training.meeting import Network, meeting
from sparknorm.spark.training.roll_call import TooFewWorkersError

_PACKAGES = ("numpy", "numba", "pyarrow", "pandas", "pyzmq", "safetensors")
_SECONDS_FOR_PEERS = 20


class Finding(NamedTuple):
    check: str
    status: str
    found: str
    remedy: str = ""


def run(section: config.Spark) -> bool:
    """Whether nothing failed."""
    findings = list(_examine(section))
    terminal.show_table(["Check", "Status", "Found"], [finding[:3] for finding in findings])
    for finding in findings:
        if finding.status != "ok" and finding.remedy:
            terminal.say(f"{finding.check}: {finding.remedy}")
    return all(finding.status != "failed" for finding in findings)


def _examine(section: config.Spark) -> Iterator[Finding]:
    step = "Java"
    try:
        if not (section.master or "").startswith("sc://"):
            yield Finding(step, "ok", f"version {java_version()}")
        step = "Spark"
        spark = open_session(section)
        yield Finding(
            step, "ok", f"{spark.version} on {spark.conf.get('spark.master', section.master)}"
        )
        step = "Slots"
        slots = cluster.settled_slots(spark, 2)
        found = f"{slots} tasks at once"
        if cluster.allocates_dynamically(spark):
            slots, found = max(slots, 2), f"{found}, and more on demand"
        remedy = (
            "start workers, or lower spark.task.cpus and spark.executor.memory to what they have"
        )
        yield Finding(step, "ok" if slots else "failed", found, remedy)
        if slots:
            step = "Executors"
            yield from _compare(_environment(), _run_everywhere(spark, _environment, slots))
            step = "Workers"
            yield _reach(spark, slots)
    except Exception as error:
        yield Finding(step, "failed", "see below", cause_of(error))


def _environment() -> dict[str, Any]:
    versions = {
        "python": ".".join(platform.python_version_tuple()[:2]),
        "sparknorm": sparknorm.__version__,
    }
    for name in _PACKAGES:
        versions[name] = next(
            (found.version for found in metadata.distributions(name=name)), "missing"
        )
    task = TaskContext.get()
    return {
        "host": socket.gethostname(),
        "versions": versions,
        "engine": kernels.active().name,
        "threads": max(
            [pool["num_threads"] for pool in threadpoolctl.threadpool_info()], default=1
        ),
        "cpus": task.cpus() if task else None,
    }


def _run_everywhere(
    spark: SparkSession, work: Callable[[], Any], tasks: int, barrier: bool = False
) -> list[Any]:
    receive = ship(work, spark)

    def task(batches: Iterator[Any]) -> Iterator[Any]:
        for _ in batches:
            pass
        yield pa.record_batch([pa.array([json.dumps(receive()())])], ["result"])

    results = spark.range(tasks, numPartitions=tasks).mapInArrow(task, "result string", barrier)
    return [json.loads(row.result) for row in results.collect()]


def _compare(driver: dict[str, Any], executors: list[dict[str, Any]]) -> Iterator[Finding]:
    differences = {
        f"{name} {version} on {executor['host']}, {driver['versions'][name]} on the driver"
        for executor in executors
        for name, version in executor["versions"].items()
        if version != driver["versions"][name]
    }
    same = ", ".join(f"{name} {version}" for name, version in driver["versions"].items())
    remedy = "install the driver's versions on the executors, or set PYSPARK_PYTHON to find them"
    yield Finding(
        "Versions",
        "warning" if differences else "ok",
        "; ".join(sorted(differences)) or same,
        remedy,
    )

    slow = sorted({executor["host"] for executor in executors if executor["engine"] != "numba"})
    found = f"NumPy on {', '.join(slow)}" if slow else "Numba on every executor"
    yield Finding("Engine", "warning" if slow else "ok", found, "install numba there")

    threads, cpus = max((executor["threads"], executor["cpus"]) for executor in executors)
    remedy = "unset OMP_, OPENBLAS_ and MKL_NUM_THREADS on the executors, or raise spark.task.cpus"
    yield Finding(
        "Threads",
        "warning" if threads > cpus else "ok",
        f"{threads} for a task, with spark.task.cpus = {cpus}",
        remedy,
    )


def _reach(spark: SparkSession, slots: int) -> Finding:
    if slots < 2:
        return Finding("Workers", "ok", "one slot, so no peers to reach")
    network = cluster.network_of(spark, _SECONDS_FOR_PEERS)
    patience = Resources().worker_wait if cluster.allocates_dynamically(spark) else None

    def action_for(network: Network, barrier: bool) -> Callable[[], list[float]]:
        return partial(_run_everywhere, spark, partial(_time_a_round, network), slots, barrier)

    try:
        workers, reason = cluster.most_workers(spark, slots, patience is None)
        if workers < slots:
            raise TooFewWorkersError(workers, reason)
        seconds = max(run_together(spark, network, slots, patience, action_for))
    except TooFewWorkersError as shortage:
        return Finding("Workers", "warning", f"only {shortage.workers} at once", str(shortage))
    secrecy = "encrypted" if network.credentials.encrypt else "authenticated"
    return Finding(
        "Workers", "ok", f"{slots} reach each other, {secrecy}, {seconds * 1000:.2f} ms a round"
    )


def _time_a_round(network: Network) -> float:
    with meeting(network) as join:
        peers = join()
        peers.all_gather(np.zeros(1))
        started = time.perf_counter()
        for _ in range(20):
            peers.all_gather(np.zeros(512))
        return (time.perf_counter() - started) / 20
