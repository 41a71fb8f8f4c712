"""A repository's tokenizer, as transformers and sentence-transformers would set it up."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign.base import imported
from sparknorm.foreign.text import TOKEN_INPUTS, parsed_tokenizer
from sparknorm.formats.hub import exporting
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.sentence_models import SentenceModel
from sparknorm.formats.hub.settings import Known, Settings, any_value, refuse, unknown_keys

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SAMPLE = "It was the first of two sentences, and the other one said even less than it did."

_FILE = "tokenizer_config.json"
# Keys that are followed, or that change nothing when tokenizer.json encodes one unpadded text.
_KEYS = any_value(
    *("model_max_length", "max_len", "truncation_side", "model_input_names", "chat_template"),
    *("tokenizer_class", "processor_class", "backend", "is_local", "local_files_only"),
    *("name_or_path", "special_tokens_map_file", "tokenizer_file", "full_tokenizer_file"),
    *("max_length", "stride", "truncation_strategy", "split_special_tokens"),
    *("padding_side", "pad_to_multiple_of", "pad_token_type_id", "add_bos_token", "add_eos_token"),
    *("clean_up_tokenization_spaces", "errors", "trim_offsets", "do_basic_tokenize"),
)
_TOKEN_LISTS = ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens")
# transformers uses tokenizer.json as it is for these classes, and rebuilds it for the others.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
# The kind of vocabulary of each class of the BERT family, by its name or by the model's type.
_MODELS = {
    **dict.fromkeys(["bert", "distilbert", "mpnet"], "WordPiece"),
    **dict.fromkeys(["xlmroberta", "xlm-roberta"], "Unigram"),
    "roberta": "BPE",
}
# These number their positions from just after the id of the padding token.
_SKIP_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text")
_NO_LIMIT = 10**6


class Tokenizing(NamedTuple):
    """A tokenizer that truncates and does not pad, and the inputs that it gives a model."""

    tokenizer: "Tokenizer"
    inputs: list[str]
    max_length: int | None


def tokenizing(repository: Repository, sentence: SentenceModel, config: Settings) -> Tokenizing:
    settings = repository.settings(_FILE)
    refuse(settings, ["auto_map", "split_special_tokens"], _FILE)
    definition = repository.settings("tokenizer.json")
    if repository.is_native:
        definition, settings = _as_its_class_builds_it(repository, definition, config)
    if not definition or not (repository.is_native or repository.onnx_file):
        definition, settings = _from_transformers(repository)
    elif keys := _beyond_definition(repository, definition):
        try:
            definition, settings = _from_transformers(repository)
        except ConfigError as error:
            raise ConfigError(f"{keys[0]} in {_FILE} needs transformers: {error}") from error
    refuse(definition["model"], ["dropout"], "tokenizer.json")
    normalizers = list(_parts(definition["normalizer"], "normalizers"))
    if sentence.transformer.get("do_lower_case") and {"type": "Lowercase"} not in normalizers:
        steps = [{"type": "Lowercase"}, *normalizers]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
    tokenizer = parsed_tokenizer(json.dumps(definition).encode())
    side = settings.get("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
    max_length = sentence.max_length or _max_length(config, settings)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if max_length is not None:
        tokenizer.enable_truncation(max_length, direction=side)
    return Tokenizing(tokenizer, settings.get("model_input_names", [*TOKEN_INPUTS]), max_length)


def has_chat_template(repository: Repository) -> bool:
    in_settings = repository.settings(_FILE).get("chat_template")
    return bool(in_settings) or repository.path("chat_template.jinja").is_file()


def _as_its_class_builds_it(
    repository: Repository, definition: Settings, config: Settings
) -> tuple[Settings, Settings]:
    """What `_from_transformers` gives, for the classes of the BERT family. Else no definition."""
    settings = repository.settings(_FILE)
    named = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if named in _GENERIC_CLASSES:
        return definition, {"model_input_names": ["input_ids"]} | settings
    kind = (named or config["model_type"]).lower().removesuffix("fast").removesuffix("tokenizer")
    if kind in ("bert", "distilbert"):
        definition = definition or _word_pieces(repository, settings)
    model = (definition.get("model") or {}).get("type")
    if not definition or kind not in _MODELS or model not in (None, _MODELS[kind]):
        return {}, settings
    special = repository.settings("special_tokens_map.json") | settings
    if not (ends := _post_processor(kind, definition, special)):
        return {}, settings
    definition |= _steps(_MODELS[kind], definition, special) | {"post_processor": ends}
    inputs = [*TOKEN_INPUTS] if kind == "bert" else ["input_ids"]
    return definition, {"model_input_names": inputs} | settings


def _steps(model: str, definition: Settings, settings: Settings) -> Settings:
    """A class keeps the file's vocabulary and map of characters, and sets up the rest anew."""
    adds_space = settings.get("add_prefix_space", model == "Unigram")
    options: Settings
    if model == "WordPiece":
        unknown = next(_contents(settings.get("unk_token")), "[UNK]")
        options = {"unk_token": unknown, "continuing_subword_prefix": "##"}
        options["max_input_chars_per_word"] = 100
        splitter: Settings = {"type": "BertPreTokenizer"}
        normalizer: Settings | None = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
            "strip_accents": settings.get("strip_accents"),
            "lowercase": settings.get("do_lower_case", True),
        }
    elif model == "BPE":
        options = {"unk_token": None, "byte_fallback": False, "ignore_merges": False}
        splitter = {"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": True}
        normalizer = None
    else:
        options, scheme = {"unk_id": 3, "byte_fallback": False}, "always" if adds_space else "never"
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
        splitter = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
        steps = _parts(definition["normalizer"], "normalizers")
        normalizer = next((step for step in steps if step["type"] == "Precompiled"), None)
    vocabulary = definition["model"] | options
    return {"model": vocabulary, "normalizer": normalizer, "pre_tokenizer": splitter}


