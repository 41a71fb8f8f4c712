"""Layers for models that were made elsewhere. They import their libraries late."""

from sparknorm.foreign.images import DecodeImage
from sparknorm.foreign.onnx_model import OnnxModel
from sparknorm.foreign.text import PoolTokens, Tokenized

__all__ = ["DecodeImage", "OnnxModel", "PoolTokens", "Tokenized"]
