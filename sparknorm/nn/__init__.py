"""Layers, containers, criteria and initializers, and what a layer of your own is made from."""

from sparknorm.core.context import Context
from sparknorm.core.fields import buffer, child, children, config, parameter, transient
from sparknorm.core.module import Module
from sparknorm.nn import init
from sparknorm.nn.activations import (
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
from sparknorm.nn.convolution import Convolution, Deconvolution
from sparknorm.nn.criteria import (
    MSE,
    BinaryCrossEntropy,
    Criterion,
    CrossEntropy,
    MultiCriterion,
    NegativeLogLikelihood,
    SmoothL1,
)
from sparknorm.nn.cuts import Crop, Slice
from sparknorm.nn.detection_output import DetectionOutput
from sparknorm.nn.graph import Graph
from sparknorm.nn.joins import Add, Concat, Maximum, Multiply
from sparknorm.nn.linear import Linear
from sparknorm.nn.lrn import LRN
from sparknorm.nn.normalize import Normalize
from sparknorm.nn.pooling import AvgPool, GlobalAvgPool, GlobalMaxPool, MaxPool
from sparknorm.nn.prior_box import PriorBox
from sparknorm.nn.scaling import MulConstant, Power, Scale
from sparknorm.nn.sequential import Sequential
from sparknorm.nn.shapes import Flatten, Identity, Permute, Reshape

__all__ = [
    "LRN",
    "MSE",
    "Add",
    "AvgPool",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ClampedNormalize",
    "Clip",
    "Concat",
    "Context",
    "Convolution",
    "Criterion",
    "Crop",
    "CrossEntropy",
    "Deconvolution",
    "DetectionOutput",
    "Dropout",
    "Flatten",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "Graph",
    "HardSigmoid",
    "HardSwish",
    "Identity",
    "LeakyReLU",
    "Linear",
    "Log",
    "LogSoftmax",
    "MaxPool",
    "Maximum",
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
    "ReLU",
    "Reshape",
    "Scale",
    "Sequential",
    "Sigmoid",
    "Slice",
    "SmoothL1",
    "Softmax",
    "Tanh",
    "buffer",
    "child",
    "children",
    "config",
    "init",
    "parameter",
    "transient",
]
