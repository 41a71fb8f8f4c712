"""Classifiers, cross-encoders and embedders of text, as their repositories describe them."""

import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.numpy

from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign import PoolTokens, Tokenized
from sparknorm.foreign.text import POOLINGS, TOKEN_INPUTS, parsed_tokenizer
from sparknorm.formats import pytorch
from sparknorm.formats.hub import exporting
from sparknorm.formats.hub.repository import Repository, class_names

_CLASSIFIES = "ForSequenceClassification"
_POOLING_FLAGS = dict(
    zip(
        ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"),
        POOLINGS,
        strict=False,
    ),
    lasttoken="lasttoken",
)
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU)
}
# These number their positions from just after the id of the padding token.
_SKIP_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")
_DEFAULT_LENGTH, _NO_LIMIT = 512, 10**6
_SAMPLE = "It was the first of two sentences, and the other one said even less than it did."


def text_model(
    repository: Repository, pooling: Sequence[str] | None, pairs: bool | None
) -> nn.Module:
    config, steps = repository.settings("config.json"), _steps(repository)
    library = repository.settings("config_sentence_transformers.json")
    if config.get("is_encoder_decoder") and _CLASSIFIES not in str(config.get("architectures")):
        raise FormatError(f"{config.get('model_type')} has a decoder, which is not supported")
    embeds = any(kind == "Pooling" for kind, _ in steps)
    tasks = (_CLASSIFIES, "ForMaskedLM", "ForPreTraining")
    classifies = not embeds and exporting.task_of(config, tasks) == _CLASSIFIES
    prefix = (library.get("prompts") or {}).get(library.get("default_prompt_name"), "")
    names = class_names(config) if classifies else None
    if classifies:
        if pooling:
            raise ConfigError("pooling is for embeddings, but this model is a classifier")
        named = _cross_encoder_activation(config, library)
        pairs = bool(named) or len(names or ()) == 1 if pairs is None else pairs
        squashes = config.get("problem_type") == "multi_label_classification" or (
            pairs and len(names or ()) == 1
        )
        after = _activation(named or ("Sigmoid" if squashes else "Identity"))
    else:
        after = list(_embedding_layers(repository, steps, pooling, bool(prefix)))
    tokenizer, fields = _tokenizer(repository, config)
    examples = [_example(tokenizer, length) for length in (5, 9)]
    core = _core(repository, classifies, fields, examples)
    net = Tokenized(nn.Sequential(core, *after), tokenizer.to_str().encode(), bool(pairs), prefix)
    (shape,) = (kind.shape for kind in net.signature().outputs.values())
    if names and shape != (len(names),):
        raise FormatError(f"it has {len(names)} labels, but gives rows of shape {shape}")
    net.class_names = names if names and names[1:] else None
    return net


def _steps(repository: Repository) -> list[tuple[str, str]]:
    """The kind and the folder of each module of sentence-transformers after its Transformer."""
    steps = []
    for index, entry in enumerate(repository.settings("modules.json")):
        kind = entry["type"].rpartition(".")[2]
        known = ("Pooling", "Dense", "Normalize", "Dropout") if index else ("Transformer",)
        if kind not in known or not entry["type"].startswith("sentence_transformers."):
            raise FormatError(f"the module {entry['type']} in modules.json is not supported")
        if not index and entry["path"]:
            raise FormatError(f"a Transformer in the subfolder {entry['path']} is not supported")
        steps.append((kind, entry["path"]))
    return steps[1:]


