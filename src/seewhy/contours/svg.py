"""Reading and writing drawings as SVG files, with their coordinates unchanged."""

import gzip
import io
import math
import re
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from seewhy.contours import ragged
from seewhy.contours.drawing import Drawing
from seewhy.contours.files import File, open_for_parsing, open_for_writing
from seewhy.errors import UnreadableError

_CURVE_TOLERANCE = 0.1  # pixels between a curve and its segments
_MAX_CURVE_SEGMENTS, _MAX_ELEMENTS = 500, 1_000_000
# The parser would draw templates where they are defined, and applies a style sheet only to what follows it.
_DEFINITION_TAGS = ("symbol", "marker", "mask", "style")
_TEXT_TAGS = ("text", "flowRoot")  # Inkscape's flowed text contains its frame as a rectangle


def read_svg(file: File, *, name: str = "") -> Drawing:
    """Return one contour for each subpath of each visible shape, in pixels at 96 DPI.

    A filled shape gives its outline, unless it is the background. Text, images and clipping are ignored.
    Raises `UnreadableError` with the cause and the remedy.
    """
    import svgelements

    with open_for_parsing(file, "an SVG file", "export it again as plain SVG") as stream:
        is_compressed = str(getattr(stream, "name", "")).lower().endswith(".svgz")
        root = ElementTree.parse(gzip.GzipFile(fileobj=stream) if is_compressed else stream).getroot()
        _normalize_tree(root)
        content = io.BytesIO(ElementTree.tostring(root))
        document = svgelements.SVG.parse(content, reify=False, on_error="raise")
        size, elements = (document.width, document.height), list(_iter_visible(document))
        shapes = [element for element in elements if isinstance(element, svgelements.Shape)]
        contours = [points for shape in shapes for points in _iter_polylines(shape, size)]
        if not contours and any(isinstance(element, svgelements.Image) for element in elements):
            raise UnreadableError("it only embeds a raster image; give that image, or export it as PNG")
        if contours and not {"viewBox", "width"} & root.attrib.keys():
            size = tuple(np.ceil(np.concatenate(contours).max(axis=0)).clip(0) + 1)
        return Drawing.of(contours, size, name, "svg")


def _normalize_tree(root: Element) -> None:
    """Rewrite, in place, the constructs that svgelements would draw differently from an editor."""
    if _get_tag(root) != "svg":
        raise UnreadableError(f"its root element is {_get_tag(root)!r}; export it again as plain SVG")
    elements_by_id = {f"#{element.get('id')}": element for element in root.iter()}

    def get_targets(element: Element) -> list[Element]:
        links = [link for key, link in element.items() if key.endswith("href") and _get_tag(element) == "use"]
        return [elements_by_id[link] for link in links if link in elements_by_id]

    @cache
    def count_elements(element: Element) -> int:
        return 1 + sum(map(count_elements, [*element, *get_targets(element)]))

    if count_elements(root) > _MAX_ELEMENTS:
        raise UnreadableError(f"it draws more than {_MAX_ELEMENTS:,} elements; simplify it")
    _resolve_canvas_size(root)
    definitions = Element("defs")
    for parent in list(root.iter()):
        for target in get_targets(parent)[:1]:
            if _get_tag(target) == "symbol" and target.get("viewBox"):
                _apply_symbol_viewbox(parent, target, root)
        definitions.extend([child for child in parent if _get_tag(child) in _DEFINITION_TAGS])
        parent[:] = filter(_is_drawable, list(parent))
    root.insert(0, definitions)


def _get_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]


def _is_drawable(element: Element) -> bool:
    tag = _get_tag(element)
    return tag not in (*_DEFINITION_TAGS, *_TEXT_TAGS) and (tag != "path" or "d" in element.attrib)


def _resolve_canvas_size(root: Element) -> None:
    """A dimension relative to a window or a font is unknown, so derive it from the view box's aspect ratio."""
    from svgelements import Length, Viewbox

    sizes = {}
    for name in ("width", "height"):
        length = Length(root.attrib.pop(name, "100%").replace("auto", "100%")).value(ppi=96)
        if not isinstance(length, Length):
            sizes[name] = length
    if len(sizes) == 1 and root.get("viewBox"):
        box, ((known, length),) = Viewbox(root.get("viewBox")), sizes.items()
        sizes = {name: getattr(box, name) * length / getattr(box, known) for name in ("width", "height")}
    root.attrib.update({name: str(length) for name, length in sizes.items()})


def _apply_symbol_viewbox(use: Element, symbol: Element, root: Element) -> None:
    """Convert the view box of `symbol`, which the parser ignores, into a transform of `use`."""
    from svgelements import Length, Viewbox

    canvas = Viewbox(root.get("viewBox") or f"0 0 {root.get('width', 0)} {root.get('height', 0)}")
    defaults = {"x": "0", "y": "0", "width": "100%", "height": "100%"}
    viewport = (
        Length(use.attrib.pop(name, symbol.get(name, defaults[name]))).value(ppi=96, relative_length=size)
        for name, size in zip(defaults, [canvas.width, canvas.height] * 2, strict=True)
    )
    box, aspect_ratio = Viewbox(symbol.get("viewBox")), symbol.get("preserveAspectRatio")
    transform = Viewbox.viewbox_transform(*viewport, box.x, box.y, box.width, box.height, aspect_ratio)
    use.set("transform", f"{use.get('transform', '')} {transform}")


