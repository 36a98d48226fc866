import gzip
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import loadmat, savemat

from seewhy import contours
from seewhy.analysis.contours import analyze_contours
from seewhy.contours import Drawing, MedialAppearance
from seewhy.contours.vecld import estimate_drawing_count
from seewhy.errors import OutputError, UnreadableError

T_DRAWING = Drawing.of([[(10, 10), (30, 10), (90, 10)], [(50, 10), (50, 50)]], (100, 60), "Zoë.jpg", "artist")


def parse_svg(body, root_attributes='width="100" height="60"', encoding="utf-8"):
    namespaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    return contours.read_svg(io.BytesIO(f"<svg {namespaces} {root_attributes}>{body}</svg>".encode(encoding)))


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: contours.write_svg(path, T_DRAWING),
        lambda path: contours.write_vecld(path, T_DRAWING),
        MedialAppearance([(3, 3)], [3], [(200, 0, 0)], [0], (7, 7)).save,
    ],
    ids=["svg", "vecld", "amat"],
)
def test_failed_write_preserves_previous_file(tmp_path, write_file):
    resource = pytest.importorskip("resource")
    path = tmp_path / "result"
    path.write_bytes(b"previous")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # writes fail partway, as on a full disk
    try:
        with pytest.raises(OutputError):
            write_file(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == b"previous"
    assert list(tmp_path.iterdir()) == [path]
    write_file(path)
    assert path.stat().st_size > 100


def test_write_vecld_uses_toolbox_layout(tmp_path):
    contours.write_vecld(tmp_path / "a.mat", [contours.symmetry_scores(T_DRAWING), Drawing.of([], (5, 5))])
    array = loadmat(tmp_path / "a.mat", mat_dtype=True)["vecLD"]
    record = array[0, 0]
    assert array.shape == (1, 2)
    assert (record["imsize"].tolist(), record["imsize"].dtype) == ([[100, 60]], float)
    assert record["contours"].shape == record["parallelism"].shape == (1, 2)
    assert record["lengths"][0, 0].tolist() == [[20], [60]]
    assert record["orientations"][0, 1].tolist() == [[270]]
    (junction,) = record["junctions"][0]
    expected = {"position": [[50, 10]], "contourIDs": [[1, 2]], "segmentIDs": [[2, 1]], "type": ["T"]}
    assert {name: junction[name].tolist() for name in expected} == expected
    first, second = contours.read_vecld(tmp_path / "a.mat")
    assert (first.name, first.method, first.size, second.num_contours) == ("Zoë.jpg", "artist", (100, 60), 0)
    assert (first.segments == T_DRAWING.segments).all()
    assert estimate_drawing_count(tmp_path / "a.mat") == 2


def test_read_vecld_reads_integer_contours_from_any_variable_or_cell(tmp_path):
    cells = np.empty((2, 1), object)
    cells[0, 0], cells[1, 0] = np.uint8([[200, 9, 10, 9]]), np.uint16([[5, 300, 5, 1], [5, 1, 8, 5]])
    record = {"imsize": np.uint16([400, 300]), "contours": cells}
    savemat(tmp_path / "a.mat", {"text": "x", "single": record, "multiple": np.array([record, record])})
    drawings = contours.read_vecld(tmp_path / "a.mat")
    assert [contours.lengths(drawing).tolist() for drawing in drawings] == [[190, 299, 5]] * 3


def test_read_vecld_reports_cause_of_invalid_file(tmp_path):
    contours.write_vecld(tmp_path / "valid.mat", T_DRAWING)
    (tmp_path / "truncated.mat").write_bytes((tmp_path / "valid.mat").read_bytes()[:200])
    (tmp_path / "hdf5.mat").write_bytes(b"MATLAB 7.3".ljust(124) + b"\0\2IM")
    savemat(tmp_path / "other.mat", {"x": np.eye(2)})
    causes = {"truncated": "damaged", "hdf5": "7.3", "other": "no vecLD", "missing": "no such file"}
    for name, cause in causes.items():
        with pytest.raises(UnreadableError, match=cause):
            contours.read_vecld(tmp_path / f"{name}.mat")


def test_svg_round_trip_preserves_drawing(tmp_path, make_random_drawing):
    drawing = make_random_drawing(2)
    contours.write_svg(tmp_path / "a.svg", drawing)
    loaded = contours.read_svg(tmp_path / "a.svg")
    assert (loaded.size, loaded.offsets.tolist()) == (drawing.size, drawing.offsets.tolist())
    assert_allclose(loaded.segments, drawing.segments, atol=1e-3)
    contours.write_svg(tmp_path / "a.svg", T_DRAWING, np.uint8([(255, 0, 0), (0, 0, 255), (0, 0, 255)]))
    assert 'stroke="#ff0000" points="10.0,10.0 30.0,10.0"' in (tmp_path / "a.svg").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_svg_applies_viewbox_transforms_styles_and_uses(encoding):
    body = """<style>.pen {stroke: red; fill: none} .off {display: none}</style>
        <rect width="100%" height="100%" fill="white"/>
        <symbol id="s"><path class="pen" d="M0 0h5"/></symbol> <use xlink:href="#s" x="3" y="4"/>
        <marker><path d="M0 0L1 1L1 0z"/></marker> <clipPath><rect width="9" height="9"/></clipPath>
        <path class="off" d="M0 0h9"/> <path fill="none" d="M0 0h9"/> <text>Zoë</text>
        <g transform="translate(10) rotate(90)"><path class="pen" d="m1 0h2m1 0v-3"/></g>"""
    drawing = parse_svg(body, 'width="1in" height="0.5in" viewBox="0 0 48 24"', encoding)
    assert (drawing.size, drawing.num_contours) == ((96, 48), 3)
    assert_allclose(drawing.segments, [(6, 8, 16, 8), (20, 2, 20, 6), (20, 8, 26, 8)], atol=1e-9)


@pytest.mark.parametrize(
    "shape",
    [
        '<circle cx="50" cy="30" r="25"/>',
        '<ellipse rx="25" ry="5" transform="translate(50 30) rotate(30) scale(1 5)"/>',
        '<path d="M25 30a25 25 0 0 0 50 0a25 25 0 0 0-50 0z"/>',
        '<path d="M75 30c0 13.8-11.2 25-25 25S25 43.8 25 30S36.2 5 50 5s25 11.2 25 25z"/>',
    ],
)
def test_read_svg_flattens_curves_within_tolerance(shape):
    (segments,) = parse_svg(shape).contours
    for points in (segments[:, :2], (segments[:, :2] + segments[:, 2:]) / 2):
        assert_allclose(np.hypot(*(points - (50, 30)).T), 25, atol=0.11)
    assert_allclose(segments[0, :2], segments[-1, 2:], atol=1e-9)


@pytest.mark.parametrize("root_attributes", ["", 'width="100%" height="100%"'])
def test_read_svg_fits_unsized_canvas_to_lines(root_attributes):
    assert parse_svg('<path stroke="red" d="M0 0L1500 20"/>', root_attributes).size == (1501, 21)


@pytest.mark.parametrize(
    ("dimensions", "scale"), [('width="400"', 2), ('height="50" width="auto"', 0.5), ('width="9em" height="4.5em"', 1)]
)
def test_read_svg_derives_unknown_dimensions_from_viewbox(dimensions, scale):
    drawing = parse_svg('<path stroke="red" d="M10 10h80"/>', f'{dimensions} viewBox="0 0 200 100"')
    assert drawing.size == (200 * scale, 100 * scale)
    assert_allclose(drawing.segments, np.multiply([(10, 10, 90, 10)], scale))


@pytest.mark.parametrize(
    "invisible",
    [
        '<flowRoot><flowRegion><rect width="30" height="20"/></flowRegion><flowPara>a</flowPara></flowRoot>',
        '<path d="M10 20h80" style="fill:none;stroke:#000;stroke-width:0px"/>',
        '<g style="opacity:0"><path style="opacity:1;stroke:red" d="M10 20h80"/></g>',
        '<line x1="1" y1="20" x2="50" y2="20"/>',
        '<path class="off" stroke="red" d="M10 20h80"/><style>.off {display: none}</style>',
        '<path/><path d=""/>',
    ],
)
def test_read_svg_ignores_invisible_elements(invisible):
    drawing = parse_svg(f'{invisible}<path style="stroke:#000;stroke-width:0.2;opacity:0.5" d="M10 10h80"/>')
    assert drawing.segments.tolist() == [[10, 10, 90, 10]]


def test_read_svg_closes_outline_of_fill():
    assert contours.lengths(parse_svg('<path d="M10 10h30v40"/>')).tolist() == [30, 40, 50]


@pytest.mark.parametrize(
    ("use", "segment"),
    [
        ('width="20" height="20" x="-10" y="-10" transform="matrix(1 0 0 -1 50 30)"', (40, 40, 60, 40)),
        ('width="40" height="40" x="5" y="5"', (5, 5, 45, 5)),
        ("", (20, 0, 80, 0)),
    ],
)
def test_read_svg_fits_symbol_to_viewport_of_use(use, segment):
    symbol = '<symbol id="s" viewBox="-10 -10 20 20"><path d="M-10-10h20" stroke="red"/></symbol>'
    assert_allclose(parse_svg(f'{symbol}<use xlink:href="#s" {use}/>').segments, [segment], atol=1e-9)


def test_compressed_illustrator_svg_with_entities_and_private_data_is_read(tmp_path):
    text = """<?xml version="1.0" encoding="iso-8859-1"?>
        <!DOCTYPE svg [<!ENTITY ns_ai "http://ns.adobe.com/AdobeIllustrator/10.0/">]>
        <svg id="é" xmlns="http://www.w3.org/2000/svg" xmlns:i="&ns_ai;" x="0px" y="0px" viewBox="0 0 100 60">
        <style type="text/css"><![CDATA[.st0{fill:none;stroke:#000000;}]]></style>
        <switch><foreignObject requiredExtensions="&ns_ai;" width="1" height="1"><i:aipgfRef/></foreignObject>
        <g><line class="st0" x1="10" y1="10" x2="90" y2="10"/></g></switch><i:aipgf>eJzs</i:aipgf></svg>"""
    (tmp_path / "a.SVGZ").write_bytes(gzip.compress(text.encode("latin-1")))
    (summary,) = analyze_contours(tmp_path)
    assert (summary.method, summary.width, summary.length) == ("svg", 100, 80)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("<g>", "damaged"),
        ('<path stroke="red" d="M1 1L5 5L7"/>', "damaged"),
        ('<g id="a"><use href="#a"/></g>', "damaged"),
        ('<image width="5" height="5" href="a.png"/>', "raster image"),
        ("".join(f'<g id="g{k}">' + f'<use href="#g{k - 1}"/>' * 10 + "</g>" for k in range(9)), "simplify"),
    ],
    ids=["truncated", "invalid path", "circular use", "embedded image", "too many elements"],
)
def test_read_svg_reports_cause_of_invalid_file(body, cause):
    with pytest.raises(UnreadableError, match=cause):
        parse_svg(body)
