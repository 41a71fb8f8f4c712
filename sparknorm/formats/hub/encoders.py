"""Building BERT and its relatives from their safetensors, as ordinary layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import safetensors

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import FormatError
from sparknorm.foreign import int8
from sparknorm.formats.hub.exporting import NOT_EXPORTED
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.settings import Known, Settings, unknown_keys
from sparknorm.nn.transformers.encoder import BUCKETS

_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_pytorch_tanh"], "gelu_tanh"),
    "relu": "relu",
}
# With another value for one of these keys, a model is not the plain encoder.
_PLAIN: Known = {
    **dict.fromkeys([*NOT_EXPORTED, "pruned_heads", "per_layer_config"], ()),
    **dict.fromkeys(["is_decoder", "add_cross_attention", "is_causal"], (False,)),
    **dict.fromkeys(["hidden_act", "activation"], _ACTIVATIONS),
    "position_embedding_type": ["absolute"],
    "relative_attention_num_buckets": [BUCKETS],
}
# What transformers assumes for a key that config.json leaves out.
DEFAULTS: Settings = {
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "max_position_embeddings": 512,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "layer_norm_eps": 1e-12,
    "pad_token_id": 1,
}
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_BERT_BLOCK = (
    *("attention.self.query", "attention.self.key", "attention.self.value"),
    *("attention.output.dense", "attention.output.LayerNorm"),
    *("intermediate.dense", "output.dense", "output.LayerNorm"),
)


@dataclass(frozen=True)
class _Family:
    """The names of a family's weights, and how it differs from BERT.

    Args:
        block: Of the query, key, value, projection, first norm, both layers and second norm.
        head: A classifier's two layers, with `head_activation` between them.
        keys: The family's own key in config.json for each of BERT's, if it has others.
        fixed: Settings that it does not read from config.json.
    """

    prefix: str
    blocks: str = "encoder.layer"
    block: tuple[str, ...] = _BERT_BLOCK
    head: tuple[str, str] = ("classifier.dense", "classifier.out_proj")
    head_activation: type[nn.Module] = nn.Tanh
    has_types: bool = True
    skips_positions: bool = True
    has_relative_bias: bool = False
    keys: Mapping[str, str] = field(default_factory=dict)
    fixed: Settings = field(default_factory=dict)


_FAMILIES = {
    "bert": _Family("bert", head=("pooler.dense", "classifier"), skips_positions=False),
    "roberta": _Family("roberta"),
    "xlm-roberta": _Family("roberta"),
    "mpnet": _Family(
        "mpnet",
        block=(*(f"attention.attn.{x}" for x in "qkvo"), "attention.LayerNorm", *_BERT_BLOCK[5:]),
        has_types=False,
        has_relative_bias=True,
        fixed={"pad_token_id": 1},
    ),
    "distilbert": _Family(
        "distilbert",
        blocks="transformer.layer",
        block=(
            *(f"attention.{x}_lin" for x in ("q", "k", "v", "out")),
            *("sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
        ),
        head=("pre_classifier", "classifier"),
        head_activation=nn.ReLU,
        has_types=False,
        skips_positions=False,
        keys={
            "num_attention_heads": "n_heads",
            "num_hidden_layers": "n_layers",
            "hidden_act": "activation",
            "hidden_dropout_prob": "dropout",
        },
        fixed={"layer_norm_eps": 1e-12},
    ),
}


def obstacle(config: Settings) -> str | None:
    """The setting for which a model must be wrapped, or None if it can be built here."""
    given = {key: config[key] for key in _PLAIN if key in config}
    keys = unknown_keys(given, _PLAIN) if config.get("model_type") in _FAMILIES else ["model_type"]
    return f"{keys[0]} = {config.get(keys[0])!r:.80}" if keys else None


def encoder_layers(
    repository: Repository, pooling: Sequence[str] | None, takes_types: bool, precision: str
) -> list[nn.Module]:
    """The encoder with this pooling, or without one the encoder and its classifier."""
    config = repository.settings("config.json")
    family = _FAMILIES[config["model_type"]]
    weights, settings = Weights(repository, family.prefix), _settings(config, family)
    blocks = [_block(weights, family, settings, i) for i in range(settings["num_hidden_layers"])]
    for block in blocks if precision == "int8" else ():
        int8.quantize(block)
    encoder = nn.TransformerEncoder(
        weights.embedding("word"),
        weights.embedding("position"),
        blocks,
        weights.embedding("token_type") if family.has_types else None,
        takes_types and family.has_types,
        pooling or ["cls"],
        settings["pad_token_id"] if family.skips_positions else None,
        weights.take("encoder.relative_attention_bias.weight")
        if family.has_relative_bias
        else None,
        settings["hidden_dropout_prob"],
    )
    weights.fill(encoder.norm, "embeddings.LayerNorm")
    if pooling:
        return [encoder]
    first, second = map(weights.linear, family.head)
    return [encoder, first, family.head_activation(), second]


def _settings(config: Settings, family: _Family) -> Settings:
    """The settings under the keys of BERT."""
    defaults = DEFAULTS | ({"num_hidden_layers": 6} if family.prefix == "distilbert" else {})
    own = {key: config.get(family.keys.get(key, key), value) for key, value in defaults.items()}
    # transformers reads these two under BERT's keys too, and prefers them.
    shared = {k: config[k] for k in ("num_attention_heads", "num_hidden_layers") if k in config}
    return own | shared | family.fixed


def _block(weights: "Weights", family: _Family, settings: Settings, index: int) -> nn.EncoderBlock:
    names = [f"{family.blocks}.{index}.{name}" for name in family.block]
    hidden, width = weights.shape(f"{names[5]}.weight")
    block = nn.EncoderBlock(
        width,
        settings["num_attention_heads"],
        hidden,
        _ACTIVATIONS[settings["hidden_act"]],
        settings["hidden_dropout_prob"],
        settings["layer_norm_eps"],
        weight_init=0,
    )
    weights.fill(block.attention.qkv, *names[:3])
    layers = block.attention.projection, block.attention_norm, block.expand, block.contract
    for layer, name in zip((*layers, block.norm), names[3:], strict=True):
        weights.fill(layer, name)
    return block


class Weights:
    """A repository's tensors, by their names in the bare model. Each can be taken once."""

    def __init__(self, repository: Repository, prefix: str, folder: str = "") -> None:
        files = [str(Path(folder, "model.safetensors"))]
        if not repository.path(files[0]).is_file():
            files = sorted({*repository.settings(f"{files[0]}.index.json")["weight_map"].values()})
        self._tensors: dict[str, Settings] = {}
        for file in files:
            try:
                content = repository.path(file).read_bytes()
                tensors = safetensors.deserialize(content)  # type: ignore[no-untyped-call]
            except (OSError, safetensors.SafetensorError) as error:
                raise FormatError(f"{file} cannot be read: {error}") from None
            for name, tensor in tensors:
                name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
                self._tensors[name.removeprefix(f"{prefix}.")] = tensor

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> list[int]:
        if name not in self._tensors:
            raise FormatError(f"its weights lack {name}, which would be random")
        return list(self._tensors[name]["shape"])

    def take(self, name: str) -> Array:
        shape, tensor = self.shape(name), self._tensors.pop(name)
        if tensor["dtype"] not in _FLOATS:
            raise FormatError(f"{name} holds {tensor['dtype']}, which is not supported")
        values = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]]).reshape(shape)
        if tensor["dtype"] == "BF16":  # The upper half of a float32.
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float32, copy=False)

    def fill(self, layer: nn.Module, *names: str) -> None:
        """Set a layer's weight and bias to those of these layers, one after another."""
        for part in ("weight", "bias"):
            targets = np.split(getattr(layer, part), len(names))
            for name, target in zip((f"{name}.{part}" for name in names), targets, strict=True):
                if (values := self.take(name)).shape != target.shape:
                    raise FormatError(f"{name} has shape {values.shape}, and not {target.shape}")
                target[...] = values

    def embedding(self, kind: str) -> nn.Embedding:
        table = self.take(f"embeddings.{kind}_embeddings.weight")
        return nn.Embedding(table.shape[0], table.shape[1], weight_init=table)

    def linear(self, name: str, has_bias: bool = True) -> nn.Linear:
        weight, bias = self.take(f"{name}.weight"), self.take(f"{name}.bias") if has_bias else None
        return nn.Linear(weight.shape[1], len(weight), has_bias, weight_init=weight, bias_init=bias)
