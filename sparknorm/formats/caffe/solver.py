"""A solver file as an optimizer with its schedule."""

from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from sparknorm import optim
from sparknorm.errors import ConfigError
from sparknorm.files import AnyPath, PathLike, located
from sparknorm.formats.caffe import prototxt
from sparknorm.formats.caffe.definition import Definition
from sparknorm.formats.caffe.message import (
    Message,
    enum,
    integer,
    long,
    number,
    positive,
    refuse_unread,
)

_MAX_PATH_PARTS = 32
_TYPES = enum("SGD", "NESTEROV", "ADAGRAD", "RMSPROP", "ADADELTA", "ADAM")
_POLICIES = ("fixed", "step", "multistep", "exp", "inv", "poly")
# Testing, logging, snapshots and hardware, which leave the weights as they are.
_HOUSEKEEPING = [
    "test_net",
    "test_net_param",
    "test_state",
    "test_iter",
    "test_interval",
    "test_compute_loss",
    "test_initialization",
    "eval_type",
    "ap_version",
    "show_per_class_result",
    "display",
    "average_loss",
    "debug_info",
    "snapshot",
    "snapshot_prefix",
    "snapshot_diff",
    "snapshot_format",
    "snapshot_after_train",
    "snapshot_include_weights",
    "snapshot_include_state",
    "solver_mode",
    "device_id",
    "layer_wise_reduce",
]
# Each is read only by some types or policies, and Caffe too lets the others carry it.
_OPTIONS = ("gamma", "power", "stepsize", "stepvalue", "momentum2", "delta", "rms_decay")


@dataclass(frozen=True)
class Solver:
    """What a solver file says about training. None stands for what it leaves open.

    Attributes:
        net: The training net, if it is found in or below the solver's folder.
        batch_size: The rows of one update: that net's batch size times `iter_size`.
    """

    optimizer: optim.Optimizer
    max_steps: int | None
    net: AnyPath | None
    batch_size: int | None
    seed: int | None


def load_solver(path: PathLike) -> Solver:
    """Read a solver of type SGD, Nesterov or Adam. The optimizer follows Caffe's update rule."""
    root = prototxt.read(path)
    if "layer" in root or "layers" in root:
        raise root.error("this is a net, not a solver")
    root.ignore(*_HOUSEKEEPING, *_OPTIONS)
    max_steps, repeats = root.get("max_iter", positive, None), root.get("iter_size", positive, 1)
    try:
        optimizer = _optimizer(root, repeats)
    except ConfigError as error:
        raise root.error(str(error)) from None
    written = root.get("net", str, root.get("train_net", str, ""))
    seed = root.get("random_seed", long, -1)
    refuse_unread([root])
    net = _find(located(path).parent.resolve(), written)
    batch = Definition(net, "TRAIN").batch_size() if net else None
    return Solver(optimizer, max_steps, net, batch and batch * repeats, seed if seed >= 0 else None)


def _optimizer(root: Message, repeats: int) -> optim.Optimizer:
    kind = root.get("type", _TYPES, root.get("solver_type", _TYPES, "SGD"))
    if root.get("regularization_type", str, "L2") != "L2":
        raise root.error("only L2 regularization is supported", "regularization_type")
    momentum, clip = root.get("momentum", number, 0.0), root.get("clip_gradients", number, -1.0)
    shared: dict[str, Any] = {
        "lr": root.require("base_lr", number),
        "weight_decay": root.get("weight_decay", number, 0.0),
        "schedule": _schedule(root),
        # Caffe clips the sum of iter_size gradients, before it takes their mean.
        "clip_norm": clip / repeats if clip >= 0 else None,
        "rule": "caffe",
    }
    if kind == "ADAM":
        betas = (momentum, root.get("momentum2", number, 0.999))
        return optim.Adam(betas=betas, eps=root.get("delta", number, 1e-8), **shared)
    if kind not in ("SGD", "NESTEROV"):
        raise root.error(f"{kind} is not supported; the types are SGD, Nesterov and Adam", "type")
    return optim.SGD(momentum=momentum, nesterov=kind == "NESTEROV" and momentum > 0, **shared)


def _schedule(root: Message) -> optim.Schedule | None:
    policy = root.get("lr_policy", str, "fixed")
    match policy:
        case "fixed":
            return None
        case "step":
            return optim.Step(root.require("stepsize", positive), root.require("gamma", number))
        case "multistep":
            milestones = tuple(root.all("stepvalue", integer))
            return optim.MultiStep(milestones, root.require("gamma", number))
        case "exp":
            return optim.Step(1, root.require("gamma", number))
        case "inv":
            return optim.Inverse(root.require("gamma", number), root.require("power", number))
        case "poly":
            length = root.require("max_iter", positive)
            return optim.Polynomial(root.require("power", number), length=length)
    raise root.error(
        f"lr_policy {policy!r:.40} is not supported; choose from {', '.join(_POLICIES)}",
        "lr_policy",
    )


def _find(folder: AnyPath, written: str) -> AnyPath | None:
    """The longest ending of a path that names a file within `folder`.

    Caffe takes the path from where it was started, which is rarely where the files are now.
    """
    parts = PureWindowsPath(written).parts[-_MAX_PATH_PARTS:]
    for start in range(len(parts)):
        if not isinstance(folder, Path):
            if (remote := folder.file_within("/".join(parts[start:]))) is not None:
                return remote
            continue
        try:
            found = folder.joinpath(*parts[start:]).resolve(strict=True)
        except (OSError, RuntimeError, ValueError):  # absent, a loop of links, or not a name
            continue
        if found.is_relative_to(folder) and found.is_file():
            return found
    return None
