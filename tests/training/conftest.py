import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

import seewhy
from seewhy.cli import main


def write_wedges(directory, count, seed):
    rng = np.random.default_rng(seed)
    for name in ("left", "right"):
        (directory / name).mkdir(parents=True)
        for index in range(count):
            background = rng.integers(0, 120, 3) + rng.normal(0, 10, (48, 48, 3))
            image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
            x, y, radius = *rng.integers(18, 30, 2), rng.integers(9, 15)
            corners = [(x - radius, y), (x + radius, y - radius), (x + radius, y + radius)]
            ImageDraw.Draw(image).polygon(corners, fill=tuple(rng.integers(150, 256, 3).tolist()))
            (image if name == "left" else ImageOps.mirror(image)).save(directory / name / f"{index}.png")


@pytest.fixture(scope="session")
def wedges(tmp_path_factory):
    """A task that fine-tuning solves and frozen random features do not: the direction that a wedge points in."""
    directory = tmp_path_factory.mktemp("wedges")
    write_wedges(directory / "train", 40, seed=0)
    write_wedges(directory / "test", 50, seed=1)
    return directory


@pytest.fixture(scope="session")
def run_cli():
    def run_command(*arguments):
        """Return the exit status."""
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code

    return run_command


@pytest.fixture(scope="session")
def interrupt_training():
    def train_until_epoch(*arguments, at_epoch=2, **options):
        """Call `train`, and interrupt it at the start of `at_epoch`."""

        def raise_interrupt(event):
            if event.description.startswith(f"Epoch {at_epoch} "):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            seewhy.train(*arguments, progress=raise_interrupt, **options)

    return train_until_epoch


@pytest.fixture(scope="session")
def read_files():
    def read_directory(directory):
        """Return the content of each file, and None for each subdirectory, by relative path."""
        return {
            path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
            for path in directory.rglob("*")
        }

    return read_directory
