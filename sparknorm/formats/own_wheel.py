"""The running sparknorm as a wheel, so that a stored model installs without a package index."""

import base64
import hashlib
import zipfile
from collections.abc import Iterator
from importlib import metadata, resources
from importlib.resources.abc import Traversable
from pathlib import Path

import sparknorm

_TAG = "py3-none-any"


def write_wheel(folder: Path) -> Path:
    """Pack the installed files, since an installed package has no project to build from."""
    release = f"sparknorm-{sparknorm.__version__}"
    info = f"{release}.dist-info"
    contents = dict(_files(resources.files(sparknorm), "sparknorm"))
    contents[f"{info}/METADATA"] = "".join(f"{line}\n" for line in _description()).encode()
    contents[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {_TAG}\n".encode()
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in contents.items()]
    contents[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    path = folder / f"{release}-{_TAG}.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return path


def _files(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_file():
            yield f"{path}/{entry.name}", entry.read_bytes()
        elif entry.name != "__pycache__":
            yield from _files(entry, f"{path}/{entry.name}")


def _description() -> Iterator[str]:
    yield from ("Metadata-Version: 2.1", "Name: sparknorm", f"Version: {sparknorm.__version__}")
    installed = metadata.metadata("sparknorm")
    for key in ("Requires-Python", "Requires-Dist", "Provides-Extra"):
        yield from (f"{key}: {value}" for value in installed.get_all(key, []))


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
