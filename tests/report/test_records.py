from itertools import batched

import numpy as np
import pytest

from seewhy.report.records import ReportRecord, select_records
from seewhy.report.thumbnails import Thumbnail


def create_record(index, label, prediction, confidence=0.9, **fields):
    return ReportRecord(index, "", (4, 3), label, ((prediction, confidence),), thumbnail=Thumbnail(b""), **fields)


@pytest.mark.parametrize("prune_interval", [1000, 6000])
def test_selection_prioritizes_confident_mistakes_and_covers_every_cell(prune_interval):
    rng = np.random.default_rng(0)
    predictions = [int(rng.integers(2)) for _ in range(6000)]
    records = [create_record(index, 0, prediction, rng.random()) for index, prediction in enumerate(predictions)]
    records[17] = create_record(17, 2, 1, 0.01)  # the only one in its cell
    records[99] = create_record(99, 1, 1, raw_score=9.0, is_rejected=True)
    selected = []
    for batch in batched(records, prune_interval):
        selected = select_records([*selected, *batch], 3, max_records=300, max_thumbnails=100)
    shown = {record.index for record in selected if record.thumbnail is not None}
    assert (len(selected), len(shown)) == (300, 100)
    mistakes = [record for record in records if record.label != record.prediction]
    mistakes.sort(key=lambda record: -record.confidence)
    assert {17, 99, *(record.index for record in mistakes[:30])} <= shown
    assert sum(records[index].prediction == 0 for index in shown) >= 30
