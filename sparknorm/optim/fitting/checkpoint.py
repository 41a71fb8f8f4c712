"""A fit's weights, optimizer state and position in one file, tied to the fit's configuration."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from sparknorm.arrays import Array
from sparknorm.collective import Collective
from sparknorm.core import tensor_file, tree
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, SparknormError, TrainingError
from sparknorm.files import PathLike, located, write_atomically
from sparknorm.nn.tables.encoder import CodeEncoder, TableEncoder
from sparknorm.optim.fitting.settings import FitSettings, Position

T = TypeVar("T")

FILE_NAME = "checkpoint.safetensors"
_MISMATCH = "is from another configuration"

# The number of workers is not among these, and nor is the length: a fit may be extended.
_DEFINING_SETTINGS = ("optimizer", "criterion", "batch_size", "seed", "patience")


class CheckpointFiles(Protocol):
    """The files of a checkpoint folder, by their paths within it."""

    def read(self, name: str) -> bytes | None:
        """None if there is no such file yet."""

    def write(self, name: str, content: bytes) -> None:
        """After a crash at any moment, `read` gives the old content or the new."""


@dataclasses.dataclass(frozen=True)
class CheckpointFolder:
    """The `CheckpointFiles` of a folder that this process can reach."""

    folder: PathLike

    def read(self, name: str) -> bytes | None:
        path = located(self.folder) / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return path.read_bytes() if path.exists() else None
        except OSError as error:
            raise TrainingError(f"cannot use {path}: {error.strerror}") from error

    def write(self, name: str, content: bytes) -> None:
        path = located(self.folder) / name
        try:
            write_atomically(path, content)
        except OSError as error:
            raise TrainingError(f"cannot write the checkpoint {path}: {error.strerror}") from error


class Checkpoint:
    """Rank 0 reads and writes the file, and hands what it read to the others.

    In a `shared` folder, as under a CrossValidator, each fit has a subfolder that is named after
    its configuration and its data. `files` stands in for a folder that is out of rank 0's reach.
    """

    def __init__(
        self,
        initial: Module,
        settings: FitSettings,
        data: list[int],
        collective: Collective,
        shared: bool = False,
        files: CheckpointFiles | None = None,
    ) -> None:
        self._settings = settings
        self._collective = collective
        self._initial = initial
        self._shared = shared
        spec, arrays, self._classes = tree.flatten(initial)
        self._header: dict[str, Any] = {
            "module": spec,
            "initial_weights": tree.digest("", arrays),
            "settings": dataclasses.replace(settings, checkpoint_dir=None).to_json(),
            "data": data,
        }
        self._folder = settings.checkpoint_dir or ""
        self._files = files or CheckpointFolder(self._folder)
        self._name = FILE_NAME
        self._own_name = f"{tree.digest(tree.canonical(self._header), {})[:16]}/{FILE_NAME}"

    @property
    def _path(self) -> str:
        return f"{self._folder.removesuffix('/')}/{self._name}"

    def save(self, position: Position, arrays: dict[str, Array]) -> None:
        if self._collective.rank:
            return
        header = self._header | {"position": dataclasses.asdict(position)}
        self._files.write(self._name, tensor_file.dump("checkpoint", header, arrays))

    def restore(self, arrays: dict[str, Array], total_steps: Callable[[bool], int]) -> Position:
        """Fill `arrays` from the checkpoint, if there is one, and return its position.

        `total_steps` gives the length of this fit, for either value of `Position.short_rest`.
        """
        position, differences = self._load(arrays, total_steps)
        if self._shared and (position is None or differences):
            self._name = self._own_name
            position, differences = self._load(arrays, total_steps)
        if differences:
            raise ConfigError(
                f"the checkpoint {self._path} {_MISMATCH}: it differs in "
                f"{', '.join(differences)}. Delete it, or choose another folder"
            )
        position = position or Position()
        self._header["total_steps"] = total_steps(position.short_rest)
        return position

    def _load(
        self, arrays: dict[str, Array], total_steps: Callable[[bool], int]
    ) -> tuple[Position | None, list[str]]:
        """The file's position and how its fit differs. If it does not, `arrays` are filled."""
        if (content := self._content()) is None:
            return None, []
        with tensor_file.parsed("checkpoint", content, self._path) as (header, stored):
            position = Position(**{"short_rest": header["format"] == 1} | header["position"])
            total = total_steps(position.short_rest)
            differences = self._differences(header, stored, position, total)
            for name, array in () if differences else arrays.items():
                array[...] = stored[name]
        return position, differences

    def _content(self) -> bytes | None:
        message = b""
        if self._collective.rank == 0 and (content := self._files.read(self._name)) is not None:
            message = b"+" + content  # A first byte tells an empty file from none.
        received = self._collective.all_gather(np.frombuffer(message, np.uint8))[0]
        return received[1:].tobytes() if len(received) else None

    def _differences(
        self, header: dict[str, Any], stored: dict[str, Array], position: Position, total: int
    ) -> list[str]:
        # Compared as objects, so that fields added since the file was written take their defaults.
        theirs, mine = FitSettings.parse(header["settings"]), self._settings
        same = {name: getattr(theirs, name) == getattr(mine, name) for name in _DEFINING_SETTINGS}
        module = _stored_module(header, stored, self._classes)
        same["the layers"] = _structure(module) == _structure(self._initial)
        same["the initial weights (see sparknorm.seed)"] = (
            header["initial_weights"] == self._header["initial_weights"]
        )
        same["the data"] = header["data"] == self._header["data"]
        schedule = mine.optimizer.schedule
        same["the number of steps, which the epochs set and a schedule may span"] = (
            header["total_steps"] == total
            if schedule and schedule.spans_the_fit
            else position.step <= total
        )
        return [name for name, equal in same.items() if not equal]


