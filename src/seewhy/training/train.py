"""The command `train`: a frozen or fine-tuned backbone, under a calibrated head with an unknown threshold."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from seewhy.data.datasets import Data, read_splits
from seewhy.data.images import get_source_path
from seewhy.data.sources import Sources, expand_sources
from seewhy.errors import OptionError, ResumeError
from seewhy.models.classifier import Classifier
from seewhy.models.factory import Model
from seewhy.models.heads import HEADS, LinearHead
from seewhy.options import RuntimeOptions
from seewhy.training.config import parse_options
from seewhy.training.output import RunOutput
from seewhy.training.run import TrainingRun
from seewhy.utils.distributed import together

logger = logging.getLogger(__name__)


def train(
    data: Data,
    output: str | os.PathLike[str] | None = None,
    *,
    model: Model | None = None,
    head: str = "linear",
    epochs: int | None = None,
    insert: str | Sequence[str] | None = None,
    sampler: str | None = None,
    resume: bool = False,
    lr: float | None = None,
    unfreeze: int | None = None,
    scratch: bool | None = None,
    augment: str | None = None,
    hflip: float | None = None,
    keep: str | None = None,
    output_stride: int | None = None,
    reject_rate: float | None = None,
    method: str | None = None,
    unknowns: Sources | None = None,
    seed: int | None = None,
    cache: bool = True,
    overwrite: bool = False,
    **options: Any,
) -> Classifier:
    """Return a classifier for `data`, with its metrics in `.summary`, and save it to `output` if that is given.

    An option that is None has its default, or with `resume` the value of the unfinished run. Under `torchrun` or
    `accelerate launch` the processes divide the work, so each must make the same call.

    Args:
        data: A directory of class directories, a CSV of path and label, or (image, label) pairs. Of data with
            splits, train is fitted, val is measured and test is not read.
        model: The backbone: a timm name (by default DINOv2-small), a model directory, or a module, which is
            left unchanged.
        head: A name in `seewhy.models.heads.HEADS`.
        epochs: Fine-tune the backbone for this many epochs. By default it stays frozen.
        insert: Layers to insert into the backbone, by their names in `seewhy.nn.LAYERS`.
        sampler: "uniform" (the default), "curriculum", "spl", "spld" or "spl-advise".
        resume: Continue the unfinished run in `output`, whose options are remembered.
        lr: The last block's peak learning rate; by default chosen for the model and the batch size.
        unfreeze: Train only this many of the last blocks; by default all.
        scratch: Start from random weights. A module is taken to have those already.
        augment: "none", "light" (the default: shift and zoom) or "strong" (also rotation, contrast and brightness).
        hflip: The probability of mirroring an image; by default 0.
        keep: The epoch to return: "best" (the default), with the frozen backbone as epoch 0, or "last".
        output_stride: 8 or 16 gives a CNN finer feature maps.
        reject_rate: The fraction of in-distribution images that may be called unknown; by default 0.05.
        method: The unknown scorer, by default "auto"; see `seewhy.calibrate`.
        unknowns: Example images of no class, which guide the choice of scorer.
        seed: Fixes the folds, the validation images, the order and the augmentation; by default 0.
        cache: Reuse the features of images from previous runs.
        overwrite: Allow replacing an unrelated fine-tuned or compressed model in `output`.
        options: See `RuntimeOptions`.

    Raises:
        OverwriteError: If `output` holds an unrelated fine-tuned or compressed model, unless `overwrite` is true.
        OutputInUseError: If another run is writing to `output`.
        ResumeError: If the options, the images or the backbone conflict with those of the unfinished run.
        StoppedError: If the loss becomes NaN or memory runs out. It holds the best `classifier` so far.
    """
    runtime = RuntimeOptions(**options)
    unknown_sources = [] if unknowns is None else list(expand_sources(unknowns))
    given = parse_options(
        epochs=epochs,
        insert=insert,
        sampler=sampler,
        lr=lr,
        unfreeze=unfreeze,
        scratch=scratch,
        augment=augment,
        hflip=hflip,
        keep=keep,
        output_stride=output_stride,
        seed=seed,
        reject_rate=reject_rate,
        method=method,
        unknowns=None if unknowns is None else tuple(filter(None, map(get_source_path, unknown_sources))),
        **{name: options.get(name) for name in ("img_size", "batch_size", "amp")},
    )
    if model is not None:
        given["model"] = None if isinstance(model, nn.Module) else os.fspath(model)
    if head not in HEADS:
        raise OptionError(f"head is {head!r}; choose from {', '.join(HEADS)}")
    if (epochs or resume) and not issubclass(HEADS[head], LinearHead):
        raise OptionError(f"head is {head!r}, but only the linear head can be fine-tuned; omit head or epochs")
    run_output = RunOutput(output, resume=resume, overwrite=overwrite)
    splits = read_splits(data)  # before the output is created, since it may lie inside the data
    with together(runtime.device), run_output.open_run(given) as config:
        if run_output.is_finished(config):
            if given.keys() & {"reject_rate", "method", "unknowns"}:
                logger.warning("a finished run keeps its unknown threshold; to change it, use calibrate")
            return run_output.load_finished_model(device=runtime.device)
        source = model if isinstance(model, nn.Module) else config.model
        if source is None:
            raise ResumeError("the unfinished run started from a module in memory; pass it as model again")
        runtime = replace(runtime, img_size=config.img_size, batch_size=config.batch_size, amp=bool(config.amp))
        examples = unknown_sources or config.unknowns
        return TrainingRun(source, HEADS[head], splits, examples, config, runtime, run_output, cache).train_model()
