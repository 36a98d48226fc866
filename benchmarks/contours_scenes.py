"""The scene studies of Wilder et al. (2018, 2019) on the Toronto Scenes, with a classifier as the observer.

The observer is a frozen backbone with a linear discriminant, as in `seewhy train`. It has no hyperparameters.
"""

import argparse
import tempfile
from itertools import batched
from pathlib import Path

import numpy as np
import timm
import torch
from saliency_inputs import print_table
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.model_selection import RepeatedStratifiedKFold

from seewhy.analysis.contours import analyze_contours
from seewhy.data.images import read_image
from seewhy.defaults import BACKBONE

CONDITIONS = ("intact", "middles", "junctions", "symmetric", "asymmetric", "shifted", "channels")
CONTRASTS = (("middles", "junctions"), ("symmetric", "asymmetric"), ("channels", "intact"))
IMAGE_SIZE, FOLD_COUNT, REPEAT_COUNT = 224, 5, 3


@torch.inference_mode()
def extract_features(model: torch.nn.Module, paths: list[Path]) -> np.ndarray:
    mean, std = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    vectors = []
    for batch in batched(paths, 8):
        pixels = np.stack([read_image(path, (IMAGE_SIZE, IMAGE_SIZE)).pixels for path in batch])
        vectors.append(model((torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - mean) / std))
    return torch.cat(vectors).numpy()


def build_dataset(data: Path, directory: Path) -> dict[str, np.ndarray]:
    """Return the labels, and each condition's features and foreground pixel counts, in the same order."""
    files = sorted((data / "scenes").glob("*.mat"))
    rows = analyze_contours(files, directory, stimuli="all", color_by="none", formats="png")
    model = timm.create_model(BACKBONE, pretrained=True, num_classes=0, img_size=IMAGE_SIZE).eval()
    arrays = {"labels": np.array([row.label for row in rows])}
    for condition in CONDITIONS:
        paths = [directory / condition / row.label / f"{row.name}.png" for row in rows]
        arrays[condition] = extract_features(model, paths)
        arrays[f"{condition} foreground"] = np.array([(read_image(path).pixels[..., 0] < 255).sum() for path in paths])
    return arrays


def cross_validate(arrays: dict[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    """Return the accuracy on each drawing, of observers that were trained on no version of it."""
    labels = arrays["labels"]
    from_intact, from_same = ({name: np.zeros(len(labels)) for name in CONDITIONS} for _ in range(2))
    folds = RepeatedStratifiedKFold(n_splits=FOLD_COUNT, n_repeats=REPEAT_COUNT, random_state=0)
    for train, test in folds.split(labels, labels):
        observers = {
            name: LinearDiscriminantAnalysis("lsqr", "auto").fit(arrays[name][train], labels[train])
            for name in CONDITIONS
        }
        for name in CONDITIONS:
            for accuracies, observer in ((from_intact, observers["intact"]), (from_same, observers[name])):
                is_correct = observer.predict(arrays[name][test]) == labels[test]
                accuracies[name][test] += is_correct / REPEAT_COUNT
    return {"Trained on intact drawings": from_intact, "Trained on the same condition": from_same}


def format_interval(accuracies: np.ndarray, sign: str = "") -> str:
    """Return the mean in percent, with its 95% interval over drawings."""
    half_width = 196 * accuracies.std(ddof=1) / len(accuracies) ** 0.5
    return f"{100 * accuracies.mean():{sign}.1f} ± {half_width:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--features", type=Path, help="an .npz file that caches the features between runs")
    arguments = parser.parse_args()
    if arguments.features and arguments.features.exists():
        arrays = dict(np.load(arguments.features))
    else:
        with tempfile.TemporaryDirectory() as directory:
            arrays = build_dataset(arguments.data, Path(directory))
        if arguments.features:
            np.savez(arguments.features, **arrays)
    observers = cross_validate(arrays)
    rows = [
        {"Condition": name, "Foreground": f"{(arrays[f'{name} foreground'] / arrays['intact foreground']).mean():.1%}"}
        | {observer: format_interval(accuracies[name]) for observer, accuracies in observers.items()}
        for name in CONDITIONS
    ]
    rows += [
        {"Condition": f"{first} minus {second}", "Foreground": ""}
        | {
            observer: format_interval(accuracies[first] - accuracies[second], "+")
            for observer, accuracies in observers.items()
        }
        for first, second in CONTRASTS
    ]
    print_table(f"Accuracy on {len(arrays['labels'])} drawings", rows)


if __name__ == "__main__":
    main()
