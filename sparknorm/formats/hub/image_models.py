"""Classifiers and embedders of images, from transformers and from timm."""

import importlib
import io
from typing import Any

import numpy as np

from sparknorm import nn
from sparknorm.errors import ConfigError, FormatError
from sparknorm.foreign import DecodeImage, PoolTokens
from sparknorm.foreign.base import imported
from sparknorm.foreign.image_options import ImageOptions
from sparknorm.foreign.sessions import one_line
from sparknorm.formats import pytorch
from sparknorm.formats.hub import exporting
from sparknorm.formats.hub.repository import Repository, class_names

_CLASSIFIES = "ForImageClassification"
_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
# Processors that do just what these keys say, so that transformers need not be asked.
_PLAIN_PROCESSORS = ("ViT", "Bit", "DeiT", "Beit", "ConvNext")
_SPELT_OUT = {"size", "resample", "image_mean", "image_std", "rescale_factor"}
_CONVNEXT_STRETCHES_FROM = 384


def image_model(repository: Repository) -> nn.Module:
    config = repository.settings("config.json")
    tasks = (_CLASSIFIES, "ForPreTraining", "ForMaskedImageModeling")
    classifies = exporting.task_of(config, tasks) == _CLASSIFIES
    options = _processor_options(repository)
    if repository.onnx_file is not None:
        layers = _wrapped(repository, options, classifies)
    else:
        auto_class = f"AutoModel{_CLASSIFIES}" if classifies else "AutoModel"
        model, has_pooler = exporting.torch_model(repository, auto_class)

        def result(y: Any) -> Any:
            if classifies:
                return y.logits
            pooled = y.get("pooler_output") if has_pooler else None
            return y.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)

        example = {"pixel_values": _example(options)}
        layers = [pytorch.converted(exporting.giving(model, result), example, (), splits=False)]
    if config.get("problem_type") == "multi_label_classification":
        layers.append(nn.Sigmoid())
    return _assembled(options, layers, class_names(config) if classifies else None)


def timm_model(repository: Repository) -> nn.Module:
    config = repository.settings("config.json")
    options = _timm_options(config["pretrained_cfg"])
    if repository.onnx_file is not None:
        layers = _wrapped(repository, options, classifies=True)
    else:
        model = _timm_torch_model(repository, config)
        layers = [pytorch.converted(model, _example(options), (), splits=False)]
    return _assembled(options, layers, _timm_class_names(config))


def _assembled(
    options: ImageOptions, layers: list[nn.Module], names: tuple[str, ...] | None
) -> nn.Module:
    net = nn.Sequential(DecodeImage(options), *layers)
    (shape,) = (kind.shape for kind in net.signature().outputs.values())
    if names and shape != (len(names),):
        raise FormatError(f"it has {len(names)} labels, but gives rows of shape {shape}")
    net.class_names = names
    return net


def _example(options: ImageOptions) -> Any:
    return np.random.default_rng(0).normal(size=(2, *options.shape)).astype(np.float32)


def _wrapped(repository: Repository, options: ImageOptions, classifies: bool) -> list[nn.Module]:
    from sparknorm.formats.onnx import reader, surgery, wrapping

    path = repository.onnx_file
    assert path is not None
    model = reader.read_model(path)
    pixels, *others = surgery.inputs_of(model.graph)
    if others:
        raise FormatError(f"{path.name} takes {others[0].name} beside the image")
    for dim, size in zip(pixels.type.tensor_type.shape.dim[1:], options.shape, strict=False):
        dim.dim_value = dim.dim_value or size
    outputs = [info.name for info in model.graph.output]
    chosen = "pooler_output" if "pooler_output" in outputs and not classifies else outputs[0]
    weights = wrapping.take_weights(model, path)
    core = wrapping.wrapped(model, weights, [chosen], [_example(options)])
    pools = {1: [], 2: [PoolTokens(["cls"])], 3: [nn.GlobalAvgPool(keepdims=False)]}
    return [core, *pools.get(len(core.outputs[0].shape), [])]  # type: ignore[misc]


def _processor_options(repository: Repository) -> ImageOptions:
    settings = repository.settings("preprocessor_config.json")
    kind = settings.get("image_processor_type") or settings.get("feature_extractor_type") or ""
    is_spelt_out = settings.keys() >= _SPELT_OUT and isinstance(settings["size"], dict)
    family = kind.removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    if is_spelt_out and family in _PLAIN_PROCESSORS:
        return _options(kind, settings)
    with exporting.quiet_transformers() as transformers:
        auto = importlib.import_module(f"{transformers.__name__}.models.auto.image_processing_auto")
        processor = auto.AutoImageProcessor.from_pretrained(
            repository.folder, backend="pil", trust_remote_code=False, local_files_only=True
        )
        options = _options(type(processor).__name__, processor.to_dict())
        _check_against(processor, options)
    return options


