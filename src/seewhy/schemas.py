"""Every key that is stored in a model directory, a checkpoint or an ONNX file, or printed as JSON.

A key is its field's name unless `field(name=...)` gives another. Released keys never change: the golden files of
tests/test_schemas.py fail if one does. A new field needs a default, so that older files still decode.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from seewhy import defaults
from seewhy.errors import ModelFormatError

type Interval = tuple[float, float]
type ImageSize = tuple[Annotated[int, Meta(gt=0)], Annotated[int, Meta(gt=0)]]  # height, width

# The files of a model directory.
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
CALIBRATION_FILE = "calibration.safetensors"
HISTORY_FILE = "history.csv"
HISTORY_PLOT_FILE = "history.png"
CHECKPOINT_DIRECTORY = "seewhy-checkpoint"
CHECKPOINT_STATE_FILE = "run.json"

# Prefixes of the tensors in the calibration file, and the key of the `CalibrationHeader` in its metadata.
DETECTOR_PREFIX = "detector."
TRAINING_PREFIX = "training."
INHERITED_TENSOR = TRAINING_PREFIX + "inherited.gaps"  # one element for each image that trained the backbone
CALIBRATION_HEADER_KEY = "model"
# The prefix of a head's own tensors in the weights file. The linear head has none.
HEAD_PREFIX = "seewhy_head."

# The inputs and outputs of an ONNX file. The last two inputs are optional.
ONNX_FORMAT_VERSION = 1
ONNX_PIXELS, ONNX_CLASSES, ONNX_WITH_MAP = "pixels", "classes", "with_map"
ONNX_MAP = "map"
ONNX_OUTPUTS = {  # output name: field of `ModelOutput`
    "probabilities": "probabilities",
    "unknown": "is_unknown",
    "unknown_score": "unknown_score",
    "raw_score": "raw_score",
    ONNX_MAP: "score_map",
}


def to_dict(record: object) -> dict[str, Any]:
    """Return `record` by its stored keys, as values that `json.dumps` accepts."""
    return msgspec.to_builtins(record, str_keys=True)


def from_dict[T](values: object, schema: type[T]) -> T:
    """Return decoded JSON as a `schema`, ignoring unknown keys. Raises `msgspec.ValidationError`."""
    return msgspec.convert(values, schema, str_keys=True)


def check_format_version(path: object, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version > max_version:
        raise ModelFormatError(
            f"{path} has format_version {version}, and this release reads up to {max_version}; upgrade seewhy"
        )


class IntensityRange(Struct, frozen=True):
    """The stored values that map to black and white, for images of more than 8 bits."""

    black: float
    white: float


class Preprocessing(Struct, frozen=True):
    """How an image becomes a model's input. The full image is resized to `size`; nothing is cropped."""

    size: ImageSize
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)  # ImageNet's; one value for a grayscale model
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    intensity_range: IntensityRange | None = field(name="levels", default=None)

    @property
    def input_shape(self) -> tuple[int, int, int]:
        """The (C, H, W) of a normalized image."""
        return len(self.mean), *self.size


class ClassMetrics(Struct, frozen=True):
    """The classification metrics of one class."""

    count: int
    accuracy: float  # recall
    precision: float | None  # None if the class was never predicted
    f1: float
    confused_with: str | None  # the most frequent wrong prediction


class EpochMetrics(Struct, frozen=True):
    """One row of the fine-tuning history. Epoch 0 is the frozen backbone with its fitted head."""

    epoch: int
    updates: int  # cumulative
    pictures: int  # the number of images that this epoch trained on
    seconds: float  # cumulative
    train_loss: float | None  # mean cross-entropy on the augmented images
    val_loss: float  # class-balanced cross-entropy at the best temperature
    val_accuracy: float


class FineTuningSummary(Struct, frozen=True):
    """The history of a fine-tuning run."""

    sampler: str
    held_out: int  # the number of validation images
    kept: int  # the epoch that the weights are from
    history: list[EpochMetrics]
    digest: str | None  # of the run's options, images and backbone; None if it stopped early


