import json
import shutil
from pathlib import Path

import pytest

import seewhy


@pytest.fixture
def model_copy(trained, tmp_path):
    """A copy of the `trained` directory that a test may change."""
    return shutil.copytree(trained, tmp_path / "model")


@pytest.fixture(scope="session")
def released_models():
    """The directory of the frozen, tuned and compressed models that release 0.1 saved. Tests must not change it."""
    return Path(__file__).parents[1] / "model/saved/format-1"


@pytest.fixture(name="predict_colors", scope="session")
def predict_colors_fixture(colors):
    return lambda model: list(seewhy.predict(model, colors / "test", boxes=True))


@pytest.fixture(name="edit_config", scope="session")
def edit_config_fixture():
    def edit_config(directory, section=None, **changes):
        path = directory / "config.json"
        config = json.loads(path.read_text())
        (config if section is None else config[section]).update(changes)
        path.write_text(json.dumps(config))

    return edit_config
