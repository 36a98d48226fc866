"""The planner against exhaustive search, on synthetic times and errors."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest

from seewhy.decomposition.geometry import Geometry, Scheme
from seewhy.decomposition.planner import Candidates, Planner
from seewhy.decomposition.tracing import TargetLayer

GEOMETRY = Geometry(32, 32, (3, 3), padding=(1, 1))
TARGETS = {
    path: TargetLayer(path, GEOMETRY, (1, 32, size, size), (size, size), True, producer=producer)
    for path, size, producer in [("a", 8, None), ("b", 6, "a"), ("c", 10, "b")]
}
SCHEME_ERRORS = {
    Scheme(): 0,
    Scheme("spatial", (16,)): 0.3,
    Scheme("spatial", (8,)): 1.1,
    Scheme("depthwise-first", (1,)): 0.01,
}
CANDIDATES = {
    "a": Candidates(SCHEME_ERRORS, {32: 0}),
    "b": Candidates(SCHEME_ERRORS, {32: 0, 16: 0.2}),
    "c": Candidates(SCHEME_ERRORS, {32: 0, 24: 0.05, 16: 0.9}),
}


class FakeTimer:
    """Time is proportional to the operation count, except that decoupling, with the lowest count, is slow."""

    def measure_seconds(self, target, geometry, scheme):
        slowdown = 20 if scheme.split == "depthwise-first" else 1
        return slowdown * scheme.count_operations(geometry, target.input_size)


def iter_all_plans():
    """Yield the time and the error of every plan."""
    channel_options = CANDIDATES["b"].in_channels.items(), CANDIDATES["c"].in_channels.items()
    for schemes in product(SCHEME_ERRORS, repeat=3):
        for (b_channels, b_error), (c_channels, c_error) in product(*channel_options):
            geometries = [
                replace(GEOMETRY, out_channels=b_channels),
                replace(GEOMETRY, in_channels=b_channels, out_channels=c_channels),
                replace(GEOMETRY, in_channels=c_channels),
            ]
            seconds = sum(map(FakeTimer().measure_seconds, TARGETS.values(), geometries, schemes))
            yield seconds, sum(map(SCHEME_ERRORS.get, schemes)) + b_error + c_error


@pytest.mark.parametrize("max_error", [0.1, 0.3, 0.7, 1.2, 2.5])
def test_plan_is_pareto_optimal(max_error):
    estimate = Planner(TARGETS, CANDIDATES, FakeTimer()).find_plan(max_error)
    assert 0.3 * max_error < estimate.error <= max_error
    min_seconds = min(seconds for seconds, error in iter_all_plans() if error <= estimate.error + 1e-9)
    assert estimate.seconds == pytest.approx(min_seconds)
    assert all(scheme.split == "spatial" for scheme in estimate.plan.schemes.values())


def test_plan_is_empty_if_no_candidate_is_faster():
    constant_timer = SimpleNamespace(measure_seconds=lambda *_: 1.0)
    plan = Planner(TARGETS, CANDIDATES, constant_timer).find_plan(100).plan
    assert not plan.schemes
    assert not plan.in_channels
