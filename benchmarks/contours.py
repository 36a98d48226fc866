"""Line drawings: agreement with the MLV toolbox's results, and speed against straightforward baselines."""

import os
import subprocess
import tempfile
import tracemalloc
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
from measuring import SEEWHY, create_parser, measure_median_time
from scipy.io import loadmat
from scipy.ndimage import distance_transform_edt
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from seewhy import contours
from seewhy.contours import Drawing, Junction
from seewhy.data.images import read_image


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def load_scenes(data: Path) -> list[Drawing]:
    paths = sorted((data / "scenes").glob("*.mat"))
    return [drawing for path in paths for drawing in contours.read_vecld(path)]


def tile_drawing(drawing: Drawing, column_count: int, row_count: int) -> Drawing:
    width, height = drawing.size
    shifts = [(x * width, y * height) * 2 for x in range(column_count) for y in range(row_count)]
    lines = [contour + shift for shift in shifts for contour in drawing.contours]
    return Drawing.of(lines, (column_count * width, row_count * height))


def measure_agreement(data: Path) -> None:
    """Junctions are matched one to one, within 3 pixels."""
    print_row("Class", "Max error", "MLV", "seewhy", "F1", "Same type", "Other types")
    for path in sorted((data / "scenes/with-properties").glob("*.mat")):
        max_error, counts, causes = 0.0, Counter(), Counter()
        for drawing, record in zip(contours.read_vecld(path), loadmat(path)["vecLD"].flat, strict=True):
            properties = {
                "lengths": contours.lengths(drawing),
                "orientations": contours.orientations(drawing, clockwise=True),
                "curvatures": contours.curvatures(drawing),
            }
            for name, values in properties.items():
                stored = np.concatenate([cell.ravel() for cell in record[name].flat])
                max_error = max(max_error, np.abs(stored - values).max())
            expected, actual = list(record["junctions"].flat), contours.junctions(drawing)
            positions = np.reshape([junction["position"] for junction in expected], (-1, 2)).astype(float)
            distances = cdist(positions, np.reshape([junction.position for junction in actual], (-1, 2)))
            pairs = zip(*linear_sum_assignment(np.where(distances <= 3, distances, 1e6)), strict=True)
            counts.update(expected=len(expected), actual=len(actual))
            for i, j in pairs:
                if distances[i, j] <= 3:
                    counts["matched"] += 1
                    if expected[i]["type"][0].lower() != actual[j].kind.lower():
                        causes[explain_mismatch(drawing, actual[j], distances[i, j])] += 1
        f1 = f"{2 * counts['matched'] / (counts['expected'] + counts['actual']):.3f}"
        accuracy = f"{1 - causes.total() / counts['matched']:.1%}"
        print_row(path.stem, f"{max_error:.0e}", counts["expected"], counts["actual"], f1, accuracy, dict(causes))


def explain_mismatch(drawing: Drawing, junction: Junction, distance: float) -> str:
    if distance > 1e-3:
        return "different intersections merged"
    end_points = drawing.segments[list(junction.segments)].reshape(-1, 2, 2)
    end_distances = np.linalg.norm(end_points - junction.position, axis=2)
    if (end_distances < 2).all(axis=1).any():
        return "a segment is entirely inside the junction"
    if np.isclose(end_distances, 2).any():
        return "an end point is exactly 2 pixels away"
    return "near 160 or 200 degrees" if abs(abs(max(junction.angles) - 180) - 20) < 10 else "unexplained"


def count_intersections_inline(drawing: Drawing) -> int:
    """Test every pair in plain Python, with all loop invariants hoisted."""
    lines = [
        [(x, y, u - x, v - y, min(0.3, 1 / max(abs(u - x), abs(v - y)))) for x, y, u, v in contour.tolist()]
        for contour in drawing.contours
    ]
    count, previous_segments = 0, []
    for contour in lines:
        for x, y, dx, dy, margin in contour:
            for x2, y2, dx2, dy2, margin2 in previous_segments:
                if determinant := dx * dy2 - dy * dx2:
                    fraction = ((x2 - x) * dy2 - (y2 - y) * dx2) / determinant
                    if -margin <= fraction <= 1 + margin:
                        count += -margin2 <= ((x2 - x) * dy - (y2 - y) * dx) / determinant <= 1 + margin2
        previous_segments += contour
    return count


