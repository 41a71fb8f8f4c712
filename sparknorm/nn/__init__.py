"""Layers, containers, criteria and initializers, and what a layer of your own is made from."""

from sparknorm.core.context import Context
from sparknorm.core.fields import (
    buffer,
    child,
    children,
    config,
    initializer,
    parameter,
    size,
    transient,
)
from sparknorm.core.module import Module
from sparknorm.core.signature import Meaning, Signature, TensorType
from sparknorm.nn import init
from sparknorm.nn.containers.graph import Graph
from sparknorm.nn.containers.sequential import Sequential
from sparknorm.nn.criteria.losses import (
    MSE,
    BinaryCrossEntropy,
    Criterion,
    CrossEntropy,
    MultiCriterion,
    NegativeLogLikelihood,
    ProbabilityCrossEntropy,
    SmoothL1,
)
from sparknorm.nn.criteria.regression import Poisson, Quantiles
from sparknorm.nn.detection.detection_output import DetectionOutput
from sparknorm.nn.detection.prior_box import PriorBox
from sparknorm.nn.layers.activations import (
    GELU,
    Clip,
    Dropout,
    Exp,
    HardSigmoid,
    HardSwish,
    LeakyReLU,
    Log,
    LogSoftmax,
    PReLU,
    ReLU,
    Sigmoid,
    Softmax,
    Tanh,
)
from sparknorm.nn.layers.convolution import Convolution, Deconvolution
from sparknorm.nn.layers.cuts import Crop, Slice
from sparknorm.nn.layers.embedding import Embedding
from sparknorm.nn.layers.ensemble import EnsembleLinear, EnsembleMean
from sparknorm.nn.layers.joins import Add, Concat, Maximum, Multiply
from sparknorm.nn.layers.linear import Linear
from sparknorm.nn.layers.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from sparknorm.nn.layers.scaling import MulConstant, Power, Scale
from sparknorm.nn.layers.shapes import Flatten, Identity, Permute, Reshape
from sparknorm.nn.norms.batch_norm import BatchNorm
from sparknorm.nn.norms.clamped_normalize import ClampedNormalize
from sparknorm.nn.norms.column_scaler import ColumnScaler
from sparknorm.nn.norms.lrn import LRN
from sparknorm.nn.norms.normalize import Normalize
from sparknorm.nn.norms.row_norms import GroupNorm, LayerNorm, RMSNorm
from sparknorm.nn.tables.encoder import TableEncoder
from sparknorm.nn.transformers.blocks import Attention, EncoderBlock
from sparknorm.nn.transformers.encoder import TransformerEncoder

__all__ = [
    "GELU",
    "LRN",
    "MSE",
    "Add",
    "Attention",
    "AvgPool",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ClampedNormalize",
    "Clip",
    "ColumnScaler",
    "Concat",
    "Context",
    "Convolution",
    "Criterion",
    "Crop",
    "CrossEntropy",
    "Deconvolution",
    "DetectionOutput",
    "Dropout",
    "Embedding",
    "EncoderBlock",
    "EnsembleLinear",
    "EnsembleMean",
    "Exp",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Graph",
    "GroupNorm",
    "HardSigmoid",
    "HardSwish",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "Log",
    "LogSoftmax",
    "MaxPool",
    "Maximum",
    "Meaning",
    "Module",
    "MulConstant",
    "MultiCriterion",
    "Multiply",
    "NegativeLogLikelihood",
    "Normalize",
    "PReLU",
    "Permute",
    "Poisson",
    "Power",
    "PriorBox",
    "ProbabilityCrossEntropy",
    "Quantiles",
    "RMSNorm",
    "ReLU",
    "Reshape",
    "Scale",
    "Sequential",
    "Sigmoid",
    "Signature",
    "Slice",
    "SmoothL1",
    "Softmax",
    "TableEncoder",
    "Tanh",
    "TensorType",
    "TransformerEncoder",
    "buffer",
    "child",
    "children",
    "config",
    "init",
    "initializer",
    "parameter",
    "size",
    "transient",
]