def _cross_encoder_activation(config: dict[str, Any], library: dict[str, Any]) -> str | None:
    """Each generation of sentence-transformers has kept it in another place."""
    found: str | None = (
        library.get("activation_fn")
        or config.get("sentence_transformers", {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return found


def _activation(name: str) -> list[nn.Module]:
    if (kind := _ACTIVATIONS.get(name.rpartition(".")[2])) is None:
        raise FormatError(f"the activation {name} is not supported")
    return [] if kind is nn.Identity else [kind()]


def _embedding_layers(
    repository: Repository,
    steps: list[tuple[str, str]],
    pooling: Sequence[str] | None,
    has_prompt: bool,
) -> Iterator[nn.Module]:
    """A bare encoder is pooled by the mean, as sentence-transformers does it."""
    if steps and steps[0][0] != "Pooling":
        raise FormatError(f"{steps[0][0]} before the pooling is not supported")
    if not steps:
        yield PoolTokens(pooling or ["mean"])
    for kind, folder in steps:
        settings = repository.settings(f"{folder}/config.json")
        if kind == "Pooling":
            if not settings:
                raise FormatError(f"it lacks {folder}/config.json, which says how to pool")
            if has_prompt and not settings.get("include_prompt", True):
                raise FormatError("pooling with include_prompt false is not supported")
            yield PoolTokens(pooling or _pooling_modes(settings))
        elif kind == "Normalize":
            yield nn.ClampedNormalize(2, 1e-12)
        elif kind == "Dense":
            yield _dense(repository, folder, settings)
            yield from _activation(settings.get("activation_function", "Tanh"))


def _pooling_modes(settings: dict[str, Any]) -> list[str]:
    flagged = [
        mode for flag, mode in _POOLING_FLAGS.items() if settings.get(f"pooling_mode_{flag}")
    ]
    modes = settings.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(repository: Repository, folder: str, settings: dict[str, Any]) -> nn.Linear:
    if not (path := repository.path(f"{folder}/model.safetensors")).is_file():
        raise FormatError(
            f"{folder} has no model.safetensors, and pickled weights are never opened"
        )
    if settings.get("use_residual"):
        raise FormatError(f"use_residual in {folder} is not supported")
    arrays = safetensors.numpy.load_file(path)
    weight, bias = arrays["linear.weight"], arrays.get("linear.bias")
    outputs, inputs = weight.shape
    return nn.Linear(inputs, outputs, bias is not None, weight_init=weight, bias_init=bias)


def _tokenizer(repository: Repository, config: dict[str, Any]) -> tuple[Any, list[str]]:
    """The tokenizer, set to truncate and not to pad, and what it is meant to give the model."""
    settings = repository.settings("tokenizer_config.json")
    file = repository.path("tokenizer.json")
    if repository.onnx_file is not None and file.is_file():
        definition, fields = file.read_bytes(), list(TOKEN_INPUTS)
    else:
        with exporting.quiet_transformers() as transformers:
            theirs = transformers.AutoTokenizer.from_pretrained(
                repository.folder, trust_remote_code=False, local_files_only=True
            )
            if len(theirs) <= len(theirs.all_special_tokens):
                raise FormatError("it has no tokenizer's vocabulary, and no image processor")
            definition = theirs.backend_tokenizer.to_str().encode()
            fields = theirs.model_input_names
    sentence = repository.settings("sentence_bert_config.json")
    if sentence.get("do_lower_case"):
        parsed = json.loads(definition)
        steps = [{"type": "Lowercase"}, *filter(None, [parsed["normalizer"]])]
        parsed["normalizer"] = {"type": "Sequence", "normalizers": steps}
        definition = json.dumps(parsed).encode()
    tokenizer = parsed_tokenizer(definition)
    tokenizer.no_padding()
    tokenizer.enable_truncation(
        sentence.get("max_seq_length") or _longest(config, settings),
        direction=settings.get("truncation_side", "right"),
    )
    return tokenizer, fields


def _longest(config: dict[str, Any], tokenizer_settings: dict[str, Any]) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if config.get("model_type") in _SKIP_POSITIONS:
        positions -= config.get("pad_token_id", 1) + 1
    limits = (positions, tokenizer_settings.get("model_max_length") or 0)
    return int(min((n for n in limits if 0 < n < _NO_LIMIT), default=_DEFAULT_LENGTH))


def _example(tokenizer: Any, length: int) -> dict[str, Any]:
    """Rows of real tokens, which end as the model expects."""
    ids = tokenizer.encode(_SAMPLE).ids
    body = np.resize(ids[1:-1], (4, length - 2))
    rows = np.pad(body, ((0, 0), (1, 1)), constant_values=(ids[0], ids[-1])).astype(np.int64)
    return {"input_ids": rows, "token_type_ids": 0 * rows, "attention_mask": np.ones_like(rows)}


def _core(
    repository: Repository, classifies: bool, fields: list[str], examples: list[dict[str, Any]]
) -> nn.Module:
    """From tokens to class scores, or to a vector for each token."""
    if repository.onnx_file is not None:
        return _wrapped(repository, classifies, examples)
    model, _ = exporting.torch_model(
        repository, f"AutoModel{_CLASSIFIES}" if classifies else "AutoModel"
    )
    # Nothing is padded, so there is no mask to apply.
    takes = set(inspect.signature(model.forward).parameters) & {*fields} & {"token_type_ids"}
    example = {name: examples[0][name] for name in ["input_ids", *takes]}
    chosen = exporting.giving(model, lambda y: y.logits if classifies else y.last_hidden_state)
    return pytorch.converted(chosen, example, free_axes=[1], splits=False)


def _wrapped(repository: Repository, classifies: bool, examples: list[dict[str, Any]]) -> nn.Module:
    from sparknorm.formats.onnx import reader, surgery, wrapping

    path = repository.onnx_file
    assert path is not None
    model = reader.read_model(path)
    names = [info.name for info in surgery.inputs_of(model.graph)]
    if unknown := set(names) - set(TOKEN_INPUTS):
        raise FormatError(f"{path.name} takes {min(unknown)}, which no tokenizer gives")
    outputs = [info.name for info in model.graph.output]
    if not classifies and outputs[0] == "logits":
        raise FormatError(f"{path.name} gives logits for each token, and no hidden states to pool")
    weights = wrapping.take_weights(model, path)
    batches = [tuple(example[name] for name in names) for example in examples]
    return wrapping.wrapped(model, weights, outputs[:1] if outputs[1:] else None, batches)