def count_intersections_by_calls(drawing: Drawing) -> int:
    """Test every pair as the toolbox and its Python port do, with one call for each pair of array rows."""

    def is_intersecting(a: np.ndarray, b: np.ndarray) -> bool:
        dx, dy, dx2, dy2 = a[2] - a[0], a[3] - a[1], b[2] - b[0], b[3] - b[1]
        x, y, determinant = b[0] - a[0], b[1] - a[1], dx * dy2 - dy * dx2
        margin, margin2 = min(0.3, 1 / max(abs(dx), abs(dy))), min(0.3, 1 / max(abs(dx2), abs(dy2)))
        return bool(
            determinant
            and -margin <= (x * dy2 - y * dx2) / determinant <= 1 + margin
            and -margin2 <= (x * dy - y * dx) / determinant <= 1 + margin2
        )

    segments, starts = drawing.segments, drawing.offsets[drawing.contour_ids]
    return sum(is_intersecting(a, b) for a, start in zip(segments, starts, strict=True) for b in segments[:start])


def measure_junction_speed(data: Path) -> None:
    drawing = min(load_scenes(data), key=lambda drawing: abs(len(drawing.segments) - 1742))
    elapsed = measure_median_time(partial(contours.junctions, drawing), 21)
    print_row("Junctions of", len(drawing.segments), f"{elapsed * 1000:.1f} ms")
    for baseline in (count_intersections_by_calls, count_intersections_inline):
        baseline_elapsed = measure_median_time(partial(baseline, drawing), 1)
        print_row(baseline.__name__, f"{baseline_elapsed:.2f} s", f"{baseline_elapsed / elapsed:.0f}x")
    for grid in ((1, 1), (5, 2), (10, 10)):
        tiled = tile_drawing(drawing, *grid)
        per_segment = measure_median_time(partial(contours.junctions, tiled)) / len(tiled.segments)
        print_row(f"{len(tiled.segments):,} segments", f"{per_segment * 1e6:.1f} µs each")


def measure_axis_speed(data: Path) -> None:
    def time_scores(drawing: Drawing) -> tuple[float, float]:
        """Return the seconds, and their ratio to those of a distance transform."""
        elapsed = measure_median_time(partial(contours.symmetry_scores, drawing))
        return elapsed, elapsed / measure_median_time(partial(distance_transform_edt, contours.render(drawing) > 0))

    drawings = sorted(load_scenes(data), key=lambda drawing: len(drawing.segments))
    contours.symmetry_scores(drawings[0])  # compiles or loads the kernels
    times, ratios = np.transpose([time_scores(drawing) for drawing in [*drawings[::25], drawings[-1]]])
    ratio_cells = f"median {np.median(ratios):.1f}x", f"max {ratios.max():.1f}x"
    print_row("20 drawings", f"{np.median(times) * 1000:.0f} ms", *ratio_cells)
    for drawing in (drawings[237], tile_drawing(drawings[237], 5, 2)):
        elapsed, ratio = time_scores(drawing)
        tracemalloc.start()
        contours.symmetry_scores(drawing)
        peak_memory = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print_row(drawing.size, f"{elapsed * 1000:.0f} ms", f"{ratio:.1f}x", f"{peak_memory / 1e6:.0f} MB")


def measure_tracing(data: Path) -> None:
    """Render scenes, trace them and compare the lines. Then count the photographs detected as drawings."""
    metrics, methods = [], Counter()
    for drawing in load_scenes(data)[3::8]:
        traced = contours.trace(contours.render(drawing))
        methods[traced.method] += 1
        expected, actual = (np.argwhere(contours.render(lines) == 0) for lines in (drawing, traced))
        precision = (KDTree(expected).query(actual)[0] <= 1.5).mean()
        recall = (KDTree(actual).query(expected)[0] <= 1.5).mean()
        metrics.append([precision, recall, contours.lengths(traced).sum() / contours.lengths(drawing).sum()])
    print_row("Drawings", dict(methods), "precision, recall, length", np.mean(metrics, axis=0).round(3))
    paths = sorted((data / "imagenet").rglob("*.[jJ][pP]*[gG]"))
    print_row("Photographs", dict(Counter(contours.trace(read_image(path).pixels).method for path in paths)))


def measure_command(data: Path) -> None:
    def run_command(title: str, *arguments: object) -> None:
        with tempfile.TemporaryDirectory() as output:
            command = [*SEEWHY, "contours", *map(str, arguments), "-o", output]
            elapsed = measure_median_time(partial(subprocess.run, command, check=True, capture_output=True), 1)
        print_row(title, f"{elapsed:.1f} s")

    highways = data / "scenes/highways_vecLD.mat"
    run_command("One photograph", min((data / "photos").iterdir()))
    run_command("25 photographs", data / "photos")
    run_command("80 drawings, one worker", highways, "-j", 1)
    run_command(f"80 drawings, {os.cpu_count()} cores", highways)
    run_command("475 drawings", *sorted((data / "scenes").glob("*.mat")))


if __name__ == "__main__":
    benchmarks = (measure_agreement, measure_junction_speed, measure_axis_speed, measure_tracing, measure_command)
    arguments = create_parser(__doc__, benchmarks).parse_args()
    for benchmark in arguments.benchmarks:
        benchmark(arguments.data)
