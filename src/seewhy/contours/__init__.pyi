from .appearance.axis import MedialAppearance as MedialAppearance
from .appearance.transform import amat as amat
from .drawing import (
    Drawing as Drawing,
    contour_lengths as contour_lengths,
    curvatures as curvatures,
    lengths as lengths,
    orientations as orientations,
)
from .junction_detection import KINDS as KINDS, Junction as Junction, junctions as junctions
from .rendering import render as render
from .stimuli import (
    score_channels as score_channels,
    shift_contours as shift_contours,
    split_at_junctions as split_at_junctions,
    split_by_score as split_by_score,
)
from .svg import read_svg as read_svg, write_svg as write_svg
from .symmetry import (
    SCORES as SCORES,
    Branch as Branch,
    MedialAxis as MedialAxis,
    Scores as Scores,
    axis_scores as axis_scores,
    medial_axis as medial_axis,
    symmetry_scores as symmetry_scores,
)
from .tracing import trace as trace
from .vecld import read_vecld as read_vecld, write_vecld as write_vecld
from .visualization import COLORINGS as COLORINGS, colored as colored, histograms as histograms
