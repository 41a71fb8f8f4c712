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
from sparknorm.core.signature import Signature, TensorType
from sparknorm.core.type_inference import Meaning
from sparknorm.nn import init
from sparknorm.nn.activations import (
    GELU,
    Clip,
    Dropout,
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
from sparknorm.nn.batch_norm import BatchNorm
from sparknorm.nn.clamped_normalize import ClampedNormalize
from sparknorm.nn.column_scaler import ColumnScaler
from sparknorm.nn.convolution import Convolution, Deconvolution
from sparknorm.nn.criteria import (
    MSE,
    BinaryCrossEntropy,
    Criterion,
    CrossEntropy,
    MultiCriterion,
    NegativeLogLikelihood,
    ProbabilityCrossEntropy,
    SmoothL1,
)
from sparknorm.nn.cuts import Crop, Slice
from sparknorm.nn.detection_output import DetectionOutput
from sparknorm.nn.embedding import Embedding
from sparknorm.nn.graph import Graph
from sparknorm.nn.joins import Add, Concat, Maximum, Multiply
from sparknorm.nn.linear import Linear
from sparknorm.nn.lrn import LRN
from sparknorm.nn.normalize import Normalize
from sparknorm.nn.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from sparknorm.nn.prior_box import PriorBox
from sparknorm.nn.row_norms import GroupNorm, LayerNorm, RMSNorm
from sparknorm.nn.scaling import MulConstant, Power, Scale
from sparknorm.nn.sequential import Sequential
from sparknorm.nn.shapes import Flatten, Identity, Permute, Reshape
from sparknorm.nn.tables.encoder import TableEncoder

__all__ = [
    "GELU",
    "LRN",
    "MSE",
    "Add",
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
    "Power",
    "PriorBox",
    "ProbabilityCrossEntropy",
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
