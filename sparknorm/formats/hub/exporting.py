"""Building a repository's model with transformers' own code, to export it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sparknorm.errors import FormatError, SparknormError
from sparknorm.foreign.base import imported
from sparknorm.foreign.sessions import one_line
from sparknorm.formats.hub.repository import Repository
from sparknorm.formats.hub.settings import Settings, refuse

_PURPOSE = "exporting a model that has no ONNX file"
# Code of the repository, which transformers would replace by its own, and other kinds of weights.
NOT_EXPORTED = ("auto_map", "quantization_config", "compression_config", "transformers_weights")


def task_of(config: Settings, supported: Sequence[str]) -> str | None:
    """The "For..." ending of the model's class, or None for a bare model."""
    architecture = (config.get("architectures") or ["Model"])[0]
    for task in supported:
        if task in architecture:
            return task
    has_head = "For" in architecture.replace("Former", "") or architecture.endswith("HeadModel")
    if has_head or not architecture.endswith("Model"):
        raise FormatError(
            f"{architecture} is not supported: only classifiers and embedders of whole texts or "
            "images are. Export it to ONNX and use onnx.wrap"
        )
    return None


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its reports and progress bars. Its errors become one line."""
    transformers = imported("transformers", "transformers", _PURPOSE)
    logging = transformers.utils.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except SparknormError:
        raise
    except Exception as error:  # Loading fails with any type.
        if "trust_remote_code" in str(error):
            raise FormatError("it needs the repository's own code, which is never run") from error
        raise FormatError(f"transformers cannot load it: {one_line(error)}") from error
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def torch_model(repository: Repository, auto_class: str) -> tuple[Any, bool]:
    """The model in float32, and whether its weights include a pooler, which some leave out."""
    refuse(repository.settings("config.json"), NOT_EXPORTED, "config.json")
    torch = imported("torch", "transformers", _PURPOSE)
    with quiet_transformers() as transformers:
        model, report = getattr(transformers, auto_class).from_pretrained(
            repository.folder,
            dtype=torch.float32,
            attn_implementation="eager",  # The file may name code to fetch from the hub.
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    if any("distance_embedding" in key for key in report["unexpected_keys"]):
        raise FormatError("transformers ignores its relative position_embedding_type")
    missing = sorted(report["missing_keys"])
    if needed := [key for key in missing if auto_class != "AutoModel" or "pooler" not in key]:
        raise FormatError(f"its weights lack {needed[0]}, which would be random")
    return model, not missing


def giving(model: Any, result: Any) -> Any:
    """A torch module whose one output is `result` of the model's output."""
    torch = imported("torch", "transformers", _PURPOSE)

    class Model(torch.nn.Module):  # type: ignore[name-defined,misc]
        def forward(self, **inputs: Any) -> Any:
            return result(self.model(**inputs))

    chosen = Model()
    chosen.model = model
    return chosen
