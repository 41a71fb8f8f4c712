"""Classifiers, cross-encoders and embedders of text, as their repositories describe them."""

import inspect
from collections.abc import Iterator, Sequence

import numpy as np

from sparknorm import nn
from sparknorm.arrays import Array
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign import PoolTokens, Tokenized
from sparknorm.foreign.features import FEATURES
from sparknorm.foreign.text import TOKEN_INPUTS
from sparknorm.formats import pytorch
from sparknorm.formats.hub import encoders, exporting
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.sentence_models import SentenceModel, activation
from sparknorm.formats.hub.settings import Settings, class_names
from sparknorm.formats.hub.tokenizing import SAMPLE, Tokenizing, has_chat_template, tokenizing

_CLASSIFIES = "ForSequenceClassification"
_TASKS = (_CLASSIFIES, "ForMaskedLM", "ForPreTraining")
# A setting with one of these in its name is a length at which a model starts to work differently.
_THRESHOLDS = ("window", "local_attention", "attention_chunk", "original_max_position")


def text_model(
    repository: Repository,
    pooling: Sequence[str] | None,
    pairs: bool | None,
    precision: str = "float32",
) -> nn.Module:
    config, sentence = repository.settings("config.json"), SentenceModel.of(repository)
    classifies = not sentence.steps and exporting.task_of(config, _TASKS) == _CLASSIFIES
    if config.get("is_encoder_decoder") and not classifies:
        raise FormatError(f"{config.get('model_type')} has a decoder, which is not supported")
    if classifies and pooling:
        raise ConfigError("pooling is for embeddings, but this model is a classifier")
    sentence.check_transformer(classifies)
    names = class_names(config) if classifies else ()
    after = [] if classifies else list(sentence.layers(pooling))
    if classifies or sentence.is_cross_encoder:
        count = (
            len(names) or [layer for layer in after if type(layer) is nn.Linear][-1].out_features
        )
        pairs, last = _scoring(sentence, config, count, pairs)
        after += last
    # Without modules.json, sentence-transformers applies any template that it finds.
    is_bare = not repository.settings("modules.json")
    if is_bare and (pairs or not classifies) and has_chat_template(repository):
        raise FormatError("its tokenizer has a chat template, which is not supported")
    tokens = tokenizing(
        repository, sentence, encoders.DEFAULTS | config if repository.is_native else config
    )
    if repository.is_native:
        first = None if classifies else after.pop(0)
        modes = first.modes if isinstance(first, PoolTokens) else None
        core = encoders.encoder_layers(
            repository, modes, "token_type_ids" in tokens.inputs, precision
        )
    elif repository.onnx_file is None:
        core = [_exported(repository, classifies, tokens)]
    else:
        core = [_wrapped(repository, classifies, tokens, bool(pairs))]
    definition = tokens.tokenizer.to_str().encode()
    net = Tokenized(nn.Sequential(*core, *after), definition, bool(pairs), sentence.prompt)
    (shape,) = (kind.shape for kind in net.signature().outputs.values())
    if names and shape != (len(names),):
        raise FormatError(f"it has {len(names)} labels, but gives rows of shape {shape}")
    kept = sentence.model.get("truncate_dim")
    if kept and shape and shape[0] and kept < shape[0] and not classifies:
        first_values = nn.Linear(
            shape[0], kept, False, weight_init=np.eye(kept, shape[0], dtype="f4")
        )
        net.net = nn.Sequential(*core, *after, first_values)
    net.class_names = names if len(names) > 1 else None
    if repository.is_native and not (classifies or sentence.is_cross_encoder):
        net.net.name = FEATURES
    return net.freeze()


def _scoring(
    sentence: SentenceModel, config: Settings, count: int, pairs: bool | None
) -> tuple[bool, list[nn.Module]]:
    """Whether a model of `count` scores takes pairs, and the layers that follow its scores."""
    named, problem = sentence.activation_name(config), config.get("problem_type")
    is_cross_encoder = sentence.is_cross_encoder or bool(named)
    ranks = count == 1 and (is_cross_encoder or problem != "regression")
    if pairs is None:
        pairs = is_cross_encoder or (ranks and problem is None)
    if named:
        return pairs, activation(named)
    squashes = problem == "multi_label_classification" or (ranks and pairs)
    return pairs, [nn.Sigmoid()] if squashes else []


def _example(tokens: Tokenizing, length: int) -> dict[str, Array]:
    """Rows of real tokens, which end as the model expects."""
    ids = tokens.tokenizer.encode(SAMPLE).ids
    body = np.resize(ids[1:-1], (4, length - 2))
    rows = np.pad(body, ((0, 0), (1, 1)), constant_values=(ids[0], ids[-1])).astype(np.int64)
    return {"input_ids": rows, "token_type_ids": 0 * rows, "attention_mask": np.ones_like(rows)}


def _exported(repository: Repository, classifies: bool, tokens: Tokenizing) -> nn.Module:
    """From tokens to class scores, or to a vector for each token."""
    model, _ = exporting.torch_model(
        repository, f"AutoModel{_CLASSIFIES}" if classifies else "AutoModel"
    )
    # Nothing is padded, so there is no mask to apply.
    takes = {"token_type_ids"} & {*tokens.inputs} & {*inspect.signature(model.forward).parameters}
    rows = _example(tokens, 5)
    example = {name: rows[name] for name in ["input_ids", *takes]}
    chosen = exporting.giving(model, lambda y: y.logits if classifies else y.last_hidden_state)
    longest = _length_to_check(model.config.to_dict(), tokens.max_length)
    return pytorch.converted(chosen, example, free_axes=[1], splits=False, longest=longest)


def _length_to_check(config: Settings, max_length: int | None) -> int:
    """The model's limit. Attention over a very long one would not fit in memory.

    Then it is a length past every threshold below the limit.
    """
    reached = [length for length in _thresholds(config) if length < (max_length or np.inf)]
    length = max([pytorch.LONGEST_CHECKED, *(length + length // 4 for length in reached)])
    return min(length, max_length or length)


def _thresholds(config: Settings) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _thresholds(value)
        elif any(word in str(key) for word in _THRESHOLDS):
            yield from (length for length in np.ravel(value).tolist() if type(length) is int)


def _wrapped(
    repository: Repository, classifies: bool, tokens: Tokenizing, pairs: bool
) -> nn.Module:
    from sparknorm.formats.onnx import reader, surgery, wrapping

    path = repository.onnx_file
    assert path is not None
    model = reader.read_model(path)
    names = [info.name for info in surgery.inputs_of(model.graph)]
    if unknown := set(names) - set(TOKEN_INPUTS):
        raise FormatError(f"{path.name} takes {min(unknown)}, which no tokenizer gives")
    if pairs and "token_type_ids" in set(names) - set(tokens.inputs):
        raise FormatError(f"{path.name} takes token_type_ids, which model_input_names leaves out")
    outputs = [info.name for info in model.graph.output]
    usual = ["logits"] if classifies else ["last_hidden_state", "token_embeddings"]
    chosen = next((name for name in usual if name in outputs), outputs[0])
    if not classifies and chosen == "logits":
        raise FormatError(f"{path.name} gives logits for each token, and no hidden states to pool")
    weights = wrapping.take_weights(model, path)
    examples = [_example(tokens, length) for length in (5, 9)]
    batches = [tuple(example[name] for name in names) for example in examples]
    return wrapping.wrapped(model, weights, [chosen] if outputs[1:] else None, batches)
