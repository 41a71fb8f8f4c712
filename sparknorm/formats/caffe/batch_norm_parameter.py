"""The settings of a BatchNorm layer, with MyCaffe's additions."""

import dataclasses
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self

from google.protobuf.message import DecodeError
from google.protobuf.wrappers_pb2 import StringValue

from sparknorm import nn
from sparknorm.core import checks
from sparknorm.core.records import Record, setting
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats.caffe import prototxt
from sparknorm.formats.caffe.fillers import FillerParameter, changed_fields, read_filler
from sparknorm.formats.caffe.message import Message, Word, enum, flag, number, refuse_unread

_ENGINES = ("DEFAULT", "CAFFE", "CUDNN")
_FILLERS = ("scale_filler", "bias_filler")
# A protobuf string is this tag, a varint length and UTF-8: MyCaffe's form, but for the tag.
_STRING_TAG = b"\n"


def _filler(value: object) -> FillerParameter:
    if not isinstance(value, FillerParameter):
        raise checks.ExpectedError("a FillerParameter")
    return value


def complement(share: float) -> float:
    """1 - share in decimal, so that 0.999 becomes 0.001 and back."""
    return float(1 - Decimal(repr(share)))


@dataclass(frozen=True)
class BatchNormParameter(Record):
    """A `batch_norm_param` block. It is immutable, and compares and hashes by value.

    Attributes:
        use_global_stats: None follows the phase. True always uses the stored statistics.
        moving_average_fraction: The weight of the old statistics: 1 - `nn.BatchNorm`'s momentum.
        scale_bias: Learn a scale and a bias, which start from the two fillers.
        engine: "DEFAULT", "CAFFE" or "CUDNN". The reference engine, "CAFFE", keeps
            bias-corrected sums and ignores `scale_bias`.
    """

    use_global_stats: bool | None = setting(checks.optional(checks.flag), None)
    moving_average_fraction: float = setting(checks.number(0, 1), 0.999)
    eps: float = setting(checks.number(0), 1e-5)
    scale_bias: bool = setting(checks.flag, False)
    scale_filler: FillerParameter = setting(_filler, FillerParameter(value=1.0))
    bias_filler: FillerParameter = setting(_filler, FillerParameter())
    engine: str = setting(checks.one_of(*_ENGINES), "DEFAULT")

    @property
    def uses_cudnn(self) -> bool:
        """Whether MyCaffe would use cuDNN, as it does by default."""
        return self.engine != "CAFFE"

    @property
    def reference_engine_reason(self) -> str | None:
        """Why MyCaffe would use its reference engine, or None if it would not."""
        return None if self.uses_cudnn else "the engine is set to CAFFE"

    def copy(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return dataclasses.replace(self, **changes)

    def to_text(self) -> str:
        """The fields that differ from their defaults. Fillers are written only with scale_bias."""
        return prototxt.to_text(self.prototxt_fields())

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Read bare fields, or one `batch_norm_param` or `layer_param` block of them."""
        root = block = prototxt.parse(text)
        for wrapper in ("batch_norm_param", "layer_param"):
            if root.entries.keys() == {wrapper}:
                block = root.child(wrapper)
        parameter = cls.from_message(block)
        refuse_unread([root])
        return parameter

    def to_bytes(self) -> bytes:
        """MyCaffe's binary form: a varint length, then a `layer_param` block in UTF-8."""
        text = prototxt.to_text({"layer_param": self.prototxt_fields()})
        return StringValue(value=text).SerializeToString().removeprefix(_STRING_TAG)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Read what `to_bytes` writes."""
        framed = _STRING_TAG + content
        try:
            text = StringValue.FromString(framed).value
        except DecodeError:
            text = ""
        if StringValue(value=text).SerializeToString() != framed:
            raise FormatError("not a BatchNormParameter: expected a length and that much UTF-8")
        return cls.from_text(text)

    def to_module(self, num_features: int, *, name: str | None = None) -> nn.BatchNorm:
        """A fresh layer with these settings.

        Its average is bias-corrected with engine "CAFFE", and also where neither `engine` nor
        `scale_bias` is set, since BVLC Caffe has only that kind.
        """
        affine = self.scale_bias and self.uses_cudnn
        starts = [
            filler.to_initializer() or filler.fill((num_features,))
            if affine and filler != getattr(BatchNormParameter, key)
            else None
            for key, filler in zip(_FILLERS, (self.scale_filler, self.bias_filler), strict=True)
        ]
        return nn.BatchNorm(
            num_features,
            self.eps,
            complement(self.moving_average_fraction),
            affine,
            self.use_global_stats,
            weight_init=starts[0],
            bias_init=starts[1],
            bias_corrected=not affine and self.engine != "CUDNN",
            name=name,
        )

    @classmethod
    def from_module(cls, module: nn.BatchNorm) -> Self:
        """The settings of a layer. Its arrays, axis and fused ReLU have no field here."""
        starts = zip(_FILLERS, (module.weight_init, module.bias_init), strict=True)
        fillers: dict[str, Any] = {
            key: FillerParameter.from_initializer(s) for key, s in starts if s
        }
        return cls(
            module.use_global_stats,
            complement(module.momentum),
            module.eps,
            module.affine,
            engine="DEFAULT" if module.affine or module.bias_corrected else "CUDNN",
            **fillers,
        )

    def prototxt_fields(self) -> dict[str, Any]:
        """The fields that differ from their defaults, as a prototxt spells them."""
        fields = changed_fields(self)
        for key in fields.keys() & _FILLERS:
            fields[key] = fields[key].prototxt_fields() if self.scale_bias else None
        if "engine" in fields:
            fields["engine"] = Word(self.engine)
        return fields

    @classmethod
    def from_message(cls, block: Message) -> Self:
        """Read the fields of a parsed `batch_norm_param` block."""
        try:
            return cls(
                block.get("use_global_stats", flag, None),
                block.get("moving_average_fraction", number, cls.moving_average_fraction),
                block.get("eps", number, cls.eps),
                block.get("scale_bias", flag, False),
                read_filler(block, "scale_filler", 1.0),
                read_filler(block, "bias_filler"),
                block.get("engine", enum(*_ENGINES), "DEFAULT"),
            )
        except ConfigError as error:
            raise block.error(str(error)) from None
