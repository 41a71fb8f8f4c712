"""Opening a saved module without Spark, from its own file or from a saved stage."""

import re
import warnings
from collections.abc import Iterator, Sequence

from sparknorm.core import model_file
from sparknorm.core.module import Module
from sparknorm.errors import FormatError, SparknormWarning
from sparknorm.files import AnyPath, PathLike, located

STAGE_MODULE_FOLDER = "module"


def load(path: PathLike) -> Module:
    """Read a file from `Module.save`, or the module in the folder of a saved stage.

    The folder of a `PipelineModel` or a tuned model will do if its first stage is ours, and no
    other. No code from the file runs and nothing is imported, so define or import layer classes
    of your own first. A URI, such as `hdfs://...`, is opened through the active Spark session.
    """
    if not (path := located(path)).is_dir():
        return model_file.load(path)
    return module_of_stage(only_stage_of_ours(path))


def module_of_stage(stage: AnyPath) -> Module:
    """The module of one saved stage, whose model file lies in chunks in Parquet files."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder = stage / STAGE_MODULE_FOLDER
    chunks: list[tuple[int, bytes]] = []
    for file in folder.iterdir():
        if not file.name.startswith(("_", ".")):
            content = pa.BufferReader(file.read_bytes())
            try:
                table = pq.ParquetFile(content).read(use_threads=False)
                chunks += zip(
                    table["offset"].to_pylist(), table["content"].to_pylist(), strict=True
                )
            except (pa.ArrowException, KeyError, OSError) as error:
                raise FormatError(f"{folder} is damaged: {error}") from error
    joined = b"".join(chunk for _, chunk in sorted(chunks))
    chunks.clear()
    return model_file.from_bytes(joined, stage)


def only_stage_of_ours(path: AnyPath) -> AnyPath:
    stages = list(_stages(path))
    ours = [stage for stage in stages if (stage / STAGE_MODULE_FOLDER).is_dir()]
    if not ours:
        raise FormatError(f"{path} holds no saved sparknorm stage")
    if ours[1:]:
        raise FormatError(f"{path} holds several modules; choose from {', '.join(map(str, ours))}")
    if before := stages[: stages.index(ours[0])]:
        raise FormatError(
            f"{path} runs {_names(before)} before its net, which takes Spark. Use "
            f"PipelineModel.load, or load {ours[0]} for the net alone, and prepare its input"
        )
    if after := stages[1:]:
        message = f"{path} runs {_names(after)} after its net; only the net is loaded"
        warnings.warn(message, SparknormWarning, stacklevel=3)
    return ours[0]


def _stages(folder: AnyPath) -> Iterator[AnyPath]:
    """The folders of all stages in the order in which they run, through nested pipelines."""
    if (folder / "bestModel").is_dir():
        yield from _stages(folder / "bestModel")
    elif (folder / "stages").is_dir():
        # Spark pads each stage's number with zeros, so the names sort into the right order.
        for name in sorted(stage.name for stage in (folder / "stages").iterdir()):
            if re.match(r"\d+_", name):
                yield from _stages(folder / "stages" / name)
    else:
        yield folder


def _names(stages: Sequence[AnyPath]) -> str:
    """The stages' classes, from folder names such as `1_StandardScaler_4463a4b2288c`."""
    return ", ".join(re.sub(r"^\d+_|_[0-9a-f]{12}$", "", stage.name) for stage in stages)
