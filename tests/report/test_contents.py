import numpy as np
import torch
from hypothesis import given, settings, strategies as st

from seewhy.openset import Detector, MaxLogit
from seewhy.report.contents import ResultCounts
from seewhy.report.records import ReportRecord


@settings(max_examples=10)
@given(st.integers(2, 300), st.sampled_from([0.003, 0.05, 0.125]), st.integers(0, 9))
def test_slider_stops_count_what_detector_of_that_rate_rejects(reference_count, model_rate, seed):
    logits = torch.randn(reference_count + 60, 2, generator=torch.Generator().manual_seed(seed))
    scorers, scale = {"max-logit": MaxLogit().fit(logits, logits.argmax(1))}, torch.tensor([[0.0], [1.0]])
    scores = Detector(scorers, scale, torch.zeros(1), model_rate)(logits).score
    reference, test_scores = (scores[:reference_count], scores[-80:].tolist())  # they overlap, so some scores tie
    counts = ResultCounts(2, Detector(scorers, scale, reference, model_rate).threshold)
    labels = np.arange(len(test_scores)) % 3  # class 0 is predicted, so: correct, wrong, and of another class
    for label, score in zip(labels.tolist(), test_scores, strict=True):
        counts.add_record(ReportRecord(0, "", (4, 3), label, ((0, 0.9),), raw_score=score, unknown_score=0.5))
    summary = counts.summarize_scores()
    assert model_rate in [stop["rate"] for stop in summary["stops"]]
    for stop in summary["stops"]:
        is_unknown = Detector(scorers, scale, reference, stop["rate"])(logits[-80:]).unknown.numpy()
        assert [stop["correct"], stop["wrong"], stop["other"]] == np.bincount(labels[is_unknown], minlength=3).tolist()
    histograms = summary["histograms"]
    assert sum(histograms["known"]) + sum(histograms["other"]) == len(test_scores)
    assert sum(histograms["reference"]) == reference_count