def net_in_earlier_format(folder: str | None) -> Module | None:
    """The net in the folder's checkpoint, if that has format 1 or 2 and can be read from here.

    Such a fit goes on by the rules with which it began.
    """
    try:
        content = b"" if folder is None else (located(folder) / FILE_NAME).read_bytes()
        with tensor_file.parsed("checkpoint", content, folder) as (header, stored):
            return _stored_module(header, stored, None) if header["format"] <= 2 else None
    except (SparknormError, OSError):
        return None  # There is none, or the fit will say what is wrong with it.


def encoder_like(stored: Module, encoder: TableEncoder, columns: set[str]) -> CodeEncoder | None:
    """The encoder in a checkpoint's net, if it began as `encoder` does, on these columns."""
    choices = operator.attrgetter("treatments", "bins", "dim", "min_count", "max_categories")
    for layer in stored.modules().values():
        if isinstance(layer, CodeEncoder) and choices(layer) == choices(encoder):
            seen = {coding.column for coding in layer.codings} | set(layer.left_out)
            return layer if seen == columns else None
    return None


def _stored_module(
    header: dict[str, Any], stored: dict[str, Array], classes: tree.Classes | None
) -> Module:
    weights = {k.removeprefix("module/"): v for k, v in stored.items() if k.startswith("module/")}
    module: Module = tree.unflatten(header["module"], weights, classes)
    return module


def or_as_stored(fit_stand_in: Callable[[], T], fit_whole: Callable[[], T]) -> T:
    """Fit what stands in for a net, unless the checkpoint turns out to be of the whole net.

    A fit that began in format 1 has no trunk set aside and no Vectors kept sparse.
    """
    try:
        return fit_stand_in()
    except ConfigError as mismatch:
        # From an executor only the class and the message of an error arrive.
        if _MISMATCH not in str(mismatch):
            raise
        try:
            return fit_whole()
        except ConfigError:
            raise mismatch from None


def _structure(module: Module) -> tuple[object, ...]:
    frozen = [member.frozen for member in module.modules().values()]
    return tree.flatten(module, modes=False).spec, frozen
