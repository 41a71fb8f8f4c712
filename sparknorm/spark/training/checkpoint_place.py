"""Who reads and writes a fit's checkpoints, so that the next fit finds them on whichever host.

Python workers have no way into Hadoop, so the driver keeps those at a URI. It also keeps those at a
plain path, unless more of that path exists for the first worker, as on a volume that only executors
mount. Where the first worker keeps them, all workers must see its folder.
"""

import os
import socket
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from pyspark.sql import SparkSession

from sparknorm.collective import Collective
from sparknorm.errors import ConfigError, TrainingError
from sparknorm.files import is_remote
from sparknorm.optim.fitting.checkpoint import FILE_NAME, CheckpointFiles, CheckpointFolder
from sparknorm.spark.storage.hadoop import path_in
from sparknorm.spark.training.driver_link import DriverLink
from sparknorm.spark.training.meeting import Network


def existing_part(folder: str) -> Path:
    """The checkpoint's file if it exists on this host, or else the nearest folder above it."""
    path = Path(folder, FILE_NAME)
    return next(part for part in (path, *path.parents) if os.path.exists(part))  # noqa: PTH110


def on_driver(spark: SparkSession, folder: str | None, network: Network) -> CheckpointFolder | None:
    """The folder as the driver reaches it, if the driver can keep the checkpoints."""
    if folder is None:
        return None
    if not is_remote(folder):
        is_of_use = not network.local and os.access(existing_part(folder), os.W_OK)
        return CheckpointFolder(folder) if is_of_use else None
    path = path_in(spark, folder)
    if network.driver_host is None:
        raise ConfigError(
            f"checkpoints in {folder} pass through the driver, which workers cannot reach under "
            "Spark Connect; give a folder that every executor mounts"
        )
    try:
        (path / FILE_NAME).try_writing()
    except OSError as error:
        raise TrainingError(f"cannot use {folder}: {error.strerror}") from error
    return CheckpointFolder(path)


def on_worker(
    folder: str | None, link: DriverLink | None, network: Network, collective: Collective
) -> CheckpointFiles | None:
    """The link if the driver keeps the checkpoints. Every worker must call this."""
    if folder is None:
        return None
    if is_remote(folder):
        return link
    if network.local:
        return None
    drivers_part = link and link.driver.checkpoint_part
    is_drivers = drivers_part and Path(drivers_part).is_relative_to(existing_part(folder))
    files = link if link and is_drivers and link.is_answered else None
    if collective.size > 1:
        _check_shared(folder if collective.rank == 0 and files is None else None, collective)
    return files


def _check_shared(folder: str | None, collective: Collective) -> None:
    """If the first worker passes a folder, have the others look for a file that it puts there."""
    with ExitStack() as stack:
        name = ""
        if folder is not None:
            try:
                Path(folder).mkdir(parents=True, exist_ok=True)
                name = stack.enter_context(tempfile.NamedTemporaryFile(prefix=".", dir=folder)).name
            except OSError as error:
                raise TrainingError(f"cannot use {folder}: {error.strerror}") from error
        name = _from_all(name, collective)[0]
        lacks_it = name and not os.path.exists(name)  # noqa: PTH110
        hosts = set(_from_all(socket.gethostname() if lacks_it else "", collective)) - {""}
    if hosts:
        raise ConfigError(
            f"the executors do not share the checkpoint folder {Path(name).parent}: what the first "
            f"worker writes there is not seen on {', '.join(sorted(hosts))}. Mount it on each"
        )


def _from_all(text: str, collective: Collective) -> list[str]:
    parts = collective.all_gather(np.frombuffer(os.fsencode(text), np.uint8))
    return [os.fsdecode(part.tobytes()) for part in parts]
