"""One module as BigDL saved it."""

import re
from typing import Any

from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.formats.bigdl.schema import attributes
from sparknorm.formats.bigdl.storage import Storages

# Releases before 2.0 have no "dllib". Keras-style, quantized and oneDNN layers keep their package.
_PACKAGE = re.compile(r"^com\.intel\.analytics\.bigdl\.(dllib\.)?(nn\.)?")


class SavedModule:
    """A module's message. Indexing by name gives the arguments of its Scala constructor."""

    def __init__(self, message: Any, storages: Storages) -> None:
        self.message = message
        self.kind: str = _PACKAGE.sub("", message.type)
        self.name: str = message.name or self.kind.rpartition(".")[2] + message.name_suffix
        self.attributes = attributes(message)
        self._storages = storages

    def __getitem__(self, key: str) -> Any:
        if self.attributes.get(key) is None:
            raise FormatError(f"it lacks the attribute {key}")
        return self.attributes[key]

    def members(self) -> list["SavedModule"]:
        return [SavedModule(member, self._storages) for member in self.message.members]

    def array(self, key: str) -> Array:
        if not hasattr(self[key], "storage"):
            raise FormatError(f"its {key} is not a tensor")
        return self._storages.array(self[key])

    def parameters(self, count: int) -> list[Array]:
        message = self.message
        older = [getattr(message, key) for key in ("weight", "bias") if message.HasField(key)]
        tensors = message.parameters or older
        if len(tensors) != count:
            raise FormatError(f"it has {len(tensors)} parameters instead of {count}")
        return [self._storages.array(tensor) for tensor in tensors]

    def weight_and_bias(self, has_bias: bool = True) -> tuple[Array, Array | None]:
        weight, *bias = self.parameters(2 if has_bias else 1)
        return weight, bias[0] if bias else None