class TrainingSummary(Struct, frozen=True):
    """What `train` measured. Every metric comes from images that the evaluated weights were not fitted on."""

    backbone: str
    head: str
    pictures: int  # the number of training images
    distinct: int  # the same, with each group of near-duplicates counted once
    reused: int  # images whose features came from the cache
    accuracy: float
    accuracy_interval: Interval  # 95%
    balanced_accuracy: float
    per_class: dict[str, ClassMetrics]
    validation_accuracy: float | None  # on the val split, if the data has one
    held_out: int | None = None  # the number of images behind the metrics; None if all were cross-validated
    tuning: FineTuningSummary | None = None

    def weakest(self, count: int = 3) -> dict[str, ClassMetrics]:
        """Return the `count` classes with the lowest accuracy, omitting those without errors."""
        ranked = sorted(self.per_class.items(), key=lambda item: item[1].accuracy)
        return {label: metrics for label, metrics in ranked[:count] if metrics.accuracy < 1}


class ModelCost(Struct, frozen=True):
    """The cost and accuracy of one model, on the machine that ran `compress`."""

    latency: dict[int, float]  # seconds for a batch, by batch size
    operations: int  # multiply-adds for one image
    size: int  # bytes of weights
    input_size: ImageSize
    accuracy: float


class Compression(Struct, frozen=True):
    """What `compress` did and measured. Accuracies are top-`topk` on validation images; intervals are 95%."""

    before: ModelCost
    after: ModelCost
    lossless_latency: dict[int, float]  # with only the batch norms folded and the weights packed
    faster: bool  # if False, the model is the original, unchanged
    pictures: int  # the number of validation images
    topk: int
    max_drop: float
    drop_interval: Interval  # of the counted drop
    expected_drop: float  # weighted by the original's calibrated confidence in the changed predictions
    expected_drop_interval: Interval
    drift: float  # the fraction of the original features' variance that is lost
    changes: dict[str, str]  # by layer
    left_alone: dict[str, str]  # the reason, by unchanged layer

    @property
    def drop(self) -> float:
        return self.before.accuracy - self.after.accuracy

    def speedup(self, batch_size: int = 1) -> float:
        return self.before.latency[batch_size] / self.after.latency[batch_size]


class OpenSetConfig(Struct, frozen=True):
    """The unknown detector, apart from its tensors."""

    reject_rate: float
    scorers: dict[str, dict[str, Any]]  # constructor options, by scorer name
    weights_digest: str  # of the weights that the detector was fitted to


class HeadConfig(Struct, frozen=True):
    """A head other than the linear one. timm's keys are nested here, so that timm refuses the directory."""

    name: str
    options: dict[str, Any]
    backbone: dict[str, Any]


class ModelConfig(Struct, frozen=True):
    """seewhy's keys in config.json. timm's keys stand beside them."""

    format_version: int
    seewhy_version: str
    preprocessing: Preprocessing
    recipe: list[dict[str, Any]]  # see `seewhy.nn.recipe`
    decomposition: dict[str, Any]  # see `seewhy.decomposition.recipe`
    compression: Compression | None
    open_set: OpenSetConfig | None
    box_threshold: float | None
    label_names: list[str]
    label_aliases: dict[str, list[str]]
    summary: TrainingSummary | None
    calibration_digest: str | UnsetType = UNSET  # SHA-256 of the calibration file; absent in release 0.1
    original_digest: str | UnsetType = UNSET  # of the weights that `compress` started from
    head: HeadConfig | UnsetType = UNSET


class CalibrationHeader(Struct, frozen=True):
    """Identifies the model that a calibration file belongs to. Files of release 0.1 have none."""

    weights_digest: str | None  # None without an unknown threshold
    preprocessing: Preprocessing


class TrainingTensors(Struct, frozen=True):
    """The tensors under `TRAINING_PREFIX`; see `seewhy.models.training_record`."""

    folds: Any
    fold_weights: Any = field(name="weights")
    fold_biases: Any = field(name="biases")
    embeddings: Any = field(name="own.sketches")
    neighbor_distances: Any = field(name="own.gaps")
    inherited_embeddings: Any = field(name="inherited.sketches")
    inherited_neighbor_distances: Any = field(name="inherited.gaps")
    shrinkage: Any = None
    inverse_temperature: Any = field(name="sharpness", default=None)


class ThresholdConfig(Struct, frozen=True):
    """The unknown threshold of an ONNX file."""

    method: str
    reject_rate: float
    reference: list[float]  # the sorted scores of held-out in-distribution images


class OnnxMetadata(Struct, frozen=True):
    """The metadata properties of an ONNX file. Each value is encoded as JSON separately."""

    format_version: int
    seewhy_version: str
    labels: list[str]
    label_aliases: dict[str, list[str]]
    preprocessing: Preprocessing
    box_threshold: float
    unknown_threshold: ThresholdConfig | UnsetType = UNSET


