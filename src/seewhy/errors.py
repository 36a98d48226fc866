"""Errors that the user can fix. Any other exception is a bug in seewhy or in the caller's model."""

from typing import Any


class SeewhyError(ValueError):
    """A problem with the user's files or options. The message names the cause and the remedy."""


class OptionError(SeewhyError):
    """An option has an invalid value, or conflicts with another option or with the model."""


class DependencyError(SeewhyError):
    """An optional library is not installed."""


class DatasetError(SeewhyError):
    """The images, labels or annotations are missing, ambiguous or too few."""


class UnreadableError(SeewhyError):
    """One input file cannot be decoded. Commands report it and continue with the others."""


class OutputError(SeewhyError):
    """An output path is refused, or writing to it failed."""


class OverwriteError(OutputError):
    """The output directory holds a fine-tuned or compressed model, and `overwrite` was not passed."""


class OutputInUseError(OutputError):
    """Another run is writing to the output directory."""


class ModelError(SeewhyError):
    """The model cannot be found or built, or does not support the operation."""


class ModelFormatError(ModelError):
    """A saved model is damaged, inconsistent, or of a newer format version."""


class DownloadError(ModelError):
    """A model cannot be downloaded."""


class StaleCalibrationError(ModelError):
    """The weights have changed since the unknown threshold was set."""


class NoFeatureGridError(ModelError):
    """The model has no spatial features from which a map could be computed."""


class NonFiniteError(ModelError):
    """The model returned NaN or infinity."""


class OutOfMemoryError(SeewhyError):
    """A batch does not fit into the device's memory."""


class ExportError(SeewhyError):
    """The model cannot be converted to ONNX, or the file does not reproduce its outputs."""


class ResumeError(SeewhyError):
    """A checkpoint is missing or damaged, or conflicts with the requested run."""


class StoppedError(SeewhyError):
    """Fine-tuning stopped early. `classifier` holds the best epoch so far, ready for use."""

    def __init__(self, message: str, classifier: Any = None) -> None:
        super().__init__(message)
        self.classifier = classifier


def summarize_exception(error: BaseException, max_length: int = 200) -> str:
    """Return the type and the message of a library's exception on one line, for use in a message of ours."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:max_length]
