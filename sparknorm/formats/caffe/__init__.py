"""Caffe models: load, fine-tune, write back and audit, without Caffe."""

from sparknorm.formats.caffe.auditor import audit
from sparknorm.formats.caffe.batch_norm_parameter import BatchNormParameter
from sparknorm.formats.caffe.definition import input_shape
from sparknorm.formats.caffe.fillers import FillerParameter
from sparknorm.formats.caffe.loader import load
from sparknorm.formats.caffe.losses import load_criterion
from sparknorm.formats.caffe.message import Word
from sparknorm.formats.caffe.prototxt import read_prototxt, write_prototxt
from sparknorm.formats.caffe.report import Finding, Report
from sparknorm.formats.caffe.saver import save
from sparknorm.formats.caffe.solver import Solver, load_solver

__all__ = [
    "BatchNormParameter",
    "FillerParameter",
    "Finding",
    "Report",
    "Solver",
    "Word",
    "audit",
    "input_shape",
    "load",
    "load_criterion",
    "load_solver",
    "read_prototxt",
    "save",
    "write_prototxt",
]
