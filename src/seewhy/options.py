"""The options of every command that runs a model. The command line derives its flags from these fields."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from seewhy.defaults import choose_batch_size
from seewhy.errors import OptionError
from seewhy.schemas import Preprocessing
from seewhy.utils.progress import Progress

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class RuntimeOptions:
    """What the commands and `Predictor` accept as `**options`."""

    img_size: int | None = None  # the input's size, for a model that seewhy has not trained or calibrated
    batch_size: int | None = None  # by default chosen for the device and the input's size
    workers: int | None = None  # threads that decode images; by default one for each core, up to 8
    device: "str | torch.device | None" = None  # by default the accelerator if there is one
    amp: bool = False  # mixed precision: faster on most GPUs and some CPUs, and results change slightly
    progress: Progress = True  # a callback, or whether to show a bar if standard error is a terminal

    def __post_init__(self) -> None:
        for name, minimum in (("img_size", 1), ("batch_size", 1), ("workers", 0)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise OptionError(f"{name} is {value}; pass at least {minimum}, or omit it")

    def get_batch_size(self, device_type: str, preprocessing: Preprocessing) -> int:
        height, width = preprocessing.size
        return self.batch_size or choose_batch_size(device_type, height * width)
