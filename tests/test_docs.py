import re
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

from seewhy import defaults
from seewhy.data.synthetic import KINDS, write_synthetic_dataset

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_examples(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), names := {})
    return names


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("command-line", "unknowns", "fine-tuning", "pacing"))]
)
def test_examples_run(page, tmp_path, monkeypatch, tiny_cnn):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(defaults, "BACKBONE", tiny_cnn)
    rng = np.random.default_rng(0)
    write_synthetic_dataset(tmp_path / "seewhy-demo/train", ("cross", "star", "triangle"), 4, rng)
    write_synthetic_dataset(tmp_path / "seewhy-demo/test", KINDS, 1, rng)
    run_examples(page)


def test_layer_examples_run(monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False: create_model(name))
    assert run_examples("docs/layers.md")["loss"].isfinite()


def test_saliency_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv2d(3, 4, 2, stride=32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1000)
    ).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: model)
    example = (torch.zeros(2, 3, 224, 224),)
    torch.onnx.export(model, example, "model.onnx", dynamic_shapes=({0: "batch"},), verbose=False)
    assert run_examples("docs/saliency.md")["paper_scale"].shape == (1, 224, 224)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_examples_disable_telemetry_before_importing_onnx_runtime():
    text = "\n".join(page.read_text(encoding="utf-8") for page in PAGES)
    examples = [code for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "onnxruntime" in code]
    assert examples
    assert all("ORT_DISABLE_TELEMETRY" in code.partition("onnxruntime")[0] for code in examples)
