import numpy as np
import pytest
from PIL import Image


@pytest.fixture(scope="session")
def draw_boxes():
    """Return a function that draws one xyxy box of each color on gray (H, W, 3) pixels."""

    def draw_pixels(width, height, **boxes):
        pixels = np.full((height, width, 3), 128, np.uint8)
        for color, (x0, y0, x1, y1) in boxes.items():
            pixels[y0:y1, x0:x1] = {"red": (255, 0, 0), "blue": (0, 0, 255)}[color]
        return pixels

    return draw_pixels


@pytest.fixture
def write_image(tmp_path, draw_boxes):
    """Return a function that writes an image below tmp_path/data. Its `offset` makes its pixels distinct."""

    def write_file(name, offset, **options):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        box = {"blue" if "blue" in name else "red": (offset, 8, offset + 16, 24)}
        Image.fromarray(draw_boxes(64, 32, **box)).save(path, **options)
        return path

    return write_file


@pytest.fixture(scope="session")
def read_files():
    """Return a function that reads the files below a directory, other than hidden ones, by relative name."""

    def read_directory(directory):
        paths = (path for path in directory.rglob("[!.]*") if path.is_file())
        return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}

    return read_directory
