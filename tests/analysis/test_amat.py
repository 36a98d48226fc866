import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

import seewhy
from seewhy.cli import main
from seewhy.contours import MedialAppearance


@pytest.fixture
def rgb():
    pixels = np.random.default_rng(0).normal((40, 60, 210), 12, (20, 30, 3)).clip(0, 255).astype(np.uint8)
    pixels[4:12, 3:20] = 230
    return pixels


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(["amat", *map(str, arguments)])
    return exit_info.value.code


def test_command_saves_and_draws_each_image(rgb, tmp_path, capsys):
    for name in ("a.png", "a.bmp"):
        Image.fromarray(rgb).save(tmp_path / name)
    (tmp_path / "broken.jpg").write_text("not an image")
    output = tmp_path / "output"
    for _ in range(2):  # the second run's source contains the first run's results
        assert run_command(tmp_path, "-o", output) == 1
        stdout, stderr = capsys.readouterr()
        assert "broken.jpg" in stderr
        assert len(stdout.splitlines()) == 2
        assert len(list(output.glob("a*"))) == 6
    axis = MedialAppearance.load(output / "a-2.axis.npz")
    assert np.array_equal(Image.open(output / "a-2.reconstruction.png"), axis.reconstruct())
    assert np.array_equal(Image.open(output / "a-2.axis.png"), axis.draw())
    assert f"points {len(axis)} " in stdout
    assert f"PSNR {peak_signal_noise_ratio(rgb, axis.reconstruct()):.1f} dB" in stdout


def test_exif_16_bit_and_rgba_sources_give_same_axis(rgb, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "rotated.PNG", exif=exif)
    sources = [rgb, tmp_path / "rotated.PNG", rgb.astype(np.uint16) * 257, Image.fromarray(rgb).convert("RGBA")]
    first, *others = (result.axis for result in seewhy.amat(sources, scale=0.5))
    assert first.shape == (10, 15)
    assert all(np.array_equal(first.reconstruct(), axis.reconstruct()) for axis in others)


def test_amat_does_not_overwrite_unrelated_file(rgb, tmp_path):
    (tmp_path / "picture.axis.npz").write_text("unrelated")
    (result,) = seewhy.amat(rgb, tmp_path)
    assert (tmp_path / "picture.axis.npz").read_text() == "unrelated"
    assert result.files[2].name == "picture-2.axis.npz"


@pytest.mark.parametrize("option", ["--scale=2", "--detail=x", "--color-by=x", "--max-points=10"])
def test_invalid_option_is_usage_error(option, tmp_path):
    assert run_command("a.png", "-o", tmp_path / "output", option) == 2
    assert not (tmp_path / "output").exists()


def test_command_does_not_import_torch(rgb, tmp_path):
    Image.fromarray(rgb).save(tmp_path / "a.png")
    code = """
import sys
from seewhy.cli import main
try:
    main(["amat", sys.argv[1], "-o", sys.argv[1]])
finally:
    print("torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"


def test_documentation_examples_run(rgb, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    Image.fromarray(rgb).save("photos/bear.jpg")
    markdown = (Path(__file__).parents[2] / "docs/amat.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)), {})
    assert Path("axes/bear.axis.png").exists()


def test_amat_reports_progress_to_callback(rgb):
    events = []
    seewhy.amat([rgb, rgb], scale=0.3, progress=events.append)
    assert [(event.completed, event.total) for event in events] == [(0, 2), (1, 2), (2, 2), (2, 2)]
    assert events[-1].is_finished