class TrainConfig(Struct, frozen=True):
    """The options of `seewhy.train` that a checkpoint remembers. Their order enters the run's digest."""

    model: str | None = defaults.BACKBONE  # None for a module in memory
    epochs: int = 0
    insert: tuple[str, ...] = ()
    sampler: str = "uniform"
    lr: float | None = None
    unfreeze: int | None = None
    scratch: bool = False
    augment: str = "light"
    hflip: float = 0.0
    keep: str | None = None  # None means "best"
    output_stride: int | None = None
    seed: int = 0
    img_size: int | None = None
    batch_size: int | None = None
    amp: bool | None = None
    reject_rate: float = defaults.REJECT_RATE
    method: str = "auto"
    unknowns: tuple[str, ...] = ()  # those that are files


class InputDigests(Struct, frozen=True):
    """Identifies what a fine-tuning run started from."""

    dataset: str = field(name="pictures")  # the images with their labels
    backbone: str


class TrainingProgress(Struct):
    """The position of a fine-tuning run."""

    history: list[EpochMetrics]
    best_epoch: int = field(name="kept", default=0)
    update_count: int = field(name="updates", default=0)
    seconds: float = 0.0
    sample_count: int = field(name="done", default=0)  # within the current epoch
    loss_sum: float = 0.0  # within the current epoch


class CheckpointState(Struct, frozen=True):
    """run.json of a checkpoint. `config` holds no local path."""

    config: TrainConfig = field(name="request")
    inputs: InputDigests
    validation_rows: list[int] = field(name="held_out")
    progress: TrainingProgress | None = None  # None until the first weights are saved
    overwrite: bool = False
    paths_id: Annotated[str, Meta(pattern="^[0-9a-f]+$")] | None = (
        None  # names the `LocalPaths` file in the user's cache directory
    )
    local_options: tuple[str, ...] = ()  # the options whose values are in that file


class LocalPaths(Struct, frozen=True):
    """The options of an unfinished run that hold local paths. They are stored outside the model directory."""

    model: str | None
    unknowns: tuple[str, ...]


class RankedClass(Struct, frozen=True):
    """An element of a prediction's `top`."""

    label: str
    confidence: float


class PredictionRecord(Struct, frozen=True):
    """One line of `predict --format jsonl`."""

    path: str | None
    label: str | None
    best_guess: str | None
    confidence: float | None
    unknown_score: float | None
    box: tuple[int, int, int, int] | None
    error: str | None
    boxes: tuple[tuple[int, int, int, int], ...] | UnsetType = UNSET  # with --boxes
    top: tuple[RankedClass, ...] | UnsetType = UNSET  # with --topk


class OpenSetMetrics(Struct, frozen=True, omit_defaults=True):
    """`open_set` of an evaluation. The first four need both in- and out-of-distribution images."""

    auroc: float | None = None
    fpr95: float | None = None
    oscr: float | None = None
    macro_f1: float | None = None
    known_rejected: float | None = None
    unknown_rejected: float | None = None


class LocalizationMetrics(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """`localization` of an evaluation. The first seven need boxes, and the next two need masks."""

    max_box_acc: float | None = None
    max_box_acc_v2: float | None = None
    gt_known: float | None = None
    top1: float | None = None
    main_box: float | None = None
    threshold: float | None = None
    image_count: int | None = field(name="pictures", default=None)
    pxap: float | None = None
    mask_count: int | None = field(name="masks", default=None)
    problems: list[str]


class FaithfulnessMetrics(Struct, frozen=True):
    """`faithfulness` of an evaluation: the mean areas under the deletion and insertion curves."""

    deletion: float
    insertion: float
    method: str
    image_count: int = field(name="pictures")


class Evaluation(Struct, frozen=True):
    """The result of `evaluate`. Rates run from 0 to 1. A metric is None if the data does not allow it."""

    pictures: int  # the number of images of the model's classes
    unknown_pictures: int  # the number of images of other classes
    accuracy: float | None  # top-1, on the images of the model's classes
    accuracy_interval: Interval | None  # 95%
    balanced_accuracy: float | None
    per_class: dict[str, ClassMetrics]
    open_set: dict[str, float] | None  # by the keys of `OpenSetMetrics`
    localization: dict[str, Any] | None  # by the keys of `LocalizationMetrics`
    faithfulness: dict[str, Any] | None  # by the keys of `FaithfulnessMetrics`
    unreadable: dict[str, str]  # the reason, by file

    def to_dict(self) -> dict[str, Any]:
        """Return what `evaluate --format json` prints."""
        return {key: value for key, value in to_dict(self).items() if value is not None}
