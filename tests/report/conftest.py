import json
import re
from collections import Counter

import numpy as np
import pytest

from seewhy.evaluation.metrics import compute_balanced_accuracy, compute_class_metrics
from seewhy.report.contents import ReportContents, ResultCounts
from seewhy.schemas import Evaluation
from seewhy.utils.statistics import wilson_interval


@pytest.fixture(scope="session")
def read_page_data():
    def read_page_data(path):
        return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])

    return read_page_data


@pytest.fixture(scope="session")
def create_contents():
    def create_contents(cells, num_classes=2, threshold=None, **fields):
        """`cells` maps (label, prediction, is_rejected) to a number of images."""
        names, counts = ([f"class {index}" for index in range(num_classes + 1)], ResultCounts(num_classes, threshold))
        counts.cells.update(cells)
        targets, predictions = np.array([cell[:2] for cell in Counter(cells).elements() if cell[0] < num_classes]).T
        per_class, accuracy = (
            compute_class_metrics(targets, predictions, names),
            float(np.mean(targets == predictions)),
        )
        evaluation = Evaluation(
            pictures=len(targets),
            unknown_pictures=counts.cells.total() - len(targets),
            accuracy=accuracy,
            accuracy_interval=wilson_interval(accuracy, len(targets)),
            balanced_accuracy=compute_balanced_accuracy(per_class),
            per_class=per_class,
            open_set=None,
            localization=None,
            faithfulness=None,
            unreadable={},
        )
        return ReportContents("model", names, counts, **{"evaluation": evaluation} | fields)

    return create_contents
