"""Printing the results of training, calibration and evaluation."""

from typing import TYPE_CHECKING

from seewhy.cli.terminal import format_command, measure_width, print_row
from seewhy.schemas import ClassMetrics, Evaluation, FineTuningSummary
from seewhy.utils.text import escape_controls, format_names

if TYPE_CHECKING:
    from seewhy.models.classifier import Classifier

# The name and the description of each metric, by its key.
_OPEN_SET_LINES = {
    "known_rejected": ("Known rejected", "of the images of the model's classes were called unknown"),
    "unknown_rejected": ("Unknown rejected", "of the images of other classes were called unknown"),
    "auroc": ("AUROC", ""),
    "fpr95": ("FPR95", "of the unknowns are accepted when 95% of the known images are"),
    "oscr": ("OSCR", ""),
    "macro_f1": ("Macro-F1", "with unknown as one more class"),
}
_LOCALIZATION_LINES = {
    "main_box": ("Main box", "of {pictures:,} main boxes have an IoU of 0.5 or more, given the true class"),
    "gt_known": ("GT-known", "the same for the protocol's largest contour, at the threshold {threshold:g}"),
    "top1": ("Top-1 localization", "with the class correct too"),
    "max_box_acc": ("MaxBoxAcc", "GT-known at its best threshold"),
    "max_box_acc_v2": ("MaxBoxAccV2", "any contour; the mean for IoUs of 0.3, 0.5 and 0.7"),
    "pxap": ("PxAP", "on {masks:,} masks"),
}


def print_metric(name: str, value: str, description: str = "") -> None:
    print_row([name, value, description], [18, -6, 0])


def print_training(classifier: "Classifier") -> None:
    if (summary := classifier.summary) is None:
        return
    cached = f" ({summary.reused:,} reused from the cache)" if summary.reused else ""
    print(f"Trained on {summary.pictures:,} images{cached} of {len(classifier.labels):,} classes:")
    print(escape_controls(format_names(classifier.labels, 4)))
    if summary.distinct < summary.pictures:
        print(f"{summary.distinct:,} are distinct; the others are near-duplicates, and were held out with them.")
    if (scale := classifier.preprocessing.intensity_range) is not None:
        print(f"Images of more than 8 bits are read with an intensity range of {scale.black:g} to {scale.white:g}.")
    print()
    if summary.tuning is not None:
        _print_tuning(summary.tuning)
    basis = "cross-validated" if summary.held_out is None else f"on {summary.held_out:,} held-out images"
    _print_accuracy(summary.accuracy, summary.accuracy_interval, summary.balanced_accuracy, basis)
    if summary.validation_accuracy is not None:
        print_metric("Validation", f"{summary.validation_accuracy:.1%}", "accuracy on the val images")
    print_threshold(classifier)
    weakest = summary.weakest()
    print("\nWeakest classes:" if weakest else "\nNo class is weakest: every held-out image was classified correctly.")
    for label, metrics in weakest.items():
        description = f"of {metrics.count:,}, most often taken for {metrics.confused_with}"
        print_row(["", label, f"{metrics.accuracy:.0%}", description], [0, measure_width(weakest), -4, 0])


def print_threshold(classifier: "Classifier") -> None:
    if (detector := classifier.detector) is not None:
        description = "of the images of known classes will be called unknown"
        print_metric("Reject rate", f"{detector.expected_reject_rate:.1%}", description)
        print_metric("Unknown scorer", "", detector.method)
    if classifier.box_threshold is not None:
        print_metric("Box threshold", f"{classifier.box_threshold:.2f}", "tuned on ground-truth boxes")


def print_next_step(output: str, *, boxes: bool = True) -> None:
    print(f"\nSaved to {escape_controls(output)}. Next:")
    print(f"  {format_command('predict', output, 'YOUR_IMAGES', *['--boxes'] * boxes)}")


def print_evaluation(evaluation: Evaluation, *, per_class: bool = True) -> None:
    if evaluation.per_class and per_class:
        _print_classes(evaluation.per_class)
    if evaluation.accuracy is not None and evaluation.accuracy_interval is not None:
        basis = f"on {evaluation.pictures:,} images"
        _print_accuracy(evaluation.accuracy, evaluation.accuracy_interval, evaluation.balanced_accuracy, basis)
    for lines, metrics in ((_OPEN_SET_LINES, evaluation.open_set), (_LOCALIZATION_LINES, evaluation.localization)):
        for key, (name, description) in lines.items():
            if metrics and key in metrics:
                print_metric(name, f"{metrics[key]:.1%}", description.format(**metrics))
    if (areas := evaluation.faithfulness) is not None:
        print_metric(
            "Deletion", f"{areas['deletion']:.3f}", "lower is better; {pictures} {method} maps".format(**areas)
        )
        print_metric("Insertion", f"{areas['insertion']:.3f}", "higher is better")


def _print_accuracy(accuracy: float, interval: tuple[float, float], balanced: float | None, basis: str) -> None:
    print_metric("Accuracy", f"{accuracy:.1%}", f"{basis}; 95% interval {interval[0]:.1%} to {interval[1]:.1%}")
    print_metric("Balanced accuracy", f"{balanced:.1%}", "each class counting equally")


def _print_tuning(tuning: FineTuningSummary) -> None:
    if not tuning.kept:
        print(f"No epoch beat the frozen backbone on {tuning.held_out:,} held-out images, so that is kept.\n")
        return
    print_metric(
        "Kept epoch", str(tuning.kept), f"of {len(tuning.history) - 1}; see history.png in the model directory"
    )
    print_metric("Before fine-tuning", f"{tuning.history[0].val_accuracy:.1%}", "accuracy of the frozen backbone")


def _print_classes(per_class: dict[str, ClassMetrics]) -> None:
    widths = [measure_width([*per_class, "class"]), -8, -8, -9, -6, 0]
    print_row(["class", "images", "accuracy", "precision", "F1", "most often taken for"], widths)
    for label, metrics in per_class.items():
        rates = ["-" if rate is None else f"{rate:.1%}" for rate in (metrics.accuracy, metrics.precision, metrics.f1)]
        print_row([label, f"{metrics.count:,}", *rates, metrics.confused_with or ""], widths)
    print()
