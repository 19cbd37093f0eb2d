"""Builds a model from timm's registry at tiny size, with random weights.

Only depths, widths and the image's size change, by the names of the arguments that the model's class takes.
"""

import inspect
import sys
from unittest import mock

import timm
from torch.nn.functional import cross_entropy

import catalogue_batches as batches

DEPTHS = {"depth", "depths", "layers", "num_blocks", "serial_depths", "parallel_depth", "block_config", "k_sec"}
WIDTHS = {"embed_dim", "embed_dims", "dim", "dims"}


def shrink_argument(name, value):
    """Return the tiny value of an argument, or `value` if it is not a size."""
    is_number = type(value) is int
    is_per_stage = isinstance(value, list | tuple) and all(type(size) is int for size in value)
    if name == "img_size":
        return batches.PIXELS
    if name in DEPTHS and is_number:
        return min(value, 2)
    if name in DEPTHS and is_per_stage:
        return tuple(min(size, 1) for size in value)
    if name in WIDTHS and is_number:
        return value // 2
    if name in WIDTHS and is_per_stage:
        return tuple(size // 2 for size in value)
    return value


def build(entry):
    def build_tiny(model_class, *arguments, **given):
        defaults = {name: each.default for name, each in inspect.signature(model_class).parameters.items()}
        sizes = {name: value for name, value in (defaults | given).items() if name in {"img_size", *DEPTHS, *WIDTHS}}
        tiny = {name: shrink_argument(name, value) for name, value in sizes.items()}
        return timm.models.build_model_with_cfg(model_class, *arguments, **given | tiny)

    # A variant's sizes are written inside its function, and first show where that hands them to timm's builder.
    module = sys.modules[timm.models.model_entrypoint(entry.name).__module__]
    with mock.patch.object(module, "build_model_with_cfg", build_tiny):
        return timm.create_model(entry.name, num_classes=batches.CLASSES)


def draw_batch(entry, model):
    return batches.draw_image_classes(model)


def compute_loss(model, batch):
    return cross_entropy(model(batch["pixel_values"]), batch["labels"])
