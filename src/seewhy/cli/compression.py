"""Printing the result of `compress`."""

from collections import Counter
from typing import TYPE_CHECKING

from seewhy.cli.summaries import print_metric, print_threshold
from seewhy.cli.terminal import measure_width, print_row
from seewhy.schemas import Compression
from seewhy.utils.statistics import wilson_interval

if TYPE_CHECKING:
    from seewhy.models.classifier import Classifier

# The kinds of change, by a word that occurs in their descriptions.
_CHANGE_KINDS = {
    "-first": "decoupled",
    "spatial": "split spatially",
    "channel": "split by channels",
    "inputs": "pruned",
    "int8": "in int8",
}


def print_compression(classifier: "Classifier", *, layers: bool) -> None:
    if (record := classifier.compression) is None:
        return
    _print_costs(record)
    print()
    if not record.faster:
        print("Nothing made the model faster on this machine within the allowed drop, so it is unchanged.")
        return
    for name, drop, (low, high), basis in (
        ("Counted drop", record.drop, record.drop_interval, f" on {record.pictures:,} images"),
        ("Expected drop", record.expected_drop, record.expected_drop_interval, ", by the original's confidence"),
    ):
        print_metric(name, f"{100 * drop:.1f}", f"points{basis}; 95% interval {100 * low:.1f} to {100 * high:.1f}")
    print_threshold(classifier)
    print("\nThese images also selected the model. For an unbiased estimate, evaluate both on test images.")
    counts = Counter(
        kind for word, kind in _CHANGE_KINDS.items() for change in record.changes.values() if word in change
    )
    changed = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none changed"
    print(f"\nLayers: {changed}{f'; {len(record.left_alone)} left alone' if record.left_alone else ''}.")
    speedups = (
        f"{record.before.latency[size] / time:.2f}x at batch {size}" for size, time in record.lossless_latency.items()
    )
    print(f"Folding batch norms and packing weights, which is lossless, gives {' and '.join(speedups)}.")
    if layers:
        lines = record.changes | {path: f"left alone: {reason}" for path, reason in record.left_alone.items()}
        widths = [0, measure_width(lines), 0]
        print()
        for path, text in lines.items():
            print_row(["", path, text], widths)


def _print_costs(record: Compression) -> None:
    before, after = costs = record.before, record.after
    rows = [["", "before", "after", ""]]
    for size in before.latency:
        times = (f"{1000 * cost.latency[size]:,.1f} ms" for cost in costs)
        rows.append([f"Latency, batch {size}", *times, f"{record.speedup(size):.2f}x faster"])
    for name, old, new, unit, comparative in (
        ("Multiply-adds", before.operations, after.operations, "M", "fewer"),
        ("Size", before.size, after.size, "MB", "smaller"),
    ):
        rows.append(
            [name, f"{old / 1e6:,.1f} {unit}", f"{new / 1e6:,.1f} {unit}", f"{old / max(new, 1):.2f}x {comparative}"]
        )
    rows.append(["Input", *(f"{cost.input_size[1]} x {cost.input_size[0]}" for cost in costs), ""])
    intervals = ("{:.1%} to {:.1%}".format(*wilson_interval(cost.accuracy, record.pictures)) for cost in costs)
    name = "Accuracy" if record.topk == 1 else f"Top-{record.topk} accuracy"
    rows.append([name, *(f"{cost.accuracy:.1%}" for cost in costs), f"95% intervals {' and '.join(intervals)}"])
    for cells in rows:
        print_row(cells, [18, -11, -11, 0])
