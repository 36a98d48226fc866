from .adversarial import Adversarial as Adversarial
from .confidence import Energy as Energy, MaxLogit as MaxLogit, Scale as Scale, Softmax as Softmax
from .detector import Detector as Detector, Verdict as Verdict, fit_detector as fit_detector
from .distances import (
    DistanceRatio as DistanceRatio,
    Mahalanobis as Mahalanobis,
    NearestNeighbor as NearestNeighbor,
    RelativeMahalanobis as RelativeMahalanobis,
)
from .metrics import auroc as auroc, fpr95 as fpr95, macro_f1 as macro_f1, oscr as oscr
from .openmax import OpenMax as OpenMax, Weibull as Weibull, fit_weibull as fit_weibull
from .registry import SCORERS as SCORERS
from .scorer import NotFittedError as NotFittedError, Scorer as Scorer
