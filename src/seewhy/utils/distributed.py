"""Everything that runs differently under `torchrun` or `accelerate launch`.

No other module imports Accelerate or torch.distributed, and a single process imports neither here.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import TYPE_CHECKING, Any

from seewhy.errors import DatasetError, SeewhyError

if TYPE_CHECKING:
    import torch
    from accelerate import Accelerator, PartialState

# The number of items that each process handles between two exchanges of results.
_SHARD_SIZE = 256

_state: "PartialState | None" = None  # set within `together`


def is_launched() -> bool:
    """Return whether a launcher started this process as one of several."""
    return int(os.environ.get("WORLD_SIZE") or 1) > 1 and "LOCAL_RANK" in os.environ


@contextmanager
def together(device: object = None) -> Iterator[None]:
    """Divide the commands' work among the launched processes, if any. Each must make the same calls inside."""
    global _state
    previous_state = _state
    if is_launched() and _state is None:
        import torch
        from accelerate import PartialState

        if not torch.distributed.is_initialized():
            atexit.register(_destroy_process_group)
        _state = PartialState(cpu=not torch.accelerator.is_available() or str(device) == "cpu")
    try:
        yield
    finally:
        _state = previous_state


def get_rank() -> int:
    return 0 if _state is None else _state.process_index


def get_world_size() -> int:
    return 1 if _state is None else _state.num_processes


def is_main_process() -> bool:
    """Return whether this is the one process that prints results and writes files."""
    return get_rank() == 0


def all_gather[T](value: T) -> list[T]:
    """Return every process's `value`, by rank."""
    if _state is None:
        return [value]
    from accelerate.utils import gather_object

    return list(gather_object([value]))


def run_on_main[T](function: Callable[[], T]) -> T:
    """Call `function` in the main process only. All processes get its result or its error."""
    return _run_on_all(function if is_main_process() else lambda: None)[0]


def map_distributed[Item, Result](
    function: Callable[[Iterable[Item]], Iterator[Result]], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield one result for each item, in order and in every process. `function` maps a shard of the items."""
    if _state is None:
        yield from function(items)
        return
    rank, world_size = get_rank(), get_world_size()
    for chunk in batched(items, _SHARD_SIZE * world_size):
        shards = _run_on_all(lambda: list(function(chunk[rank::world_size])))  # noqa: B023  called at once
        if sum(map(len, shards)) != len(chunk):
            raise DatasetError("the processes were given different images; give each of them the same ones")
        yield from (shards[index % world_size][index // world_size] for index in range(len(chunk)))


def all_reduce_sum(values: "torch.Tensor") -> "torch.Tensor":
    """Return the sum of `values` over the processes. Every loss depends on it, so its gradient is summed too."""
    import torch

    def sum_copy(tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.detach().clone(memory_format=torch.contiguous_format)
        torch.distributed.all_reduce(total)
        return total

    total = sum_copy(values) + (values - values.detach())
    if total.requires_grad:
        total.register_hook(sum_copy)
    return total


@contextmanager
def create_accelerator(device: "torch.device", *, amp: bool, static_graph: bool) -> Iterator["Accelerator"]:
    """Yield an `Accelerator` for one run. Without `amp`, the precision is that of `accelerate launch`, or float32.

    `static_graph` declares that every pass uses the same parameters, which saves the search for unused ones.

    Accelerate keeps its settings for the whole process and refuses different ones. So a caller's settings stay
    in force, and ours are reset afterwards.
    """
    import torch
    from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
    from accelerate.state import AcceleratorState, is_initialized

    has_caller_state, has_process_state = is_initialized(), bool(PartialState._shared_state)
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    ddp_options = DistributedDataParallelKwargs(static_graph=static_graph, find_unused_parameters=not static_graph)
    try:
        yield Accelerator(
            device_placement=False,
            cpu=device.type == "cpu" and not has_process_state,
            mixed_precision=("fp16" if lacks_bf16 else "bf16") if amp and not has_caller_state else None,
            gradient_accumulation_steps=1,
            kwargs_handlers=[ddp_options],
        )
    finally:
        if not has_caller_state:
            AcceleratorState._reset_state(reset_partial_state=not has_process_state)


def _run_on_all(function: Callable[[], Any]) -> list[Any]:
    """Return every process's result. If one raises an error that the user can fix, all do, so that none hangs."""
    if _state is None:
        return [function()]
    try:
        result = function()
    except (SeewhyError, OSError) as error:
        result = (type(error) if isinstance(error, SeewhyError) else SeewhyError)(str(error))
    results = all_gather(result)
    if errors := [result for result in results if isinstance(result, SeewhyError)]:
        raise errors[0]
    return results


def _destroy_process_group() -> None:
    import torch

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
