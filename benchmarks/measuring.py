"""The argument parser and the timers that the benchmarks share."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

SEEWHY = (sys.executable, "-m", "seewhy")
# A child process inherits its parent's peak memory, so each command is started by this small launcher.
_LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))
sys.exit(status != 0)
"""


def get_benchmark_name(benchmark: Callable) -> str:
    """Return the name on the command line: `large-photos` for the function `measure_large_photos`."""
    return benchmark.__name__.removeprefix("measure_").replace("_", "-")


def create_parser(description: str, benchmarks: Iterable[Callable] | dict[str, Callable]) -> argparse.ArgumentParser:
    """Return a parser of DATA [BENCHMARK ...]. Its result's `benchmarks` are the selected functions.

    Each is named by `get_benchmark_name`, unless `benchmarks` is a dictionary by name.
    """
    by_name = (
        benchmarks
        if isinstance(benchmarks, dict)
        else {get_benchmark_name(function): function for function in benchmarks}
    )

    def parse_benchmark(name: str) -> Callable:
        if name not in by_name:
            raise argparse.ArgumentTypeError(f"no such benchmark: {name}")
        return by_name[name]

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "benchmarks",
        nargs="*",
        type=parse_benchmark,
        default=[*by_name.values()],
        metavar="BENCHMARK",
        help=f"any of {', '.join(by_name)}; by default all",
    )
    return parser


def time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    """Return the result of `function`, and the seconds that it took."""
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def measure_median_times(functions: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """Return each function's median seconds. Calls are interleaved, so that varying load affects all alike."""
    rounds = [{name: time_call(function)[1] for name, function in functions.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in functions}


def measure_median_time(function: Callable[[], object], repeats: int = 3) -> float:
    return statistics.median(time_call(function)[1] for _ in range(repeats))


def measure_min_time(function: Callable[[], object], repeats: int = 5) -> float:
    return min(time_call(function)[1] for _ in range(repeats))


def time_command(*command: object, work_directory: str | Path) -> tuple[float, float]:
    """Return the seconds and the peak memory in MB of `command`. Its feature cache is in `work_directory`."""
    environment = os.environ | {"SEEWHY_CACHE": str(Path(work_directory, "cache"))}
    arguments = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
    process = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    if process.returncode:
        sys.exit(f"failed: {command}\n{process.stderr}")
    seconds, peak_memory = map(float, process.stdout.split())
    return seconds, peak_memory
