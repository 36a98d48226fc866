import numpy as np
import pytest

from seewhy.openset.metrics import auroc
from seewhy.openset.threshold import Threshold
from seewhy.report.summary import compute_auroc_interval, compute_balanced_interval, compute_findings

BASELINE_CELLS = {(0, 0, False): 190, (0, 0, True): 10, (1, 1, False): 190, (1, 0, False): 10, (2, 0, True): 50}
THRESHOLD = Threshold("knn", 0.05, np.linspace(-2, 2, 500))


def get_warnings(contents):
    return [finding.title for finding in compute_findings(contents) if finding.level == "warn"]


@pytest.mark.parametrize(
    ("changed_cells", "confidence", "expected"),
    [
        ({}, 0.96, []),
        ({(0, 0, True): 90}, 0.96, ["Too many known images rejected"]),
        ({(2, 1, False): 30}, 0.96, ["It misses unknowns"]),
        ({(1, 1, False): 5}, 0.96, ["Not clearly better than guessing", "1 weak class"]),
        ({(1, 0, False): 150}, 0.75, ["1 weak class"]),
        ({(1, 0, False): 40, (0, 1, False): 40}, 0.99, ["Overconfident"]),
    ],
)
def test_each_fault_triggers_only_its_own_warning(create_contents, changed_cells, confidence, expected):
    contents = create_contents(BASELINE_CELLS | changed_cells, threshold=THRESHOLD)
    count = contents.counts.count_images(known=True)
    contents.counts.confidence_bins[-1] = (count, confidence * count, contents.counts.count_images(correct=True))
    assert get_warnings(contents) == expected


@pytest.mark.parametrize(
    ("rejected_count", "mean_unknown_score", "expected"),
    [
        (6, 0.52, []),
        (6, 0.75, ["These images are less familiar than usual"]),
        (30, 0.75, ["Many images are unfamiliar"]),
    ],
)
def test_prediction_report_warns_of_drift(create_contents, rejected_count, mean_unknown_score, expected):
    cells = {(0, 0, False): 100, (0, 0, True): rejected_count}
    contents = create_contents(cells, threshold=THRESHOLD, evaluation=None)
    contents.counts.unknown_score_sum = mean_unknown_score * (100 + rejected_count)
    assert get_warnings(contents) == expected


def test_sampling_noise_marks_none_of_many_small_classes_as_weak(create_contents):
    correct_counts = np.random.default_rng(0).binomial(10, 0.75, 500).tolist()
    cells = {(label, label, False): count for label, count in enumerate(correct_counts)}
    cells |= {(label, (label + 1) % 500, False): 10 - count for label, count in enumerate(correct_counts)}
    assert get_warnings(create_contents(cells, 500)) == []


def test_intervals_have_about_95_percent_coverage():
    rng, sizes, rates = np.random.default_rng(0), np.array([8, 40, 200]), np.array([0.7, 0.85, 0.9])
    areas = [auroc(rng.normal(size=80), rng.normal(1.5, size=25)) for _ in range(400)]
    means = (rng.binomial(sizes, rates, (400, 3)) / sizes).mean(1)
    for true_value, intervals in (
        (0.8556, [compute_auroc_interval(area, 80, 25) for area in areas]),
        (rates.mean(), [compute_balanced_interval(mean, sizes) for mean in means]),
    ):
        assert 0.9 <= np.mean([low <= true_value <= high for low, high in intervals]) <= 0.99
    assert compute_auroc_interval(1.0, 24, 8)[0] < 0.95
