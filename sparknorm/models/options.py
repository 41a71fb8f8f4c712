"""The options that say how a model's columns are read, and hints for options that are misspelt."""

from collections.abc import Sequence

from sparknorm.core import checks
from sparknorm.frames.inputs import HANDLE_INVALID, IMAGE, input_map
from sparknorm.frames.scorer import ENGINE
from sparknorm.optim.fitting.settings import Option

FEATURE_OPTIONS = {
    "features_col": Option(checks.text, "a Vector, array or scalar column", "features"),
    "features_cols": Option(
        checks.sequence(checks.text),
        "scalar columns, read in this order as one vector; or any columns for a TableEncoder, "
        "which by default takes all but the label",
    ),
}
READING_OPTIONS = {
    "input_map": Option(
        input_map,
        "for a net with several inputs: the column, or the list of scalar columns, of each",
    ),
    "input_shape": Option(checks.row_shape, "the shape of one row, such as [3, 32, 32]"),
    "image": Option(IMAGE, "ImageOptions, for a binary column of image files"),
    "handle_invalid": Option(
        HANDLE_INVALID,
        "for a row with a null, NaN, infinity, unreadable cell or unreadable image: error, skip "
        "it, or keep it with a null output",
        "error",
    ),
    "engine": Option(ENGINE, "what runs a transform: auto, numba, numpy or onnxruntime (float32)"),
}

# What MLlib, scikit-learn and Keras call our options. The nearest spelling would mislead here:
# maxIter counts passes over the data, and maxSteps counts batches.
_KNOWN_ELSEWHERE_AS = {
    "maxepochs": ("maxiter", "maxiterations", "numiterations", "iterations", "niter", "epochs"),
    "learningrate": ("stepsize", "lr", "learningrateinit"),
    "batchsize": ("blocksize",),
    "optimizer": ("solver",),
    "module": ("layers", "model"),
    "criterion": ("loss",),
    "classweights": ("scaleposweight",),
    "label": ("labelcol", "target"),
}


def misspelt(unknown: str, names: Sequence[str]) -> str:
    """The end of a message about an unknown option, in snake case or in camel case."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "")

    meant = [name for name in names if plain(unknown) in _KNOWN_ELSEWHERE_AS.get(plain(name), ())]
    return checks.suggestion(meant[0] if meant else unknown, names)
