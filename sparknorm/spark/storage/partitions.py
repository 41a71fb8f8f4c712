"""The folders of a partitioned table, which are written as in "/year=2024/month=1"."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from sparknorm.remote_paths import FileSystem

# The file in a partition that says what it was made from. Readers pass over it.
STAMP = "_made_from"
# The value that stands for null in a folder's name.
NULL = "__HIVE_DEFAULT_PARTITION__"

# The column, in lower case, and the value of each of a partition's folders.
Key = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Partitioning:
    """How a table is split into folders.

    Args:
        replaces_some: Whether the partitions that are not written stay as they are.
        stamps: The text of the `STAMP` of each partition. One without rows is written as empty.
    """

    columns: tuple[str, ...] = ()
    replaces_some: bool = False
    stamps: Mapping[str, str] = field(default_factory=dict)

    def fits(self, partition: str) -> bool:
        return [name for name, _ in key_of(partition)] == [name.lower() for name in self.columns]


UNPARTITIONED = Partitioning()


def key_of(partition: str) -> Key:
    """What Spark reads from these folders. Tools differ in the characters that they escape."""
    pairs = (folder.partition("=") for folder in partition.split("/")[1:])
    return tuple((_unescaped(name).lower(), _unescaped(value)) for name, _, value in pairs)


def _unescaped(text: str) -> str:
    return re.sub("%([0-9a-fA-F]{2})", lambda code: chr(int(code[1], 16)), text)


def finish_draft(
    system: FileSystem, draft: str, stamps: Mapping[str, str], existing: Iterable[str]
) -> None:
    """Add the stamps, and spell each folder as the `existing` partitions or else the stamps do."""
    spelt = {key_of(folder): folder for path in [*stamps, *existing] for folder in _chain(path)}

    def respell(parent: str) -> None:
        for name in (name for name in system.names(draft + parent) if "=" in name):
            folder = f"{parent}/{spelt.get(key_of(f'{parent}/{name}'), name).rpartition('/')[2]}"
            if folder != f"{parent}/{name}":
                system.move(f"{draft}{parent}/{name}", draft + folder)
            respell(folder)

    if spelt:
        respell("")
    for partition, stamp in stamps.items():
        names = (spelt[key_of(folder)].rpartition("/")[2] for folder in _chain(partition))
        system.write("/".join([draft, *names, STAMP]), stamp.encode())


def _chain(partition: str) -> Iterable[str]:
    """The folders that lead to a partition, and then itself."""
    return accumulate(f"/{name}" for name in partition.split("/")[1:])
