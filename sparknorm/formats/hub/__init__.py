"""Models from Hugging Face's hub, or from a folder laid out as its repositories are."""

import os
from collections.abc import Sequence

from sparknorm.core.module import Module
from sparknorm.files import PathLike

__all__ = ["pretrained"]


def pretrained(
    name: PathLike,
    *,
    revision: str | None = None,
    file: str | None = None,
    pooling: str | Sequence[str] | None = None,
    pairs: bool | None = None,
    precision: str = "float32",
) -> Module:
    """A model of text or of image files, with its preprocessing and its label names inside.

    It gives class scores or one embedding for each row. BERT, RoBERTa, XLM-RoBERTa, DistilBERT and
    MPNet are built from their safetensors as frozen, ordinary layers. Of any other model the
    repository's ONNX file is used if it has one. Otherwise its weights are exported through
    `transformers` or `timm`, once, and kept in Hugging Face's cache. No code of the repository
    runs, and nothing is unpickled.

    Args:
        name: Such as "sentence-transformers/all-MiniLM-L6-v2", or the path or URI of a folder.
        revision: A branch, tag or commit on the hub.
        file: The ONNX file to wrap, such as "onnx/model_quantized.onnx".
        pooling: For embeddings of text, in place of the repository's: "mean", "cls", "max",
            "mean_sqrt_len_tokens", "weightedmean" or "lasttoken".
        pairs: Whether each row has two texts. By default it does for a cross-encoder.
        precision: "int8" runs the products of a BERT-like encoder in integers, which is faster.

    Raises:
        FormatError: If the model cannot be found, or needs something that is not supported.
        ConfigError: If an extra is missing, which it names.
    """
    from sparknorm.formats.hub.building import built

    return built(
        os.fspath(name) if isinstance(name, os.PathLike) else str(name),
        revision,
        file,
        pooling,
        pairs,
        precision,
    )
