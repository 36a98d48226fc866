"""The output directory of `train`: which run it holds, whether its model may be replaced, and saving to it."""

import csv
import io
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

from seewhy.errors import ResumeError
from seewhy.models.classifier import Classifier
from seewhy.models.destination import ModelDestination
from seewhy.models.factory import load
from seewhy.models.names import get_local_path
from seewhy.schemas import HISTORY_FILE, HISTORY_PLOT_FILE, CheckpointState, FineTuningSummary, TrainConfig, to_dict
from seewhy.training.config import resolve_config
from seewhy.training.fine_tuning.checkpoint import Checkpoint
from seewhy.utils.distributed import run_on_main
from seewhy.utils.text import round_float

_TRAINING_COLOR, _VALIDATION_COLOR, _GRAY = "#c1272d", "#0b6e99", "#777777"

logger = logging.getLogger(__name__)


class RunOutput:
    """The model and the checkpoint in the directory `path`. If that is None, nothing is stored."""

    def __init__(self, path: str | os.PathLike[str] | None, *, resume: bool, overwrite: bool) -> None:
        if resume and path is None:
            raise ResumeError("resume needs the model directory that the run was saving to; pass output")
        self._destination = None if path is None else ModelDestination(path, overwrite=overwrite)
        self._resume, self.overwrite = resume, overwrite
        self.checkpoint = Checkpoint(None if self._destination is None else self._destination.path)
        self.state: CheckpointState | None = None  # of the run that is resumed

    @contextmanager
    def open_run(self, given: Mapping[str, Any]) -> Iterator[TrainConfig]:
        """Reserve the directory, and yield the `given` options merged with those of the run that is resumed."""
        with nullcontext() if self._destination is None else self._destination.reserve():
            self.state = self.checkpoint.find_run(given, resume=self._resume)
            self.overwrite |= self.state is not None and self.state.overwrite
            config = resolve_config(given, None if self.state is None else self.state.config)
            try:
                yield config
            except KeyboardInterrupt:
                if config.epochs and self.checkpoint.exists():
                    logger.warning("interrupted; to continue from the last checkpoint, add --resume")
                raise

    def check_model(self, source: Classifier, config: TrainConfig) -> None:
        """Raise `OutputError` if a run from `source` must not replace what the directory holds."""
        if (destination := self._destination) is None:
            return
        destination.add_source(source.components)
        destination.overwrite = self.overwrite or self._has_own_model()
        if config.epochs:
            run_on_main(destination.check_history_files)
        # Only the images can show whether a finished model is this run's. `is_finished` checks that later.
        tuning = self._read_tuning()
        has_same_epochs = tuning.get("digest") and len(tuning["history"]) == config.epochs + 1
        if not (self._resume and self.state is None and has_same_epochs):
            run_on_main(destination.check_overwrite)

    def is_finished(self, config: TrainConfig, run_digest: str | None = None) -> bool:
        """Return whether the run to resume has saved its final model. Without `run_digest`, if `config` shows it."""
        if not self._resume or (destination := self._destination) is None:
            return False
        saved_digest = self._read_tuning().get("digest")
        if not config.epochs and not saved_digest:
            raise ResumeError(f"there is no run to resume in {destination.path}; to start one, add --epochs")
        if self.state is not None:
            # A run that was killed after its final save repeats the last step, unless it replaced its source.
            is_in_place = get_local_path(config.model) == destination.path
            return is_in_place and bool(saved_digest) and self._has_own_model()
        if run_digest not in (None, saved_digest):
            run_on_main(destination.check_overwrite)
            return False
        return run_digest is not None or not config.epochs

    def load_finished_model(self, **load_options: Any) -> Classifier:
        assert self._destination is not None
        logger.info("This run has finished already.")
        self.checkpoint.remove_files()
        return load(self._destination.path, **load_options)

    def save_model(self, classifier: Classifier, config: TrainConfig) -> None:
        """Save the final model. A run without epochs leaves the checkpoint of another run in place."""
        if not config.epochs:
            self.checkpoint.remove_local_paths()
        run_on_main(lambda: self._write_model(classifier))
        if config.epochs:
            self.checkpoint.remove_files()

    def save_stopped_model(self, classifier: Classifier, best_epoch: int) -> str:
        """Save the best epoch so far, unless that would replace a model. Return a sentence that says which."""
        subject, destination = f"The best so far, epoch {best_epoch}, is", self._destination
        if destination is None:
            return f"{subject} this error's `classifier`"

        def save_if_empty() -> str:
            if destination.has_model():
                return f"The previous model in {destination.path} is unchanged"
            self._write_model(classifier)
            return f"{subject} saved in {destination.path}"

        return run_on_main(save_if_empty) + "; --resume continues from the last good checkpoint"

    def _has_own_model(self) -> bool:
        """Return whether the checkpoint's run saved the model: its epochs are the checkpoint's first ones.

        Each epoch records its duration, so no other run has the same ones.
        """
        if not (history := self._read_tuning().get("history")) or not self.checkpoint.exists():
            return False
        own_history = self.state.progress.history if self.state and self.state.progress else []
        return bool(history[1:] == list(map(to_dict, own_history[1 : len(history)])))

    def _read_tuning(self) -> dict[str, Any]:
        return (self._destination and self._destination.read_tuning()) or {}

    def _write_model(self, classifier: Classifier) -> None:
        if self._destination is not None:
            tuning = classifier.summary.tuning if classifier.summary else None
            files = {HISTORY_FILE: _encode_history(tuning), HISTORY_PLOT_FILE: _plot_history(tuning)} if tuning else {}
            self._destination.save(classifier.components, files)


def _encode_history(tuning: FineTuningSummary) -> bytes:
    rows = [to_dict(metrics) | {"kept": int(metrics.epoch == tuning.kept)} for metrics in tuning.history]
    csv.writer(buffer := io.StringIO()).writerows([rows[0], *(map(round_float, row.values()) for row in rows)])
    return buffer.getvalue().encode()


def _plot_history(tuning: FineTuningSummary) -> bytes:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    history = tuning.history
    epochs = [metrics.epoch for metrics in history]
    figure = Figure(figsize=(10, 3.6), dpi=100)
    losses, accuracies = figure.subplots(1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.14})
    losses.plot(epochs[1:], [row.train_loss for row in history[1:]], ".-", color=_TRAINING_COLOR, label="training")
    losses.plot(epochs, [row.val_loss for row in history], ".-", color=_VALIDATION_COLOR, label="validation")
    losses.set(title="Loss", ylim=(0, None))
    accuracies.plot(epochs, [row.val_accuracy for row in history], ".-", color=_VALIDATION_COLOR)
    accuracies.axhline(history[0].val_accuracy, color=_GRAY, linewidth=1, label="frozen backbone")
    accuracies.set_title(f"Accuracy on {tuning.held_out:,} validation images")
    accuracies.yaxis.set_major_formatter(PercentFormatter(1))
    for axes in (losses, accuracies):
        axes.axvline(tuning.kept, color=_GRAY, linestyle=":", label="kept" if axes is accuracies else None)
        axes.set_xlabel("Epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()
