"""A model's folder: fetching it, reading its settings, and keeping what was made from it."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import sparknorm
from sparknorm.core import model_file
from sparknorm.core.module import Module
from sparknorm.errors import FormatError, SparknormWarning
from sparknorm.files import AnyPath, is_remote, located, write_atomically
from sparknorm.foreign.base import imported
from sparknorm.foreign.sessions import one_line

_ONNX_FILES = ("onnx/model.onnx", "model.onnx")
_SETTINGS = (
    *("*.json", "*vocab*.txt", "merges.txt", "*.model", "chat_template.jinja"),
    "*_Dense/model.safetensors",
)
_WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors")
# Part of the key of a cached export. Raise it whenever the same files would give another model.
_EXPORT_VERSION = 3


@dataclass(frozen=True)
class Repository:
    """A model is built natively from its weights, or else from `onnx_file`, or else exported."""

    folder: Path
    onnx_file: Path | None = None
    is_native: bool = False

    @classmethod
    def of(
        cls, name: str, revision: str | None, file: str | None, can_build: Callable[[Any], bool]
    ) -> "Repository":
        """Fetch no more than is needed. `can_build` tells from config.json if it may be native."""
        folder = Path(name if is_remote(name) else str(located(name))).expanduser()
        is_local = not is_remote(name) and folder.is_dir()
        if not is_local:
            folder = _fetched(name, revision, list(_SETTINGS))

        def fetch(*patterns: str) -> None:
            if not is_local:
                # A snapshot's folder is named by its commit, whereas a branch may have moved on.
                _fetched(name, folder.name, list(patterns))

        def has_weights() -> bool:
            fetch(*_WEIGHTS)
            return any(any(folder.glob(pattern)) for pattern in _WEIGHTS)

        if not (folder / "config.json").is_file():
            raise FormatError("it has no config.json, so it is no model of transformers or timm")
        if (folder / "adapter_config.json").is_file():
            raise FormatError("the adapter in adapter_config.json is not supported; merge it first")
        if file is None and can_build(cls(folder).settings("config.json")) and has_weights():
            return cls(folder, is_native=True)
        choices = _ONNX_FILES if file is None else (file,)
        fetch(*(f"{choice}*" for choice in choices))
        if found := [folder / choice for choice in choices if (folder / choice).is_file()]:
            return cls(folder, found[0])
        if file is not None:
            raise FormatError(f"it has no file {file}")
        if not has_weights():
            raise FormatError(
                "it has neither model.safetensors nor model.onnx. Pickled weights, such as "
                "pytorch_model.bin, are never opened"
            )
        return cls(folder)

    def path(self, name: str) -> Path:
        """A file that the repository's own settings name."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise FormatError(f"{name} lies outside the model's folder")
        return self.folder / name

    def settings(self, name: str) -> Any:
        """The content of a JSON file, or an empty dict where there is no such file."""
        if not (path := self.path(name)).is_file():
            return {}
        try:
            return json.loads(path.read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise FormatError(f"{name} is not JSON: {error}") from None

    def cached(self, options: object, export: Callable[[], Module]) -> Module:
        """What `export` gave before for these files and options, or else what it gives now."""
        hub = imported("huggingface_hub", "pretrained", "a pretrained model")
        patterns = (*_SETTINGS, *_WEIGHTS, "*/*.json", "*/model.safetensors")
        files = sorted(
            {path.resolve() for pattern in patterns for path in self.folder.glob(pattern)}
        )
        state = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
        identity = repr((sparknorm.__version__, _EXPORT_VERSION, options, state))
        key = hashlib.sha256(identity.encode()).hexdigest()
        path = Path(hub.constants.HF_ASSETS_CACHE, "sparknorm", f"{key[:32]}.safetensors")
        with suppress(OSError, FormatError):
            return model_file.load(path)
        net = export()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            net.save(path)
        except OSError as error:
            message = f"the export cannot be kept, so it will be made again next time: {error}"
            warnings.warn(message, SparknormWarning, stacklevel=4)
        return net


def _fetched(name: str, revision: str | None, patterns: list[str]) -> Path:
    hub = imported("huggingface_hub", "pretrained", "a pretrained model")
    if is_remote(name):
        key = hashlib.sha256(name.encode()).hexdigest()[:32]
        return _copied(
            located(name), Path(hub.constants.HF_ASSETS_CACHE, "sparknorm", key), patterns
        )
    download = partial(hub.snapshot_download, name, revision=revision, allow_patterns=patterns)
    try:
        with suppress(hub.errors.LocalEntryNotFoundError):
            download(local_files_only=True)
            download = partial(download, tqdm_class=_without_bars(hub.utils.tqdm))
        folder = Path(download())
        # Offline, a snapshot is only checked for missing files if the list of them is cached too.
        hub.get_cached_repo_tree(name, revision=folder.name)
    except hub.errors.CachedRepoTreeNotFoundError as error:
        raise FormatError(
            "the hub cannot be reached, and the cached snapshot may lack files such as "
            "modules.json; load it once with a connection"
        ) from error
    except Exception as error:  # Its errors derive from those of whichever HTTP client it uses.
        raise FormatError(
            f"there is no such folder, and the hub does not give it: {one_line(error):.200}"
        ) from error
    return folder


def _without_bars(tqdm: type) -> type:
    """A class of progress bar that shows nothing, for a model that is cached already."""

    class Silent(tqdm):  # type: ignore[misc]
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"disable": True})

    return Silent


def _copied(source: AnyPath, copy: Path, patterns: list[str]) -> Path:
    """Bring the matching files of `copy` up to date. An unchanged one keeps its time."""
    wanted = {name for name in _names_below(source) if any(fnmatch(name, p) for p in patterns)}
    copy.mkdir(parents=True, exist_ok=True)
    for name in _names_below(copy):
        if name not in wanted and any(fnmatch(name, pattern) for pattern in patterns):
            (copy / name).unlink()
    for name in wanted:
        content, target = (source / name).read_bytes(), copy / name
        if not (target.is_file() and target.read_bytes() == content):
            target.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(target, content)
    return copy


def _names_below(folder: AnyPath) -> Iterator[str]:
    for name in [member.name for member in folder.iterdir() if not member.name.startswith(".")]:
        if (member := folder / name).is_dir():
            yield from (f"{name}/{inner}" for inner in _names_below(member))
        else:
            yield name
