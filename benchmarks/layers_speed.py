"""Time the layers against baselines from PyTorch and timm, interleaved in one process.

python benchmarks/layers_speed.py [--only lcn|boundary|attention|inference] [--keep-memory]
"""

import argparse
import ctypes
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import timm
import torch
from timm.layers import SelectiveKernel, SEModule
from timm.layers.cbam import CbamModule
from torch import Tensor, nn

import seewhy.nn as layers

type Job = Callable[[], object]

LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
LCN_CASES = [((2, 64, 256, 512), window) for window in (227, 63, 7)]
LCN_CASES += [((8, 64, 56, 56), 15), ((1, 16, 1000, 1500), 101), ((32, 256, 14, 14), 5)]

# Runs in a new process, because the peak resident size never decreases. The first pass loads the kernels.
PEAK_MEMORY_SCRIPT = """
import torch, seewhy.nn
layer = {layer}
layer(torch.randn(1, 64, 2, 512, requires_grad=True)).sum().backward()
x, grad = torch.randn(2, 64, 256, 512, requires_grad=True), torch.randn(2, 64, 256, 512)
def read_bytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
baseline = read_bytes("VmRSS")
output = layer(x)
forward = read_bytes("VmHWM") - baseline
output.backward(grad)
print(f"forward {{forward / x.nbytes:.2f}}, with backward {{(read_bytes('VmHWM') - baseline) / x.nbytes:.2f}}")
"""


def keep_freed_memory() -> None:
    """Stop glibc from returning mid-sized buffers to the system, to exclude page faults from the timings."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 1 << 25)


def compare_times(label: str, baseline: Job, candidate: Job, min_seconds: float = 1.0) -> None:
    """Print the median time of both jobs, and that of `candidate` as a multiple of that of `baseline`."""
    timings: tuple[list[float], list[float]] = [], []
    baseline(), candidate()  # warm-up
    deadline = time.perf_counter() + min_seconds
    while time.perf_counter() < deadline or len(timings[0]) < 7:
        for job, durations in zip((baseline, candidate), timings, strict=True):
            start = time.perf_counter()
            job()
            durations.append(time.perf_counter() - start)
    baseline_ms, candidate_ms = (1000 * statistics.median(durations) for durations in timings)
    ratio = candidate_ms / baseline_ms
    print(f"{label:58} baseline {baseline_ms:8.2f} ms   seewhy {candidate_ms:8.2f} ms   {ratio:.2f}x", flush=True)


def make_forward_job(layer: nn.Module, x: Tensor) -> Job:
    return partial(torch.no_grad()(layer), x)


def make_backward_job(layer: nn.Module, x: Tensor) -> Job:
    x = x.detach().requires_grad_()
    return partial(torch.autograd.grad, layer(x), [x, *layer.parameters()], torch.randn_like(x), True)


def make_training_job(layer: nn.Module, x: Tensor) -> Job:
    x, grad = x.detach().requires_grad_(), torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)


def benchmark_lcn() -> None:
    """LocalContextNorm against GroupNorm with the same groups."""
    for shape, window in LCN_CASES:
        x = torch.randn(shape)
        pair = nn.GroupNorm(shape[1] // 2, shape[1]), layers.LocalContextNorm(shape[1], window=window)
        for task, make_job in (("forward", make_forward_job), ("backward", make_backward_job)):
            compare_times(f"{shape} window {window} {task}", *(make_job(layer, x) for layer in pair))
    if sys.platform == "linux":
        for layer in ("torch.nn.GroupNorm(32, 64)", "seewhy.nn.LocalContextNorm(64, window=227)"):
            print(f"peak memory as a multiple of the input, {layer}:", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", PEAK_MEMORY_SCRIPT.format(layer=layer)], check=True)


def benchmark_boundary() -> None:
    """A 3x3 BoundaryConv2d against Conv2d."""
    for shape in ((1, 64, 56, 56), (8, 64, 56, 56), (1, 64, 120, 200), (4, 128, 112, 112), (8, 256, 14, 14)):
        for layout_name, layout in LAYOUTS.items():
            x, conv = torch.randn(shape).to(memory_format=layout), nn.Conv2d(shape[1], shape[1], 3, padding=1)
            pair = conv, layers.BoundaryConv2d.from_conv(conv)
            for task, make_job in (("forward", make_forward_job), ("training step", make_training_job)):
                compare_times(f"{shape} {layout_name} {task}", *(make_job(layer, x) for layer in pair))


def benchmark_attention() -> None:
    """Forward and backward passes against timm's layers."""
    for shape in ((8, 128, 56, 56), (8, 512, 14, 14)):
        channels = shape[1]
        pairs = {
            "SE": (SEModule(channels), layers.SqueezeExcite(channels)),
            "CBAM": (CbamModule(channels), layers.CBAM(channels)),
            "SK": (
                SelectiveKernel(channels, groups=32, split_input=False, rd_divisor=32),
                layers.SelectiveKernel(channels, groups=32),
            ),
        }
        for layout_name, layout in LAYOUTS.items():
            x = torch.randn(shape).to(memory_format=layout)
            for layer_name, pair in pairs.items():
                jobs = (make_training_job(layer, x) for layer in pair)
                compare_times(f"{layer_name} {shape} {layout_name}", *jobs, min_seconds=2)


def benchmark_inference() -> None:
    """for_inference against timm's eager model, on 224-pixel images."""
    names = {"sknet50": "skresnext50_32x4d", "resnet50": "resnet50", "efficientnet_b0": "efficientnet_b0"}
    for name, baseline_name in names.items():
        baseline, model = timm.create_model(baseline_name).eval(), timm.create_model(name)
        model.load_state_dict(baseline.state_dict())
        start = time.perf_counter()
        optimized = layers.for_inference(model)
        print(f"for_inference({name}) took {time.perf_counter() - start:.2f} s")
        for batch_size in (1, 8):
            x = torch.randn(batch_size, 3, 224, 224)
            jobs = make_forward_job(baseline, x), make_forward_job(optimized, x)
            compare_times(f"{name} batch {batch_size}", *jobs, min_seconds=3)


BENCHMARKS = {
    "lcn": benchmark_lcn,
    "boundary": benchmark_boundary,
    "attention": benchmark_attention,
    "inference": benchmark_inference,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", choices=BENCHMARKS)
    parser.add_argument("--keep-memory", action="store_true", help=keep_freed_memory.__doc__)
    args = parser.parse_args()
    if args.keep_memory:
        keep_freed_memory()
    for name, run_benchmark in BENCHMARKS.items():
        if args.only in (None, name):
            print(f"{name}: {run_benchmark.__doc__} {torch.get_num_threads()} threads.")
            run_benchmark()
