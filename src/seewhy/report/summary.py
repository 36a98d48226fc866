"""The summary at the top of the page: the headline metrics with 95% intervals, and the findings of the checks."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import bdtr as binomial_cdf

from seewhy.openset.threshold import Threshold
from seewhy.report.contents import ReportContents, ResultCounts, summarize_bin
from seewhy.schemas import Evaluation, TrainingSummary
from seewhy.utils.statistics import wilson_interval

_MAX_INTERVAL_WIDTH, _MAX_CONFIDENCE_ERROR, _MIN_DETECTION_RATE = 0.15, 0.05, 0.8
# A class is weak if its accuracy is this far below the mean, and significantly so after a Bonferroni correction.
_WEAK_CLASS_MARGIN = 0.1
# The images have drifted if their mean unknown score is significantly above this. In distribution, it is 0.5.
_DRIFT_THRESHOLD = 0.55
_SECONDARY_METRICS = {
    "fpr95": "FPR95",
    "oscr": "OSCR",
    "macro_f1": "Macro-F1, with unknown as a class",
    "gt_known": "GT-known localization",
    "top1": "Top-1 localization",
    "max_box_acc": "MaxBoxAcc",
    "max_box_acc_v2": "MaxBoxAccV2",
    "pxap": "PxAP",
    "deletion": "Deletion, lower is better",
    "insertion": "Insertion, higher is better",
}


class Headline(NamedTuple):
    name: str
    value: float
    interval: tuple[float, float] | None
    note: str


class Finding(NamedTuple):
    level: Literal["warn", "note", "good"]
    title: str
    text: str
    section: str | None = None  # the ID of the section with the details


def format_count(count: int, noun: str = "image", plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def compute_balanced_interval(accuracy: float, counts: Sequence[int]) -> tuple[float, float]:
    """Return the Wilson interval of a mean over classes of `counts` images, at its effective sample size."""
    return wilson_interval(accuracy, max(round(len(counts) ** 2 / sum(1 / count for count in counts)), 1))


def compute_auroc_interval(auroc: float, known_count: int, unknown_count: int) -> tuple[float, float]:
    """Return the score interval of Newcombe (2006), whose width is positive even at an `auroc` of 1."""
    areas = np.linspace(0, 1, 4001)
    covariance = ((known_count + unknown_count) / 2 - 1) * ((1 - areas) / (2 - areas) + areas / (1 + areas))
    variance = areas * (1 - areas) * (1 + covariance) / (known_count * unknown_count)
    plausible = np.append(areas[(areas - auroc) ** 2 <= 1.96**2 * variance], auroc)
    return float(plausible.min()), float(plausible.max())


def get_secondary_metrics(evaluation: Evaluation) -> dict[str, float]:
    """Return the metrics that have no headline, by display name."""
    values = (evaluation.open_set or {}) | (evaluation.localization or {}) | (evaluation.faithfulness or {})
    return {name: values[key] for key, name in _SECONDARY_METRICS.items() if key in values}


def compute_headlines(contents: ReportContents) -> list[Headline]:
    counts, evaluation = contents.counts, contents.evaluation
    headlines = _iter_evaluation_headlines(counts, evaluation) if evaluation else _iter_prediction_headlines(counts)
    return list(filter(None, headlines))


def compute_findings(contents: ReportContents) -> list[Finding]:
    """Return the results of the checks, warnings first."""
    counts, evaluation, training = contents.counts, contents.evaluation, contents.training
    if counts.threshold is None:
        text = "The model has no unknown threshold; seewhy calibrate gives it one."
        unknown_findings = [Finding("note", "It never says unknown", text)]
    else:
        check_unknowns = _check_drift if evaluation is None else _check_rejections
        unknown_findings = list(check_unknowns(counts, counts.threshold))
    if evaluation is None:
        text = "These images have no labels; seewhy evaluate measures it on labeled ones."
        prefix = "" if training is None else f"Training expected {training.accuracy:.1%}. "
        findings = [*unknown_findings, Finding("note", "Accuracy is not measured here", prefix + text)]
    else:
        findings = [
            *_check_duplicates(contents),
            *_check_accuracy(evaluation, training),
            *_check_classes(evaluation, counts.num_classes),
            *unknown_findings,
            *_check_confidence(counts.confidence_bins),
        ]
    if count := contents.audit.mislabeled_count:
        text = "The model finds another class far more probable for these images."
        findings.append(Finding("warn", f"{format_count(count, 'label')} to check", text, "mislabeled"))
    if count := contents.unreadable_count:
        text = "No metric here includes them."
        findings.append(Finding("warn", format_count(count, "unreadable file"), text, "about"))
    return sorted(findings, key=lambda finding: ("warn", "note", "good").index(finding.level))


def _create_rate(name: str, count: int, total: int, note: str) -> Headline | None:
    if not total:
        return None
    return Headline(name, count / total, wilson_interval(count / total, total), f"{count:,} of {total:,} {note}")


def _iter_prediction_headlines(counts: ResultCounts) -> Iterator[Headline | None]:
    total, rejected, bins = counts.count_images(), counts.count_images(rejected=True), counts.confidence_bins
    if counts.threshold is not None:
        yield _create_rate("Labeled", total - rejected, total, "images got a class")
        yield _create_rate("Called unknown", rejected, total, "look like none of the classes")
    if labeled := total - rejected:
        yield Headline("Mean confidence", bins[:, 1].sum() / labeled, None, "in the predicted labels")
        uncertain = int(bins[: len(bins) // 2, 0].sum())
        yield _create_rate("Uncertain", uncertain, labeled, "labels have a confidence under 50%")


def _iter_evaluation_headlines(counts: ResultCounts, evaluation: Evaluation) -> Iterator[Headline | None]:
    count, known, other = counts.count_images, evaluation.pictures, evaluation.unknown_pictures
    yield _create_rate("Accuracy", count(correct=True), known, "best guesses are correct")
    if (accuracy := evaluation.balanced_accuracy) is not None:
        sizes = [metrics.count for metrics in evaluation.per_class.values()]
        note = f"the mean over {format_count(len(sizes), 'class', 'classes')}"
        yield Headline("Balanced accuracy", accuracy, compute_balanced_interval(accuracy, sizes), note)
    if counts.threshold is not None:
        correct, accepted = count(correct=True, rejected=False), count(rejected=False)
        yield _create_rate("Correct when accepted", correct, accepted, "predicted labels")
        yield _create_rate("Known rejected", count(known=True, rejected=True), known, "were called unknown")
        yield _create_rate("Unknown rejected", count(known=False, rejected=True), other, "of other classes")
    if (auroc := (evaluation.open_set or {}).get("auroc")) is not None:
        note = "how well the score separates the two"
        yield Headline("AUROC", auroc, compute_auroc_interval(auroc, known, other), note)
    if "main_box" in (localization := evaluation.localization or {}):
        total = localization["pictures"]
        hits = round(localization["main_box"] * total)
        yield _create_rate("Box accuracy", hits, total, "have an IoU of 0.5 or more")


def _check_duplicates(contents: ReportContents) -> Iterator[Finding]:
    audit, counts = contents.audit, contents.counts
    if audit.duplicate_count:
        remaining, text = counts.count_images(known=True) - audit.known_duplicate_count, "They inflate the metrics."
        if audit.known_duplicate_count > remaining:
            text = "The metrics here say little about new images; evaluate on some that it has not seen."
        elif remaining:
            accuracy = (counts.count_images(correct=True) - audit.correct_duplicate_count) / remaining
            text = f"They can inflate the metrics. On the other {remaining:,}, accuracy is {accuracy:.1%}."
        title = f"{format_count(audit.duplicate_count, 'duplicate')} of training images"
        yield Finding("warn", title, text, "duplicates")
    elif audit.compares_features or audit.compares_pixels:
        yield Finding("good", "No duplicates of training images", "None was found among these.", "duplicates")


def _check_accuracy(evaluation: Evaluation, training: TrainingSummary | None) -> Iterator[Finding]:
    if evaluation.accuracy_interval is None:
        return
    (low, high), total = evaluation.accuracy_interval, evaluation.pictures
    baseline = max(metrics.count for metrics in evaluation.per_class.values()) / total
    if len(evaluation.per_class) > 1 and low <= baseline:
        text = f"Always predicting the most frequent class would be correct {baseline:.0%} of the time."
        yield Finding("warn", "Not clearly better than guessing", text, "classes")
    if high - low > _MAX_INTERVAL_WIDTH:
        text = f"On {format_count(total)}, the true accuracy may lie anywhere from {low:.0%} to {high:.0%}."
        yield Finding("note", "Few test images", text)
    if training is not None:
        text = f"Training expected an accuracy of {training.accuracy:.1%} on new images."
        if high < training.accuracy_interval[0]:
            yield Finding("warn", "Worse than training expected", f"{text} These may be of another kind.")
        elif low > training.accuracy_interval[1]:
            yield Finding("note", "Better than training expected", text)
        else:
            yield Finding("good", "In line with training", text)


def _check_classes(evaluation: Evaluation, num_classes: int) -> Iterator[Finding]:
    per_class, mean = evaluation.per_class, evaluation.balanced_accuracy or 0
    weak_classes = [
        (metrics.accuracy, name, metrics.confused_with or "")
        for name, metrics in per_class.items()
        if metrics.accuracy < mean - _WEAK_CLASS_MARGIN
        and binomial_cdf(round(metrics.accuracy * metrics.count), metrics.count, mean) < 0.05 / len(per_class)
    ]
    if weak_classes:
        accuracy, *names = min(weak_classes)
        label, other = (name if len(name) <= 60 else f"{name[:59]}…" for name in names)
        text = f"“{label}” is correct {accuracy:.0%} of the time, and most often confused with “{other}”."
        yield Finding("warn", format_count(len(weak_classes), "weak class", "weak classes"), text, "classes")
    if untested := num_classes - len(per_class):
        yield Finding("note", f"{untested:,} of {num_classes:,} classes untested", "The data has no image of them.")


def _exceeds_reject_rate(threshold: Threshold, rejected: int, total: int) -> bool:
    """The threshold and the count are both estimated from samples, so their intervals must not overlap."""
    _, max_expected = wilson_interval(threshold.expected_reject_rate, len(threshold.reference))
    return wilson_interval(rejected / total, total)[0] > max_expected


def _check_rejections(counts: ResultCounts, threshold: Threshold) -> Iterator[Finding]:
    if total := counts.count_images(known=True):
        rejected, expected = counts.count_images(known=True, rejected=True), threshold.expected_reject_rate
        text = f"{rejected / total:.1%} of known images were called unknown; {expected:.1%} was expected."
        if _exceeds_reject_rate(threshold, rejected, total):
            yield Finding("warn", "Too many known images rejected", text, "unknowns")
        else:
            yield Finding("good", "The reject rate holds", text, "unknowns")
    total, rejected = counts.count_images(known=False), counts.count_images(known=False, rejected=True)
    if not total:
        text = "Add a directory of images of none of the classes, to learn how many of them it detects."
        yield Finding("note", "Unknowns are untested", text, "unknowns")
    elif rejected >= _MIN_DETECTION_RATE * total:
        text = f"It called {rejected:,} of {format_count(total)} of other classes unknown."
        yield Finding("good", "It detects unknowns", text, "unknowns")
    else:
        text = f"It gave a label to {total - rejected:,} of {format_count(total)} of other classes."
        yield Finding("warn", "It misses unknowns", text, "unknowns")


def _check_confidence(bins: np.ndarray) -> Iterator[Finding]:
    if not bins.any():
        return
    _, confidence, accuracy, (low, high) = summarize_bin(*bins.sum(0)).values()
    rows, margin = [summarize_bin(*row) for row in bins if row[0]], 2 * _MAX_CONFIDENCE_ERROR
    text = f"Its mean confidence is {confidence:.0%}, and it is correct {accuracy:.0%} of the time."
    if confidence > max(high, accuracy + _MAX_CONFIDENCE_ERROR):
        yield Finding("warn", "Overconfident", text, "confidence")
    elif confidence < min(low, accuracy - _MAX_CONFIDENCE_ERROR):
        yield Finding("note", "Underconfident", text, "confidence")
    elif all(row["interval"][0] - margin <= row["confidence"] <= row["interval"][1] + margin for row in rows):
        yield Finding("good", "Its confidence is calibrated", text, "confidence")
    else:
        yield Finding("note", "Its confidence is calibrated only on average", text, "confidence")


def _check_drift(counts: ResultCounts, threshold: Threshold) -> Iterator[Finding]:
    if total := counts.count_images():
        rejected, expected = counts.count_images(rejected=True), threshold.expected_reject_rate
        text = f"{rejected / total:.1%} were called unknown; of known images, {expected:.1%} would be."
        mean = counts.unknown_score_sum / total  # also the AUROC of these images against the reference scores
        if _exceeds_reject_rate(threshold, rejected, total):
            yield Finding("warn", "Many images are unfamiliar", text, "unknowns")
        elif compute_auroc_interval(mean, len(threshold.reference), total)[0] > _DRIFT_THRESHOLD:
            text = f"Their unknown scores average {mean:.2f}; those of known images average 0.50."
            yield Finding("warn", "These images are less familiar than usual", text, "unknowns")
        else:
            yield Finding("good", "No clear sign of unfamiliar images", text, "unknowns")
