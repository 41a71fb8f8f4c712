"""The layers that SSD adds to Caffe."""

from sparknorm import nn
from sparknorm.formats.caffe.convert_windows import pair
from sparknorm.formats.caffe.layer_reader import LayerReader, Modules, UnsupportedError
from sparknorm.formats.caffe.message import enum, flag, integer, number, positive


def prior_box(reader: LayerReader) -> Modules:
    block = reader.param("prior_box_param")
    step, image = pair(block, "step", "step", number), pair(block, "img_size", "img", integer)
    return nn.PriorBox(
        # SSD declares these as floats, but drops their fractions.
        [int(size) for size in block.all("min_size", number)],
        [int(size) for size in block.all("max_size", number)],
        block.all("aspect_ratio", number),
        flip=block.get("flip", flag, True),
        clip=block.get("clip", flag, False),
        variances=block.all("variance", number) or [0.1],
        step=step if step and any(step) else None,
        offset=block.get("offset", number, 0.5),
        image_size=image if image and any(image) else None,
        name=reader.name,
    )


def detection_output(reader: LayerReader) -> Modules:
    reader.layer.message.ignore("transform_param")  # only for drawing the boxes
    block = reader.param("detection_output_param")
    block.ignore("save_output_param", "save_file", "visualize", "visualize_threshold")
    nms = block.child("nms_param")
    nms.ignore("option", "active")
    classes, top_k = block.require("num_classes", positive), nms.get("top_k", integer, -1)
    background = block.get("background_label_id", integer, 0)
    keep = block.get("keep_top_k", integer, -1)
    if keep < 0:
        if top_k < 0:
            raise UnsupportedError("it needs keep_top_k, so that all rows have the same size")
        keep = top_k * (classes - (0 <= background < classes))
    code_type = block.get(
        "code_type", enum("CORNER", "CENTER_SIZE", "CORNER_SIZE", first=1), "CORNER"
    )
    return nn.DetectionOutput(
        classes,
        keep,
        confidence_threshold=block.get("confidence_threshold", number, None),
        nms_threshold=nms.get("nms_threshold", number, 0.3),
        top_k=None if top_k < 0 else top_k,
        eta=nms.get("eta", number, 1.0),
        background_label=None if background < 0 else background,
        share_location=block.get("share_location", flag, True),
        code_type=code_type.lower(),
        variance_encoded_in_target=block.get("variance_encoded_in_target", flag, False),
        clip=block.get("clip", flag, False),
        name=reader.name,
    )
