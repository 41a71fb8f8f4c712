"""Opening a saved module without Spark, from its own file or from a saved stage."""

from pathlib import Path

from sparknorm.core import module as modules
from sparknorm.errors import FormatError
from sparknorm.files import PathLike

STAGE_MODULE_FOLDER = "module"


def load(path: PathLike) -> modules.Module:
    """Read a file from `Module.save`, or the module in the folder of a saved stage.

    The folder of a `PipelineModel` will do if just one of its stages is ours. No code from the
    file runs and nothing is imported, so define or import layer classes of your own first.
    """
    if not Path(path).is_dir():
        return modules.load(path)
    import pyarrow as pa
    import pyarrow.parquet as pq

    found = [
        folder
        for pattern in ("", "stages/*/", "bestModel/", "bestModel/stages/*/")
        for folder in sorted(Path(path).glob(pattern + STAGE_MODULE_FOLDER))
    ]
    if len(found) != 1:
        stages = ", ".join(str(folder.parent) for folder in found)
        raise FormatError(
            f"{path} holds "
            + (f"several modules; choose from {stages}" if found else "no saved sparknorm stage")
        )
    try:
        chunks = pq.read_table(found[0]).sort_by("offset").column("content").to_pylist()
    except (pa.ArrowException, KeyError, OSError) as error:
        raise FormatError(f"{found[0]} is damaged: {error}") from error
    return modules.from_bytes(b"".join(chunks), path)
