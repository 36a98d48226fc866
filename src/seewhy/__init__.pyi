from . import (
    contours as contours,
    decomposition as decomposition,
    errors as errors,
    localization as localization,
    nn as nn,
    openset as openset,
    pacing as pacing,
    saliency as saliency,
)
from .analysis.amat import AmatResult as AmatResult, amat as amat
from .analysis.contours import ContourSummary as ContourSummary, analyze_contours as analyze_contours
from .commands import evaluate as evaluate, predict as predict
from .deploy.compress import compress as compress
from .deploy.export import export as export
from .errors import SeewhyError as SeewhyError, StoppedError as StoppedError
from .inference.annotate import Annotation as Annotation, annotate as annotate
from .inference.explain import Explanation as Explanation, explain as explain
from .inference.onnx_backend import ExportedModel as ExportedModel
from .inference.postprocessing import Prediction as Prediction
from .inference.predictor import Predictor as Predictor
from .models.classifier import Classifier as Classifier
from .models.factory import load as load
from .schemas import Compression as Compression, Evaluation as Evaluation
from .training.calibrate import calibrate as calibrate
from .training.train import train as train
from .utils.distributed import together as together
from .utils.progress import ProgressEvent as ProgressEvent

__version__: str
