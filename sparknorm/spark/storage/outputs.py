"""Writing a table or a stage: a draft beside its folder, which takes that place once it is whole.

The driver moves the files. If the JVM is out of reach, as under Spark Connect, a worker moves
those of a mounted file system. Elsewhere nothing can, and Spark copies the draft.
"""

import json
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf

from sparknorm.errors import ConfigError, SparknormError, SparknormWarning
from sparknorm.files import LocalFileSystem, lock_file
from sparknorm.spark.internals import HadoopPath, source_files
from sparknorm.spark.platform.remote_errors import error_named
from sparknorm.spark.platform.shared_disk import check_shared
from sparknorm.spark.platform.shipping import ship
from sparknorm.spark.storage.folders import Folder
from sparknorm.spark.storage.hadoop import HadoopFileSystem, ReaderFileSystem
from sparknorm.spark.storage.partitions import UNPARTITIONED, Partitioning
from sparknorm.spark.storage.paths import anchored
from sparknorm.spark.storage.replacement import Kind, Replacement, Rules
from sparknorm.spark.storage.table_formats import table_around

Step = Callable[[Replacement], list[str]]


class OutputFolder(Folder):
    """The place of a table or a stage. `overwrite_hint` says how to allow an overwrite."""

    def __init__(
        self, spark: SparkSession, path: str, kind: Kind = "table", overwrite_hint: str = ""
    ) -> None:
        if not path:
            raise ConfigError(f"the path of the {kind} is empty; name a folder")
        super().__init__(spark, anchored(path))
        self._kind = kind
        self._hint = overwrite_hint or (
            "pass overwrite=True" if kind == "table" else "use write().overwrite()"
        )
        self._uri = self.qualified(self.path)
        place = self._place
        self._local = None if place is None else place.local_path()
        # None where the steps run on a worker.
        self._replacement: Replacement | None = None
        if place is not None and self._local is not None:
            self._replacement = Replacement(_Mounted(place), str(self._local))
        elif place is not None:
            self._replacement = Replacement(HadoopFileSystem(place), str(place))
        self._can_move = place is not None or self._uri.startswith("file:")

    def check(self, *, overwrite: bool, needed: Iterable[str]) -> None:
        """Refuse now what `write` would refuse, and a folder that holds a path of `needed`."""
        self._refuse_table_formats()
        uris = tuple(self.qualified(anchored(path)) for path in needed)
        rules = Rules(self._kind, overwrite, self._hint, self._uri, uris)
        if self._can_move:
            self._run(partial(_check, rules=rules))
        else:
            self._check_by_reading(rules)

    def _refuse_table_formats(self) -> None:
        table = table_around(self._spark, [self._uri]) if self._kind == "table" else None
        if table is not None:
            name, root = table
            raise ConfigError(
                f"cannot write {self.path}: only {name} may change its table {root}; write "
                f"elsewhere, or give the result of transform to {name}'s own writer"
            )

    def stamps(self, partitioning: Partitioning) -> dict[str, str]:
        """The stamp of each partition that is here, or "" for one that has none."""
        self._require_moves()
        rules = Rules(self._kind, True, self._hint, self._uri, partitioning=partitioning)
        return dict(json.loads(*self._run(partial(Replacement.stamps, rules=rules))))

    def _require_moves(self) -> None:
        if not self._can_move:
            raise ConfigError(
                f"cannot replace single partitions of {self.path}: this session cannot move files "
                "there, as under Spark Connect. Give a mounted path, or replace the whole table"
            )

    def recover(self) -> bool:
        """Settle a write that is under way or was interrupted. The result is whether one was."""
        return self._can_move and bool(self._run(Replacement.recover))

    def check_whole(self) -> None:
        """Refuse to read a table that is half written or has lost a part, if there is a sign."""
        if self._replacement is not None:
            self._replacement.check_whole()

    def write(
        self,
        save: Callable[[str, str], None],
        *,
        overwrite: bool,
        rows: DataFrame | None = None,
        based_on: str | None = None,
        copy: Callable[[str, str], None] | None = None,
        partitioning: Partitioning = UNPARTITIONED,
    ) -> None:
        """Have `save(path, mode)` write a draft, and put that here.

        The files that `rows` come from are never replaced. For `based_on`, see `Rules`. Where
        nothing can move files, `copy(draft, path)` saves running `save` a second time.
        """
        self._refuse_table_formats()
        if partitioning.replaces_some:
            self._require_moves()
        replaces = overwrite or partitioning.replaces_some
        needed = self._inputs(rows) if replaces and rows is not None and self.exists() else ()
        rules = Rules(self._kind, overwrite, self._hint, self._uri, needed, based_on, partitioning)
        if not self._can_move:
            self._write_by_copying(save, copy, rules)
            return
        token = uuid.uuid4().hex
        *doubts, draft = self._run(partial(_prepare, token=token, rules=rules))
        _warn(doubts)
        with ExitStack() as stack:
            if self._local is not None and self._replacement is not None:
                Path(draft).parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock_file(self._replacement.draft_lock(token), wait=True))
                check_shared(self._spark, self._replacement.draft_lock(token))
            try:
                save(f"file:{draft}" if draft.startswith("/") else draft, "error")
                rules = replace(rules, needed=())  # They have been checked, and may be many.
                _warn(self._run(partial(Replacement.commit, token=token, rules=rules)))
            except BaseException:
                self._run(partial(Replacement.discard, token=token))
                raise
        if self._kind == "table":
            # Otherwise a cached DataFrame of the old table would stand in for the new one.
            for path in {self._uri, f"file:{self._local.resolve()}" if self._local else self._uri}:
                self._spark.catalog.refreshByPath(path)

    def _inputs(self, rows: DataFrame) -> tuple[str, ...]:
        qualified = cache(self.qualified)
        uris = []
        for uri in source_files(rows):
            folder, _, name = uri.rpartition("/")
            uris.append(f"{qualified(folder)}/{name}" if uri.startswith("viewfs:") else uri)
        return tuple(uris)

    def _run(self, step: Step) -> list[str]:
        if self._replacement is not None:
            return step(self._replacement)
        receive = ship(partial(_on_worker, step, self._uri), self._spark)
        task = self._spark.range(1, numPartitions=1)
        (row,) = task.mapInArrow(lambda batches: receive()(batches), "outcome string").collect()
        error, texts = json.loads(row.outcome)
        if error:
            raise OSError(*texts) if error == "OSError" else error_named(error, *texts)
        return list(texts)

    def _check_by_reading(self, rules: Rules) -> Replacement:
        replacement = Replacement(ReaderFileSystem(self._spark), self._uri)
        replacement.check(rules)
        # Spark's reader does not list these.
        for log in ("_delta_log", "_spark_metadata"):
            if rules.overwrite and self.exists(log):
                raise ConfigError(f"{self.path} stays as it is: it holds {log}")
        return replacement

    def _write_by_copying(
        self,
        save: Callable[[str, str], None],
        copy: Callable[[str, str], None] | None,
        rules: Rules,
    ) -> None:
        """Spark deletes the old folder before it writes, so a whole new one must exist by then.

        An empty folder beside the draft keeps a second writer out. Spark can delete the two only by
        emptying the folder above them, which stays.
        """
        drafts = f"{self._check_by_reading(rules).prefix}.drafts"
        lock, draft = f"{drafts}/lock", f"{drafts}/new"
        if Folder(self._spark, lock).exists():
            raise ConfigError(
                f"another job is replacing {self.path}, or was killed while it did. If none is "
                f"running, delete {drafts}. If {self.path} is not whole, first move {draft} there"
            )
        if not self.exists():
            save(self.path, "error")
            return
        write_nothing(self._spark, lock, "error")
        try:
            save(draft, "error")
            self._check_by_reading(rules)
        except BaseException:
            write_nothing(self._spark, drafts, "overwrite")
            raise
        try:
            if copy is None:
                save(self.path, "overwrite")
            else:
                copy(draft, self.path)
        except Exception as error:
            raise OSError(
                f"cannot replace {self.path}; the new {self._kind} is whole in {draft}"
            ) from error
        write_nothing(self._spark, drafts, "overwrite")


