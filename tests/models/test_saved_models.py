"""Directories that a release has saved must open, and give their recorded results, in every later release.

They hold tiny models with random weights. Neither they nor their results may ever be regenerated.
"""

import json

import numpy as np
import pytest

import seewhy


def create_images(count, start):
    """Return images that depend on no library's random numbers."""
    y, x, channel = np.mgrid[:16, :16, :3]
    waves = [
        np.sin(x * n / 7 + y * (n % 5) + channel * n) * 40 + 80 + 90 * (channel == n % 3)
        for n in range(start, start + count)
    ]
    return np.array(waves).astype(np.uint8)


def compute_results(directory):
    """Return the results by their keys in the recorded file."""
    classifier = seewhy.load(directory, device="cpu")
    classifier.check_calibration()
    with classifier.inference_mode():
        new, training = (classifier(classifier.normalize(create_images(4, start))) for start in (100, 0))
    return {
        "logits": new.logits.flatten().tolist(),
        "scores": new.raw_score.tolist(),
        "cut": [classifier.detector.threshold.get_cutoff(classifier.detector.reject_rate)],
        "recognised": classifier.training_record.is_training_sample(training.embedding).float().tolist(),
        "accuracy": [(classifier.summary or classifier.compression.after).accuracy],
    }


@pytest.mark.parametrize("kind", ["frozen", "tuned", "compressed"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_released_directory_gives_recorded_results(released_models, tmp_path, kind, is_saved_again):
    expected = json.loads((released_models / "answers.json").read_text())[kind]
    if is_saved_again:
        seewhy.load(released_models / kind).save(tmp_path)
    actual = compute_results(tmp_path if is_saved_again else released_models / kind)
    tolerance = 0.1 if kind == "compressed" else 1e-2  # int8 rounds differently on each processor
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        assert actual[key] == pytest.approx(values, rel=tolerance / 10, abs=tolerance), key
