"""Running a `Classifier` for `Predictor`."""

import numpy as np
import torch

from seewhy.errors import NoFeatureGridError
from seewhy.inference.backend import Backend
from seewhy.models.classifier import Classifier, check_finite
from seewhy.models.output import ModelOutput


class TorchBackend(Backend):
    def __init__(self, classifier: Classifier, *, amp: bool = False) -> None:
        classifier.check_calibration()
        self.classifier, self._amp = classifier, amp
        self.labels, self.aliases = classifier.labels, classifier.aliases
        self.preprocessing, self.box_threshold = classifier.preprocessing, classifier.box_threshold
        self.threshold = None if classifier.detector is None else classifier.detector.threshold
        self.device_type = classifier.device.type

    def run(self, pixels: np.ndarray, *, with_map: bool = False, classes: np.ndarray | None = None) -> ModelOutput:
        classifier = self.classifier
        targets = None if classes is None else torch.as_tensor(classes, device=classifier.device)
        with classifier.inference_mode(amp=self._amp):
            output = classifier(classifier.normalize(pixels), with_map=with_map, classes=targets)
        check_finite(output.logits)
        return output.map_values(lambda tensor: tensor.numpy(force=True))

    def supports_maps(self) -> bool:
        try:
            self.run(np.full((1, *self.preprocessing.size, 3), 128, np.uint8), with_map=True)
        except NoFeatureGridError:
            return False
        return True
