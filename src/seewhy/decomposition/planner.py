"""Choosing each layer's scheme and channel count to minimize the measured time under an error budget."""

from dataclasses import dataclass, replace

import numpy as np

from seewhy.decomposition.geometry import Geometry, Scheme
from seewhy.decomposition.rewriter import Plan
from seewhy.decomposition.timing import LayerTimer
from seewhy.decomposition.tracing import TargetLayer

# A change must be this much faster, so that timing noise does not use up the error budget.
_MIN_SPEEDUP = 1.05
_MAX_TIMING_ROUNDS = 16
# One unit of error must save at least this fraction of the original time.
_MIN_MULTIPLIER = 0.06

# Indices into a table's input channel counts, output channel counts and schemes. (0, 0, 0) is the original layer.
type _Index = tuple[int, ...]


@dataclass(frozen=True)
class Candidates:
    """One layer's options, each with its estimated error. The first of each is the original."""

    schemes: dict[Scheme, float]
    in_channels: dict[int, float]


@dataclass(frozen=True)
class PlanEstimate:
    """A plan, with the time that its layers take for one image and the sum of their estimated errors."""

    plan: Plan
    seconds: float
    error: float


class _CostTable:
    """One layer's times. An unmeasured entry is extrapolated by operation count from a similar, measured one."""

    def __init__(self, target: TargetLayer, options: Candidates, out_channels: list[int], timer: LayerTimer) -> None:
        self.target, self.out_channels, self._timer = target, out_channels, timer
        self.schemes, self.in_channels = list(options.schemes), list(options.in_channels)
        self.errors = np.add.outer([*options.in_channels.values()], [*options.schemes.values()])[:, None, :]
        shape = len(self.in_channels), len(self.out_channels), len(self.schemes)
        self._operations, self.seconds = np.full(shape, np.inf), np.full(shape, np.inf)
        self.is_measured = np.zeros(shape, dtype=bool)
        for index in np.ndindex(shape):
            scheme, geometry = self.schemes[index[2]], self._get_geometry(index)
            if scheme.is_valid_for(geometry):  # pruning may leave too few channels for its ranks
                self._operations[index] = scheme.count_operations(geometry, target.input_size)
        for position, scheme in enumerate(self.schemes):
            if scheme.split == "none":
                self.measure_entry((0, 0, position), [other.int8 == scheme.int8 for other in self.schemes])

    def measure_entry(self, index: _Index, is_similar: list[bool] | None = None) -> None:
        scheme = self.schemes[index[2]]
        is_similar = is_similar or [replace(other, ranks=scheme.ranks) == scheme for other in self.schemes]
        seconds = self._timer.measure_seconds(self.target, self._get_geometry(index), scheme)
        extrapolated = np.array(is_similar) & ~self.is_measured & np.isfinite(self._operations)
        self.seconds[extrapolated] = seconds * self._operations[extrapolated] / self._operations[index]
        self.seconds[index], self.is_measured[index] = seconds, True

    def compute_costs(self, multiplier: float, measured_only: bool) -> np.ndarray:
        seconds = _MIN_SPEEDUP * np.where(self.is_measured | (not measured_only), self.seconds, np.inf)
        seconds[0, 0, 0] = self.seconds[0, 0, 0]
        return seconds + multiplier * self.errors

    def _get_geometry(self, index: _Index) -> Geometry:
        in_channels, out_channels = self.in_channels[index[0]], self.out_channels[index[1]]
        return replace(self.target.geometry, in_channels=in_channels, out_channels=out_channels)


class Planner:
    """Minimizes time + multiplier * error, and bisects for the Lagrange multiplier that meets the error budget.

    Only the entries that a solution selects are timed. It is then solved again, until all of them are measured.
    """

    def __init__(self, targets: dict[str, TargetLayer], candidates: dict[str, Candidates], timer: LayerTimer) -> None:
        prunable = {path: options for path, options in candidates.items() if len(options.in_channels) > 1}
        pruned_outputs = {targets[path].producer: list(prunable[path].in_channels) for path in prunable}
        chains: dict[str | None, list[_CostTable]] = {}  # of layers that are linked by prunable channels
        for path, options in candidates.items():
            chains[path] = chains[targets[path].producer] if path in prunable else []
            out_channels = pruned_outputs.get(path, [targets[path].geometry.out_channels])
            chains[path].append(_CostTable(targets[path], options, out_channels, timer))
        self._chains = [chain for path, chain in chains.items() if path not in prunable]

    def find_plan(self, max_error: float) -> PlanEstimate:
        """Return the fastest plan whose estimated error is at most `max_error`."""
        for _ in range(_MAX_TIMING_ROUNDS):
            solution = self._solve_budget(max_error, measured_only=False)
            unmeasured = {table: index for table, index in solution.items() if not table.is_measured[index]}
            if not unmeasured:
                break
            for table, index in unmeasured.items():
                table.measure_entry(index)
        return _estimate_plan(self._solve_budget(max_error, measured_only=True))

    def _solve_budget(self, max_error: float, *, measured_only: bool) -> dict[_CostTable, _Index]:
        best: dict[_CostTable, _Index] = {table: (0, 0, 0) for chain in self._chains for table in chain}
        if max_error <= 0:
            return best
        min_multiplier, low, high = _MIN_MULTIPLIER * _estimate_plan(best).seconds, 0.0, 20.0
        for _ in range(13):
            exponent = (low + high) / 2
            solution: dict[_CostTable, _Index] = {}
            for chain in self._chains:
                solution |= _solve_chain(chain, min_multiplier * 2**exponent, measured_only)
            if _estimate_plan(solution).error <= max_error:
                best, high = solution, exponent
            else:
                low = exponent
        return best


def _solve_chain(chain: list[_CostTable], multiplier: float, measured_only: bool) -> dict[_CostTable, _Index]:
    """Return the entries of lowest total cost whose channel counts agree, by dynamic programming."""
    best_totals, steps = np.zeros(1), []
    for table in chain:
        costs = table.compute_costs(multiplier, measured_only)
        totals = best_totals[:, None] + costs.min(2)
        steps.append((table, costs, totals.argmin(0)))
        best_totals = totals.min(0)
    solution, out_index = {}, 0
    for table, costs, backpointers in reversed(steps):
        in_index = int(backpointers[out_index])
        solution[table] = in_index, out_index, int(costs[in_index, out_index].argmin())
        out_index = in_index
    return dict(reversed(solution.items()))


def _estimate_plan(solution: dict[_CostTable, _Index]) -> PlanEstimate:
    entries = solution.items()
    schemes = {table.target.path: table.schemes[index[2]] for table, index in entries if index[2]}
    in_channels = {table.target.path: table.in_channels[index[0]] for table, index in entries if index[0]}
    seconds = sum(table.seconds[index] for table, index in entries)
    error = sum(table.errors[index[0], 0, index[2]] for table, index in entries)
    return PlanEstimate(Plan(schemes, in_channels), float(seconds), float(error))
