"""Which partitions `predict` scores. Each gets a stamp of its input files, model and settings."""

import dataclasses
import hashlib
import json
from collections import defaultdict

from pyspark.sql import SparkSession

from sparknorm.cli.io.writing import output_format
from sparknorm.cli.job import config, terminal
from sparknorm.cli.job.sources import FileSource
from sparknorm.core.records import Record
from sparknorm.errors import ConfigError
from sparknorm.frames.scorer import chosen_engine
from sparknorm.models.model import Model
from sparknorm.spark.internals import setting
from sparknorm.spark.storage.outputs import OutputFolder
from sparknorm.spark.storage.partitions import Key, Partitioning, key_of


def planned(
    spark: SparkSession, job: config.Job, model: Model, source_path: str, target: OutputFolder
) -> Partitioning:
    """The partitions to write. They have no stamps if the input is not split by their columns."""
    output, files = job.output, FileSource.of(spark, job.input, source_path)
    folders = files.partition_columns()
    spelt = {name.lower(): name for name in folders}
    columns = tuple(spelt.get(name.lower(), name) for name in output.partition_by or ())
    lacking = [name for name in columns if name not in folders]
    if lacking and output.incremental:
        raise ConfigError(
            f"--incremental finds changes by the input's folders, but {source_path} is not read "
            f"from folders named {lacking[0]}=...; partition it so, or drop --incremental"
        )
    if lacking:
        return Partitioning(columns)
    stamps = _stamps(files, folders, columns, _settings(spark, job, model))
    plan = Partitioning(columns, output.incremental, stamps)
    return _outdated(plan, target, output.overwrite) if output.incremental else plan


def _outdated(plan: Partitioning, target: OutputFolder, overwrite: bool) -> Partitioning:
    found = {key_of(partition): stamp for partition, stamp in target.stamps(plan).items()}
    stamps = {
        part: stamp for part, stamp in plan.stamps.items() if found.get(key_of(part)) != stamp
    }
    foreign = [part for part in stamps if found.get(key_of(part)) == ""]
    if foreign and not overwrite:
        raise ConfigError(
            f"{target.path}{foreign[0]} has no record of how it was made; "
            "give --overwrite to replace such partitions"
        )
    terminal.say(
        f"Partitions: {len(stamps):,} to score, {len(plan.stamps) - len(stamps):,} up to date"
    )
    orphans = found.keys() - set(map(key_of, plan.stamps))
    if orphans:
        terminal.say(f"Partitions that stay as they are, as the input lacks them: {len(orphans):,}")
    return dataclasses.replace(plan, stamps=stamps)


def _stamps(
    files: FileSource, folders: list[str], columns: tuple[str, ...], settings: object
) -> dict[str, str]:
    """`folders` are the input's partition columns, among which are the output's `columns`."""
    spelt: dict[Key, str] = {}
    made_from = defaultdict(list)
    for url, version in sorted(files.versions().items()):
        names = url.split("/")[-len(folders) - 1 :]
        if Partitioning(tuple(folders)).fits("/" + "/".join(names[:-1])):
            partition = "".join(f"/{names[folders.index(column)]}" for column in columns)
            made_from[spelt.setdefault(key_of(partition), partition)].append([names, version])
    return {
        partition: hashlib.sha256(json.dumps([settings, own], sort_keys=True).encode()).hexdigest()
        for partition, own in made_from.items()
    }


def _settings(spark: SparkSession, job: config.Job, model: Model) -> object:
    """All but the input's files that decides the output. Where things lie does not."""
    output = dataclasses.replace(job.output, format=output_format(job.output))
    return {
        "model": model.fingerprint(),
        "task": _changed(model.task),
        "input": _changed(job.input, "path"),
        "output": _changed(output, "path", "model", "overwrite", "incremental", "partition_by"),
        "engine": chosen_engine(job.model.engine),
        "inverse": job.model.inverse,
        "threshold": job.train.threshold,
        "time_zone": setting(spark, "spark.sql.session.timeZone"),
    }


def _changed(record: Record, *ignored: str) -> dict[str, object]:
    """The fields that differ from their defaults, so that a new field outdates no partition."""
    defaults = type(record)().to_json()
    return {k: v for k, v in record.to_json().items() if v != defaults[k] and k not in ignored}
