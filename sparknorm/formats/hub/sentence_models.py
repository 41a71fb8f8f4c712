"""What the files of sentence-transformers add to a model of transformers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sparknorm import nn
from sparknorm.errors import FormatError
from sparknorm.foreign import PoolTokens
from sparknorm.formats.hub.encoders import Weights
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.settings import ANY, Known, Settings, any_value, refuse_unknown

_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILES = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# In the order in which the results of several are joined.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, type[nn.Module]] = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.Sigmoid, nn.ReLU, nn.GELU)
}

_MODEL_KEYS: Known = {
    "model_type": ["SentenceTransformer", "CrossEncoder"],
    **any_value("prompts", "default_prompt_name", "truncate_dim", "activation_fn"),
    **any_value("__version__", "requirements", "similarity_fn_name", "keep_in_fp32_modules"),
}
# The Transformer's arguments for transformers, under their new and old names.
_LOADING: Known = any_value("trust_remote_code", "dtype", "torch_dtype", "attn_implementation")
_TOKENIZER: Known = any_value("trust_remote_code", "model_max_length", "padding_side")
_ARGUMENTS: dict[str, Known] = {
    **dict.fromkeys(["model_kwargs", "model_args", "config_kwargs", "config_args"], _LOADING),
    **dict.fromkeys(["processor_kwargs", "tokenizer_args"], _TOKENIZER),
    "processing_kwargs": {"text": ANY},
}
_TEXT_PROCESSING: Known = {
    "max_length": ANY,
    "truncation": [True, "longest_first"],
    "padding": [True, "longest"],
}
_TRANSFORMER_KEYS: Known = {
    **any_value("max_seq_length", "do_lower_case", "unpad_inputs", *_ARGUMENTS),
    # These two only apply in `encode_query` and `encode_document`.
    **any_value("query_length", "document_length"),
}
_VECTOR = "sentence_embedding"
_MODULE_KEYS: dict[str, Known] = {
    "Pooling": {
        **any_value("pooling_mode", *_POOLING_FLAGS, "include_prompt"),
        **any_value("embedding_dimension", "word_embedding_dimension"),
    },
    "Dense": {
        **any_value("in_features", "out_features", "bias", "activation_function"),
        "use_residual": [False],
        "module_input_name": [_VECTOR],
        "module_output_name": [_VECTOR],
    },
    "Normalize": {"module_input_name": [_VECTOR], "module_output_name": [_VECTOR]},
    "Dropout": any_value("dropout"),
}


@dataclass(frozen=True)
class SentenceModel:
    """A repository's settings of sentence-transformers. They are empty where it has none.

    Args:
        steps: The kind and the folder of each module after the Transformer.
        model: The settings of the whole model.
        transformer: The settings of its first module, which come from `transformer_file`.
    """

    repository: Repository
    steps: list[tuple[str, str]]
    model: Settings
    transformer: Settings
    transformer_file: str

    @classmethod
    def of(cls, repository: Repository) -> "SentenceModel":
        file = next(filter(repository.settings, _TRANSFORMER_FILES), _TRANSFORMER_FILES[0])
        for name in (_MODEL_FILE, file, "1_Pooling/config.json"):
            if repository.settings(name) and not repository.settings("modules.json"):
                raise FormatError(f"it has {name}, but lacks modules.json, which lists its layers")
        model = repository.settings(_MODEL_FILE)
        refuse_unknown(model, _MODEL_KEYS, _MODEL_FILE)
        return cls(repository, _steps(repository), model, repository.settings(file), file)

    @property
    def is_cross_encoder(self) -> bool:
        return self.model.get("model_type") == "CrossEncoder"

    @property
    def prompt(self) -> str:
        name, prompts = self.model.get("default_prompt_name"), self.model.get("prompts") or {}
        if name not in (None, "query", "document", *prompts):
            raise FormatError(f"default_prompt_name = {name!r} in {_MODEL_FILE} names no prompt")
        return prompts.get(name) or ""

    @property
    def max_length(self) -> int | None:
        """The number of tokens at which to truncate, if these settings give one."""
        settings = self.transformer
        processing = (settings.get("processing_kwargs") or {}).get("text") or {}
        tokenizer = settings.get("tokenizer_args", settings.get("processor_kwargs")) or {}
        length: int | None = (
            processing.get("max_length")
            or tokenizer.get("model_max_length")
            or settings.get("max_seq_length")
        )
        return length

    def check_transformer(self, classifies: bool) -> None:
        """Refuse a Transformer that does more than give the scores or vectors of plain tokens."""
        settings, file = self.transformer, self.transformer_file
        task, output, name = (
            ("sequence-classification", "logits", "scores")
            if classifies
            else ("feature-extraction", "last_hidden_state", "token_embeddings")
        )
        modalities = settings.get("modality_config") or {}
        if "message" in modalities:
            raise FormatError(f"the chat template that {file} asks for is not supported")
        plain: Known = {
            "transformer_task": [task],
            "modality_config": [{"text": {"method": "forward", "method_output_name": output}}],
            "module_output_name": [name],
        }
        refuse_unknown(settings, {**_TRANSFORMER_KEYS, **plain}, file)
        for key, known in _ARGUMENTS.items():
            refuse_unknown(settings.get(key) or {}, known, f"{key} of {file}")
        processing = (settings.get("processing_kwargs") or {}).get("text") or {}
        refuse_unknown(processing, _TEXT_PROCESSING, f"processing_kwargs of {file}")

    def layers(self, pooling: Sequence[str] | None) -> Iterator[nn.Module]:
        """What follows the vectors of the tokens. A bare encoder is pooled by the mean."""
        kinds = [kind for kind, _ in self.steps]
        if kinds and kinds[0] != "Pooling":
            raise FormatError(f"{kinds[0]} before the pooling is not supported")
        if self.is_cross_encoder and kinds[-1:] != ["Dense"]:
            raise FormatError("a cross-encoder must end in a classifier or in a Dense module")
        if not kinds:
            yield PoolTokens(pooling or ["mean"])
        for number, (kind, folder) in enumerate(self.steps, 1):
            file, known = f"{folder}/config.json", _MODULE_KEYS[kind]
            settings = self.repository.settings(file)
            if kind in ("Pooling", "Dense") and not settings:
                raise FormatError(f"it lacks {file}, which has the settings of its {kind}")
            if self.is_cross_encoder and number == len(kinds):
                known = {**known, "module_output_name": ["scores"]}
            if kind == "Pooling" and self.prompt:
                known = {**known, "include_prompt": [True]}
            refuse_unknown(settings, known, file)
            if kind == "Pooling":
                yield PoolTokens(pooling or _pooling_modes(settings))
            elif kind == "Normalize":
                yield nn.ClampedNormalize(2, 1e-12)
            elif kind == "Dense":
                yield _dense(self.repository, folder)
                yield from activation(settings.get("activation_function", "torch.nn.Tanh"))

    def activation_name(self, config: Settings) -> str | None:
        """A cross-encoder's last function. Each generation has kept it in another place."""
        name: str | None = (
            self.model.get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        return name


def activation(name: str) -> list[nn.Module]:
    """The layers for a class of `torch.nn`."""
    kind = _ACTIVATIONS.get(name.rpartition(".")[2])
    if kind is None or not name.startswith("torch.nn."):
        raise FormatError(f"the activation {name} is not supported")
    return [] if kind is nn.Identity else [kind()]


def _steps(repository: Repository) -> list[tuple[str, str]]:
    steps = []
    for index, entry in enumerate(repository.settings("modules.json")):
        kind = entry["type"].rpartition(".")[2]
        known = _MODULE_KEYS if index else ["Transformer"]
        if kind not in known or not entry["type"].startswith("sentence_transformers."):
            raise FormatError(f"the module {entry['type']} in modules.json is not supported")
        if not index and entry["path"]:
            raise FormatError(f"a Transformer in the subfolder {entry['path']} is not supported")
        steps.append((kind, entry["path"]))
    return steps[1:]


def _pooling_modes(settings: Settings) -> list[str]:
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    modes = settings.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(repository: Repository, folder: str) -> nn.Linear:
    if not repository.path(f"{folder}/model.safetensors").is_file():
        raise FormatError(
            f"{folder} has no model.safetensors, and pickled weights are never opened"
        )
    weights = Weights(repository, "", folder)
    return weights.linear("linear", has_bias="linear.bias" in weights)