def _post_processor(kind: str, definition: Settings, settings: Settings) -> Settings:
    """What a class puts round a text. It is empty if the file lacks those tokens."""
    is_bert = kind in ("bert", "distilbert")
    keys = ("bos_token", "eos_token") if _MODELS[kind] == "Unigram" else ("cls_token", "sep_token")
    usual = ("[CLS]", "[SEP]") if is_bert else ("<s>", "</s>")
    first, last = (next(_contents(settings.get(k)), u) for k, u in zip(keys, usual, strict=True))
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    if not {first, last} <= ids.keys():
        return {}
    ends = {"cls": [first, ids[first]], "sep": [last, ids[last]]}
    if is_bert:
        return {"type": "BertProcessing", **ends}
    return {"type": "RobertaProcessing", **ends, "trim_offsets": True, "add_prefix_space": False}


def _word_pieces(repository: Repository, settings: Settings) -> Settings:
    """The definition of BERT's tokenizer for a vocab.txt with the usual special tokens, if any."""
    if not (path := repository.path("vocab.txt")).is_file():
        return {}
    lines = path.read_bytes().decode().removesuffix("\n").split("\n")
    words = [line.rstrip() for line in lines]
    special = repository.settings("special_tokens_map.json") | settings
    usual = {f"{name.lower()}_token": f"[{name}]" for name in ("UNK", "SEP", "CLS", "PAD", "MASK")}
    given = [text for key, token in usual.items() for text in _contents(special.get(key, token))]
    if given != [*usual.values()] or not set(given) <= set(words):
        return {}
    tokenizer = imported("tokenizers", "pretrained", "a model of text").BertWordPieceTokenizer(
        {word: index for index, word in enumerate(words)}
    )
    return dict(json.loads(tokenizer.to_str()))


def _from_transformers(repository: Repository) -> tuple[Settings, Settings]:
    """The definition of the tokenizer that transformers builds, and its settings."""
    imported("transformers", "transformers", "building this model's tokenizer")
    with exporting.quiet_transformers() as transformers:
        theirs = transformers.AutoTokenizer.from_pretrained(
            repository.folder, trust_remote_code=False, local_files_only=True
        )
        if len(theirs) <= len(theirs.all_special_tokens):
            raise FormatError("it has no tokenizer's vocabulary, and no image processor")
        definition = json.loads(theirs.backend_tokenizer.to_str())
    keys = ("model_max_length", "truncation_side", "model_input_names")
    return definition, {key: getattr(theirs, key) for key in keys}


def _beyond_definition(repository: Repository, definition: Settings) -> list[str]:
    """The settings by which transformers may tokenize otherwise than tokenizer.json does."""
    settings = repository.settings(_FILE)
    settings = settings | repository.settings("special_tokens_map.json")
    if added := repository.settings("added_tokens.json"):
        settings["added_tokens.json"] = list(added)
    present = {token["content"] for token in definition["added_tokens"]}
    tokens = [
        key
        for key, value in settings.items()
        if key.endswith("_token") or key in (*_TOKEN_LISTS, "added_tokens.json")
        if present.issuperset(_contents(value))
    ]
    rebuilt = _rebuilt_from(definition)
    if settings.get("tokenizer_class") in _GENERIC_CLASSES:
        rebuilt = any_value(*rebuilt)
    elif (definition["normalizer"] or {}).get("type") == "BertNormalizer":
        settings.setdefault("do_lower_case", True)
    return unknown_keys(settings, {**_KEYS, **any_value(*tokens), **rebuilt})


def _rebuilt_from(definition: Settings) -> Known:
    """The values of the settings from which a tokenizer's class would build this definition."""
    normalizer = definition["normalizer"] or {}
    adds_space = any(
        part.get("add_prefix_space", part.get("prepend_scheme", "never") != "never")
        for part in _parts(definition["pre_tokenizer"], "pretokenizers")
    )
    return {
        "do_lower_case": [normalizer.get("lowercase", False)],
        "strip_accents": [normalizer.get("strip_accents")],
        "tokenize_chinese_chars": [normalizer.get("handle_chinese_chars")],
        "add_prefix_space": [adds_space],
    }


def _parts(step: Settings | None, key: str) -> list[Settings]:
    """The members of a step that is a sequence, or else the step alone."""
    return list(step.get(key, [step])) if step else []


def _contents(tokens: object) -> Iterator[str]:
    """The text of a token, or of each in a list or dict of them."""
    if isinstance(tokens, dict):
        tokens = tokens.get("content", list(tokens.values()))
    if isinstance(tokens, str):
        yield tokens
    elif isinstance(tokens, list):
        for token in tokens:
            yield from _contents(token)


def _max_length(config: Settings, settings: Settings) -> int | None:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if config.get("model_type") in _SKIP_POSITIONS:
        positions -= config.get("pad_token_id", 1) + 1
    limits = (positions, settings.get("model_max_length") or settings.get("max_len") or 0)
    return min((int(limit) for limit in limits if 0 < limit < _NO_LIMIT), default=None)