def _options(kind: str, settings: dict[str, Any]) -> ImageOptions:
    """What the settings of a processor of transformers mean, with its defaults filled in."""
    size = {key: value for key, value in dict(settings.get("size") or {}).items() if value}
    cut = settings.get("crop_size") if settings.get("do_center_crop") else None
    crop = (cut["height"], cut["width"]) if isinstance(cut, dict) else cut
    shorter, geometry = size.get("shortest_edge"), dict[str, Any]()
    if size.keys() == {"height", "width"}:
        whole = size["height"], size["width"]
        geometry = {"size": crop or whole, "resize_to": whole if crop else None}
    elif size.keys() == {"shortest_edge"} and kind.startswith("ConvNext"):
        geometry = {"size": shorter}
        if size["shortest_edge"] < _CONVNEXT_STRETCHES_FROM:
            geometry["resize_shorter"] = int(
                size["shortest_edge"] / (settings.get("crop_pct") or 0.875)
            )
    elif size.keys() == {"shortest_edge"} and crop:
        geometry = {"size": crop, "resize_shorter": shorter}
    if not geometry or not settings.get("do_resize", True):
        raise FormatError(f"{kind} with size {size} gives no fixed size, which is not supported")
    factor = settings["rescale_factor"] if settings.get("do_rescale", True) else 1
    normalizes = settings.get("do_normalize", True)
    mean, deviation = (settings["image_mean"], settings["image_std"]) if normalizes else (0, 1)
    interpolation = _RESAMPLING.get(settings["resample"], str(settings["resample"]))
    return _checked(geometry, mean, deviation, factor, interpolation, "down")


def _checked(
    geometry: dict[str, Any], mean: Any, deviation: Any, factor: float, kernel: str, rounding: str
) -> ImageOptions:
    try:
        return ImageOptions(
            mean=tuple((np.ravel(mean) / factor).tolist()),
            scale=tuple((factor / np.ravel(deviation)).tolist()),
            interpolation=kernel,
            crop_rounding=rounding,
            **geometry,
        )
    except ConfigError as error:
        raise FormatError(f"its preprocessing is not supported: {error}") from None


def _check_against(processor: Any, options: ImageOptions) -> None:
    """A processor's class may do more than its settings show."""
    from PIL import Image

    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(301, 422, 3), dtype="u1")
    )
    picture.save(file := io.BytesIO(), "BMP")
    ours, theirs = options.read(file.getvalue()), np.asarray(processor(picture)["pixel_values"][0])
    if ours is None or ours.shape != theirs.shape or not np.allclose(ours, theirs, atol=1e-4):
        raise FormatError(f"the preprocessing of {type(processor).__name__} is not supported")


def _timm_options(settings: dict[str, Any]) -> ImageOptions:
    channels, height, width = settings["input_size"]
    share, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    geometry: dict[str, Any] = {"size": (height, width)}
    if mode == "squash":
        geometry["resize_to"] = int(height / share), int(width / share)
    elif mode == "center" and height == width:
        geometry["resize_shorter"] = int(height / share)
    else:
        raise FormatError(f"the crop_mode {mode} to {height}x{width} pixels is not supported")
    if channels != 3:
        raise FormatError(f"an input of {channels} channels is not supported")
    kernel = settings.get("interpolation", "bicubic")
    return _checked(geometry, settings["mean"], settings["std"], 1 / 255, kernel, "nearest")


def _timm() -> Any:
    try:
        return imported("timm", "timm", "a model of timm")
    except RuntimeError as error:
        raise ConfigError(
            f"timm does not import ({one_line(error)}); install the torchvision that suits torch"
        ) from error


def _timm_torch_model(repository: Repository, config: dict[str, Any]) -> Any:
    timm, architecture = _timm(), config["architecture"]
    if not timm.is_model(architecture) or ":" in architecture:
        raise FormatError(f"timm {timm.__version__} has no architecture {architecture}")
    arguments = {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    try:
        # The entry point, since `create_model` has arguments that would open a checkpoint.
        build = timm.models.model_entrypoint(architecture.partition(".")[0])
        model = build(pretrained=False, **arguments | config.get("model_args", {}))
        loader = importlib.import_module("safetensors.torch")
        model.load_state_dict(loader.load_file(repository.path("model.safetensors")))
    except Exception as error:  # Building and loading fail with any type.
        raise FormatError(f"timm cannot load it: {one_line(error)}") from error
    return model


def _timm_class_names(config: dict[str, Any]) -> tuple[str, ...] | None:
    """Those in the file, or else timm's descriptions of the ImageNet classes."""
    settings = config["pretrained_cfg"] | config
    if names := settings.get("label_names"):
        described = settings.get("label_descriptions")
        return tuple(
            str(described[name] if isinstance(described, dict) else name) for name in names
        )
    try:
        data = importlib.import_module("timm.data")
    except (ImportError, RuntimeError):  # A repository with an ONNX file runs without timm.
        return None
    if (subset := data.infer_imagenet_subset(settings)) is None:
        return None
    info = data.ImageNetInfo(subset)
    return tuple(info.index_to_description(index) for index in range(info.num_classes()))
