"""Telling what kind of model a repository holds."""

from collections.abc import Sequence

from sparknorm.core import checks
from sparknorm.core.module import Module
from sparknorm.errors import ConfigError, FormatError
from sparknorm.formats.hub.encoders import obstacle
from sparknorm.formats.hub.image_models import image_model, processor_settings, timm_model
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.text_models import text_model
from sparknorm.nn.transformers.pooling import POOLINGS

_POOLING = checks.optional(checks.sequence(checks.one_of(*POOLINGS)))


def built(
    name: str,
    revision: str | None,
    file: str | None,
    pooling: str | Sequence[str] | None,
    pairs: bool | None,
    precision: str,
) -> Module:
    """What `pretrained` gives."""
    listed = [pooling] if isinstance(pooling, str) else pooling
    modes = checks.checked("pretrained", "pooling", _POOLING, listed)
    checks.checked("pretrained", "precision", checks.one_of("float32", "int8"), precision)
    try:
        repository = Repository.of(name, revision, file, lambda config: not obstacle(config))
        if repository.is_native:
            return text_model(repository, modes, pairs, precision).evaluate()
        if precision == "int8":
            cause = obstacle(repository.settings("config.json")) or "an ONNX file"
            raise ConfigError(
                f"precision='int8' is for BERT, RoBERTa, XLM-RoBERTa, DistilBERT and MPNet in "
                f"safetensors, but {name} is loaded with {cause}"
            )
        if repository.onnx_file is not None:
            return _model(repository, modes, pairs)
        return repository.cached((modes, pairs), lambda: _model(repository, modes, pairs))
    except FormatError as error:
        raise FormatError(f"{name}: {error}") from error.__cause__
    except (KeyError, TypeError, AttributeError) as error:
        raise FormatError(f"{name}: its settings are not as expected: {error!r}") from error


def _model(repository: Repository, pooling: Sequence[str] | None, pairs: bool | None) -> Module:
    config = repository.settings("config.json")
    if config.keys() & {"text_config", "encoder"}:
        raise FormatError(
            f"{config.get('model_type')} joins several models, which is not supported"
        )
    is_timm = "architecture" in config and "pretrained_cfg" in config
    if not (is_timm or processor_settings(repository)):
        return text_model(repository, pooling, pairs).evaluate()
    if repository.settings("modules.json"):
        raise FormatError("modules.json is only supported for models of text")
    if pooling or pairs:
        raise ConfigError("pooling and pairs are for models of text")
    return (timm_model if is_timm else image_model)(repository).evaluate()
