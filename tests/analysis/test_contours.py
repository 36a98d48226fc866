import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer import Typer
from typer.testing import CliRunner

from seewhy import contours
from seewhy.analysis.contours import STIMULI, analyze_contours
from seewhy.analysis.parallel import map_parallel
from seewhy.cli.commands.contours import contours as contours_command
from seewhy.contours import Drawing
from seewhy.data.datasets import read_splits
from seewhy.errors import SeewhyError, UnreadableError


def make_t_drawing(stem_length=40, name=""):
    return Drawing.of([[(10, 10), (90, 10)], [(50, 10), (50, 10 + stem_length)]], (100, 60), name)


def list_files(directory, pattern="*"):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob(pattern) if path.is_file())


def read_csv(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def run_command(*arguments):
    app = Typer()
    app.command()(contours_command)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "in"
    for name in ("cat", "=dog"):
        (directory / name).mkdir(parents=True)
    Image.fromarray(contours.render(make_t_drawing())).save(directory / "cat/a.PNG")
    contours.write_svg(directory / "cat/a.svg", make_t_drawing())
    contours.write_vecld(directory / "=dog/b.mat", make_t_drawing())
    white = np.full((60, 100), 255, np.uint8)
    alpha = 255 - contours.render(make_t_drawing())
    Image.fromarray(np.dstack([white, alpha])).save(directory / "=dog/c.png")
    return directory


def test_all_source_formats_give_same_row(source_directory, tmp_path):
    result = run_command(source_directory, "-o", tmp_path / "out")
    rows = read_csv(tmp_path / "out/histograms.csv")
    expected = [("'=dog", "b"), ("'=dog", "c"), ("cat", "a"), ("cat", "a-2")]
    assert result.exit_code == 0
    assert [(row["label"], row["name"]) for row in rows] == expected
    for row in rows:
        numbers = [float(row[key]) for key in ("orientation_1", "orientation_5", "junction_type_T", "width")]
        assert numbers == pytest.approx([80, 40, 1, 100], abs=0.5)
    assert list_files(tmp_path / "out", "b.*") == [
        *("by-orientation/=dog/b.png", "by-orientation/=dog/b.svg"),
        *("intact/=dog/b.mat", "intact/=dog/b.png", "intact/=dog/b.svg"),
    ]


@pytest.mark.parametrize("sources", [["in"], ["in/=dog", "in/cat"], ["in/*/*"], ["in/**"]])
def test_labels_are_independent_of_source_spelling(source_directory, sources):
    rows = analyze_contours([source_directory.parent / source for source in sources])
    assert [row.label for row in rows] == ["=dog", "=dog", "cat", "cat"]


def test_vecld_files_become_class_directories_for_train(tmp_path):
    contours.write_vecld(tmp_path / "tall_vecLD.mat", [make_t_drawing(45, "../../up.jpg")])
    contours.write_vecld(
        tmp_path / "short.mat", [make_t_drawing(10, r"C:\me\x.jpg"), make_t_drawing(12, "x.jpg"), make_t_drawing(14)]
    )
    analyze_contours(tmp_path, tmp_path / "out", stimuli="all", formats="png", color_by="none", size=50)
    for name in ("intact", *STIMULI):
        dataset = read_splits(tmp_path / "out" / name)["all"]
        assert list(dataset.labels) == ["short"] * 3 + ["tall"]
        assert [Path(path).stem for path in dataset.sources] == ["short-3", "x-2", "x", "up"]
        assert np.asarray(Image.open(dataset.sources[0])).shape[:2] == (30, 50)


def test_rerun_replaces_only_unmodified_results(source_directory):
    (source_directory / "histograms.csv").write_text("unrelated")
    options = {"formats": "png", "color_by": "none"}
    analyze_contours(source_directory, source_directory, **options)
    before = list_files(source_directory)
    assert len(analyze_contours(source_directory, source_directory, **options)) == 4
    assert list_files(source_directory) == before
    assert (source_directory / "histograms.csv").read_text() == "unrelated"
    (source_directory / "intact/=dog/b.png").write_text("modified")
    analyze_contours(source_directory / "*/*.mat", source_directory, **options)
    assert (source_directory / "intact/=dog/b.png").read_text() == "modified"
    assert set(list_files(source_directory)) - set(before) == {"intact/=dog/b-2.png", "histograms-3.csv"}


def test_command_continues_after_unreadable_files(source_directory, tmp_path, caplog):
    for name in ("x.mat", "x.png", "x.svg"):
        (source_directory / name).write_text("no")
    result = run_command(
        source_directory, source_directory / "missing.png", "-o", tmp_path / "out", "--formats", "none"
    )
    assert result.exit_code == 1
    assert "4 files" in result.output
    assert all(name in caplog.text for name in ("x.mat", "x.png", "x.svg", "missing.png"))
    assert len(read_csv(tmp_path / "out/histograms.csv")) == 4


@pytest.mark.parametrize("arguments", [("--color-by", "ribon"), ("--channels", "taper"), ("--bins", 0)])
def test_invalid_option_fails_before_writing(source_directory, tmp_path, arguments):
    assert run_command(source_directory, "-o", tmp_path / "out", *arguments).exit_code == 2
    assert not (tmp_path / "out").exists()


def test_empty_directory_is_error(tmp_path):
    with pytest.raises(SeewhyError, match="SVG, SVGZ, MAT"):
        analyze_contours(tmp_path)


def test_drawings_and_arrays_in_memory_are_accepted():
    rows = analyze_contours([make_t_drawing(), contours.render(make_t_drawing(20))])
    assert [row.length for row in rows] == pytest.approx([120, 100], abs=0.5)


def test_pil_image_is_rotated_by_exif_orientation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = contours.render(make_t_drawing(), line_width=5)
    Image.fromarray(np.rot90(pixels)).save(tmp_path / "a.png", exif=exif)
    with Image.open(tmp_path / "a.png") as image:
        assert (contours.trace(image).segments == contours.trace(pixels).segments).all()
        assert (contours.amat(image).centers == contours.amat(pixels).centers).all()


def test_oversized_drawing_is_downscaled_with_warning(caplog):
    (row,) = analyze_contours(Drawing.of([[(1, 200), (40_001, 200)]], (409_600, 400)))
    assert (row.width, row.height, row.length) == (4096, 4, pytest.approx(400))
    assert "4096" in caplog.text


def test_processes_preserve_order_and_report_unreadable_items():
    def convert_name(name):
        if name == "b":
            raise UnreadableError("damaged")
        return name.upper()

    results = map_parallel(convert_name, "abcdefg", str, workers=2, use_processes=True)
    assert [str(result) for _, result in results] == ["A", "damaged", *"CDEFG"]


def test_command_does_not_import_torch(source_directory, tmp_path):
    code = f"""
import sys
from seewhy.cli import main
try:
    main(["contours", {str(source_directory)!r}, "-o", {str(tmp_path / "out")!r}, "--stimuli", "all"])
finally:
    print("torch" in sys.modules)"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.splitlines()[-1] == "False"


def test_documentation_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    markdown = (Path(__file__).parents[2] / "docs/contours.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)), {})
    assert read_csv(tmp_path / "results/histograms.csv")[0]["junctions"] == "2"


def test_previous_results_are_read_once_and_not_used_as_classes(tmp_path):
    lines = np.full((40, 40), 255, np.uint8)
    lines[20, 5:35] = 0
    analyze_contours([lines, lines.T], tmp_path)
    assert [Path(row.path).suffix for row in analyze_contours(tmp_path / "intact")] == [".mat", ".mat"]
    with pytest.raises(SeewhyError, match="intact"):
        read_splits(tmp_path)
    for suffix in (".png", ".svg"):  # two files with the same stem that seewhy did not write
        (tmp_path / f"unrelated{suffix}").write_bytes((tmp_path / f"intact/picture{suffix}").read_bytes())
    assert len(analyze_contours(str(tmp_path / "unrelated.*"))) == 2


def test_analyze_contours_reports_progress_to_callback(tmp_path):
    contours.write_vecld(tmp_path / "a.mat", [make_t_drawing(), make_t_drawing(20)])
    events = []
    analyze_contours([tmp_path / "a.mat", make_t_drawing()], progress=events.append)
    assert [(event.completed, event.total) for event in events] == [(0, 3), (1, 3), (2, 3), (3, 3), (3, 3)]


@pytest.mark.parametrize("source_type", [bytes, bytearray, io.BytesIO])
def test_encoded_image_is_one_source_without_path(source_type):
    (row,) = analyze_contours(source_type(b"not an image"))
    assert row.path is None
    assert row.error is not None
