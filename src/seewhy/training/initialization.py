"""The model that training starts from: a backbone, with any layers inserted, under a head for the new classes."""

import logging
from typing import Any

from torch import nn

from seewhy.decomposition import is_rewritten
from seewhy.errors import ModelError, OptionError
from seewhy.models.backbone import Backbone, create_backbone, is_timm
from seewhy.models.classifier import Classifier
from seewhy.models.components import Components
from seewhy.models.factory import BuildOptions, Model, copy_if_module, open_model
from seewhy.models.heads import Head
from seewhy.models.runtime import fork_seed
from seewhy.nn import insert
from seewhy.nn.insertion import NoInsertionPointError
from seewhy.options import RuntimeOptions
from seewhy.schemas import TrainConfig

# Their papers erase on 14 x 14 feature maps, which requires an output stride of 16.
_STRIDE_16_LAYERS = {"adl", "acol"}

logger = logging.getLogger(__name__)


def open_source_model(model: Model, config: TrainConfig, options: RuntimeOptions) -> Classifier:
    """Return `model` as a classifier that training may modify."""

    def open_with_stride(output_stride: int | None) -> Classifier:
        build = BuildOptions(config.scratch, output_stride, config.seed)
        return open_model(model, img_size=options.img_size, device=options.device, build=build)

    if isinstance(model, nn.Module) and config.output_stride:
        raise OptionError("a module is built already; pass output_stride to timm.create_model instead")
    model = copy_if_module(model)
    if config.output_stride or not _STRIDE_16_LAYERS.intersection(config.insert):
        return open_with_stride(config.output_stride)
    try:
        return open_with_stride(16)
    except OptionError:  # not every architecture has that stride; any other error is raised again below
        source = open_with_stride(None)
        logger.info("This model has no output stride of 16, so its feature maps keep their size.")
        return source


def create_classifier(
    source: Classifier, labels: list[str], head_class: type[Head], config: TrainConfig
) -> tuple[Classifier, set[str]]:
    """Return the module of `source` under an unfitted head, and the names of the inserted parameters."""
    module = source.module
    record, input_shape = source.training_record, source.preprocessing.input_shape
    if (config.epochs or config.insert) and is_rewritten(module):
        raise ModelError("a compressed model cannot be trained further; train the original, then compress that")
    if "lcn" in config.insert and record is not None and len(record.unusable):
        raise OptionError(
            "lcn changes every feature, so the images that this model was fine-tuned on could no longer be "
            "kept out of the metrics; insert it into the original backbone"
        )
    if config.insert and not config.epochs:
        logger.warning("inserted layers learn nothing without fine-tuning; add --epochs, such as --epochs 10")
    with fork_seed(config.seed):
        _replace_output_layer(source.backbone, len(labels))
        module.to(source.device, next(module.parameters()).dtype).eval()
        if config.epochs:
            module.float()  # small updates vanish in half precision
        original_names = set(dict(module.named_parameters()))
        for name in config.insert:
            module = _insert_layer(module, name, input_shape)
        backbone = create_backbone(module, input_shape)
        if not backbone.output_layers or any(layer.bias is None for layer in backbone.output_layers.layers):
            raise ModelError("the model's scores do not come from one linear layer with a bias; choose another")
        components = Components(source.preprocessing, backbone, head_class(backbone, len(labels)), labels)
    return Classifier.from_components(components), dict(module.named_parameters()).keys() - original_names


def _replace_output_layer(backbone: Backbone, num_classes: int) -> None:
    module: Any = backbone.module
    output_layers = backbone.output_layers
    if is_timm(module):
        module.reset_classifier(num_classes)
    elif [type(layer) for layer in output_layers.layers] == [nn.Linear]:
        module.set_submodule(output_layers.names[0], nn.Linear(output_layers.layers[0].in_features, num_classes))
    else:
        raise ModelError("the model does not end in a linear layer that can be replaced; add an nn.Linear")


def _insert_layer(module: nn.Module, name: str, input_shape: tuple[int, int, int]) -> nn.Module:
    try:
        return insert(module, name, example=next(module.parameters()).new_zeros(1, *input_shape)).eval()
    except NoInsertionPointError as error:
        cause = str(error).partition(". ")[0]
        raise OptionError(f"{cause}; choose a convolutional --model, such as resnet18.a1_in1k") from error
    except ValueError as error:  # such as a layer that the model has already
        raise OptionError(str(error)) from error
