"""Starting a local Spark that listens on loopback only."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

from sparknorm.errors import ConfigError
from sparknorm.spark.internals import oldest_java


def java_version() -> int:
    """The major version of the Java that Spark would start, if it is one that Spark supports."""
    needed = oldest_java()
    home = os.environ.get("JAVA_HOME")
    java = shutil.which(Path(home, "bin", "java") if home else "java")
    advice = (
        f"Spark {pyspark.__version__} needs Java {needed} or later; install it and set JAVA_HOME"
    )
    if java is None:
        raise ConfigError(
            f"there is no Java {f'in JAVA_HOME ({home})' if home else 'on the PATH'}. {advice}"
        )
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, check=False).stderr
    found = re.search(r'version "(?:1\.)?(\d+)', banner)
    if found is None or int(found[1]) < needed:
        raise ConfigError(f"{java} {f'is Java {found[1]}' if found else 'does not run'}. {advice}")
    return int(found[1])


def start_spark(
    master: str = "local[*]", settings: Mapping[str, str] | None = None
) -> SparkSession:
    """A session on `master`, which may also be a Spark Connect URL (sc://...)."""
    builder = SparkSession.builder
    if master.startswith("sc://"):
        return builder.remote(master).config(map=dict(settings or {})).getOrCreate()
    java_version()
    defaults = {"spark.app.name": "sparknorm", "spark.ui.showConsoleProgress": "false"}
    if master.startswith("local"):
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
        # Otherwise workers get whichever python3 is first on the PATH.
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
        defaults |= {
            "spark.driver.bindAddress": "127.0.0.1",
            "spark.driver.host": "127.0.0.1",
            "spark.driver.memory": "2g",
            "spark.ui.enabled": "false",
        }
    return builder.master(master).config(map={**defaults, **(settings or {})}).getOrCreate()