def write_nothing(spark: SparkSession, path: str, mode: str) -> None:
    """Have Spark make an empty folder, and refuse or empty one that exists, as `mode` says."""
    rows = spark.range(0, numPartitions=1).select("id", sf.lit("").alias("value"))
    # In the dynamic mode it would empty only the partitions that were written, which is none.
    rows.write.mode(mode).option("partitionOverwriteMode", "static").partitionBy("id").text(path)


class _Mounted(LocalFileSystem):
    """Local files, which are moved by Hadoop so that a lone file's checksums go with it."""

    def __init__(self, place: HadoopPath) -> None:
        self._hadoop = HadoopFileSystem(place)

    def move(self, uri: str, target: str) -> None:
        self._hadoop.move(f"file:{uri}", f"file:{target}")


def _check(replacement: Replacement, rules: Rules) -> list[str]:
    replacement.recover()
    replacement.check(rules)
    return []


def _prepare(replacement: Replacement, token: str, rules: Rules) -> list[str]:
    return [*replacement.prepare(rules), replacement.draft(token)]


def _on_worker(step: Step, uri: str, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Run a step, and give its error as a value, since Spark would retry a task that raised."""
    list(batches)
    try:
        outcome = "", step(Replacement(LocalFileSystem(), uri))
    except OSError as error:
        outcome = "OSError", [str(error)]
    except SparknormError as error:
        outcome = type(error).__name__, [str(error)]
    yield pa.RecordBatch.from_pydict({"outcome": [json.dumps(outcome)]})


def _warn(messages: Iterable[str]) -> None:
    for message in messages:
        warnings.warn(message, SparknormWarning, stacklevel=4)