def _iter_visible(group: Any) -> Iterator[Any]:
    """Yield the visible elements of `group`. A transparent group hides its children at any opacity."""
    for element in group:
        if _is_zero(element.values.get("opacity", "1")):
            continue
        if isinstance(element, list):
            yield from _iter_visible(element)
        elif element.values.get("visibility") not in ("hidden", "collapse"):
            yield element


def _is_zero(number: str) -> bool:
    return re.fullmatch(r"[0.]+[a-z%]*", number) is not None


def _iter_polylines(shape: Any, size: tuple[float, float]) -> Iterator[np.ndarray]:
    """Yield the (N, 2) points of each stroke of `shape`, or else of each outline of its fill."""
    is_stroked, is_filled = (
        shape.values.get(key, "none") != "none" and getattr(shape, key).alpha != 0 for key in ("stroke", "fill")
    )
    if is_stroked and not _is_zero(shape.values.get("stroke-width", "1")):
        yield from _flatten_shape(shape)
    elif is_filled and not _is_background(shape, size):
        for points in _flatten_shape(shape):
            if len(points) > 2:
                yield points if math.dist(points[0], points[-1]) < 1e-6 else np.vstack([points, points[:1]])


def _is_background(shape: Any, size: tuple[float, float]) -> bool:
    """Return whether `shape` is an axis-aligned rectangle that covers the canvas."""
    box = shape.bbox() if len(shape.segments()) <= 6 else None
    if box is None or max(box[0], box[1], size[0] - box[2], size[1] - box[3]) > 1:
        return False
    corners = [tuple(segment.end) for segment in shape.segments()]
    return len(set(corners)) == 4 and all(any(map(math.isclose, *edge)) for edge in pairwise(corners))


def _flatten_shape(shape: Any) -> Iterator[np.ndarray]:
    """Yield the transformed (N, 2) points of each subpath."""
    from svgelements import Close, Linear, Move, Path

    points: list[tuple[float, float]] = []
    for segment in abs(Path(shape)):
        end = (segment.end.x, segment.end.y)
        if not isinstance(segment, Move | Linear):
            points += _sample_curve(segment)
        is_redundant = isinstance(segment, Close) and points and math.dist(points[-1], end) < 1e-6
        if not isinstance(segment, Move) and not is_redundant:
            points.append(end)
        if isinstance(segment, Move | Close):
            if len(points) > 1:
                yield np.array(points)
            points = [end]
    if len(points) > 1:
        yield np.array(points)


def _sample_curve(curve: Any) -> list[tuple[float, float]]:
    """Return interior points at uniform steps, as many as the curve's largest second derivative requires."""
    probes = np.asarray(curve.npoint(np.linspace(0, 1, 9)))
    second_derivative = 64 * np.hypot(*np.diff(probes, 2, axis=0).T).max()
    count = min(math.ceil(math.sqrt(second_derivative / (8 * _CURVE_TOLERANCE))), _MAX_CURVE_SEGMENTS)
    if count < 2:
        return []
    return list(map(tuple, np.asarray(curve.npoint(np.linspace(0, 1, count + 1)))[1:-1].tolist()))


def write_svg(file: File, drawing: Drawing, colors: np.ndarray | None = None, *, line_width: float = 1) -> None:
    """Save black lines on white, or lines with (S, 3) RGB `colors` for the segments."""
    segments, (width, height) = drawing.segments, drawing.size
    codes = np.zeros(len(segments), int) if colors is None else colors.astype(int) @ [1 << 16, 1 << 8, 1]
    gap_counts = np.cumsum((segments[:, :2] != np.roll(segments[:, 2:], 1, axis=0)).any(axis=1))
    offsets = ragged.find_run_offsets(drawing.contour_ids, codes, gap_counts).tolist()
    rounded = np.round(segments, 3)
    ends = [f"{x!r},{y!r}" for x, y in rounded[:, 2:].tolist()]
    origins, strokes = rounded[offsets[:-1], :2].tolist(), codes[offsets[:-1]].tolist()
    size_attributes = f'width="{width}" height="{height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size_attributes} viewBox="0 0 {width} {height}">',
        f'<rect {size_attributes} fill="white"/>',
        f'<g fill="none" stroke-width="{line_width:g}" stroke-linejoin="round">',
        *(
            f'<polyline stroke="#{stroke:06x}" points="{x!r},{y!r} {" ".join(ends[start:stop])}"/>'
            for (x, y), stroke, (start, stop) in zip(origins, strokes, pairwise(offsets), strict=True)
        ),
        "</g></svg>\n",
    ]
    with open_for_writing(file) as stream:
        stream.write("\n".join(lines).encode())
