import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image

import seewhy
from seewhy.training import cache
from seewhy.training.cache import FeatureCache, get_cache_path

NAN = np.float32("nan").tobytes()
# Each maps a row's stored value, and that of the next row, to the damaged value.
ROW_DAMAGES = {
    "flipped_first_byte": lambda value, _: bytes([value[0] ^ 1]) + value[1:],
    "flipped_last_byte": lambda value, _: value[:-1] + bytes([value[-1] ^ 1]),
    "truncated": lambda value, _: value[:-4],
    "misaligned": lambda value, _: value[:-1],
    "extended": lambda value, _: value + bytes(4),
    "empty": lambda *_: b"",
    "nan": lambda value, _: value[:-4] + NAN,
    "null": lambda *_: None,
    "text": lambda *_: "not a vector",
    "integer": lambda *_: 7,
    "other_key": lambda _, next_value: next_value,
}


@pytest.fixture
def data(tmp_path, write_classes, monkeypatch):
    monkeypatch.setenv("SEEWHY_CACHE", str(tmp_path / "cache"))
    return write_classes(tmp_path / "data", {"red": 10, "blue": 10})


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_features_are_reused_after_images_and_classes_are_added(data, write_classes, tiny_cnn):
    assert seewhy.train(data, model=tiny_cnn).summary.reused == 0
    write_classes(data, {"green": 4}, seed=1)
    (data / "red/0.png").rename(data / "red/moved.png")
    cached, uncached = seewhy.train(data, model=tiny_cnn), seewhy.train(data, model=tiny_cnn, cache=False)
    assert (cached.summary.reused, uncached.summary.reused) == (20, 0)
    torch.testing.assert_close(cached.module.fc.weight, uncached.module.fc.weight, rtol=1e-2, atol=1e-2)


def test_changed_image_of_same_size_and_mtime_is_recomputed(data, create_color_image, tiny_cnn):
    path = data / "red/x.bmp"
    for color, reused_count in (("red", 0), ("blue", 20)):
        Image.fromarray(create_color_image(color, np.random.default_rng(0))).save(path)
        os.utime(path, (1, 1))
        assert seewhy.train(data, model=tiny_cnn).summary.reused == reused_count


def test_features_are_not_reused_for_other_model_or_input_size(data, tiny_cnn):
    module = seewhy.load(tiny_cnn).module
    assert [seewhy.train(data, model=module).summary.reused for _ in range(2)] == [0, 20]
    assert seewhy.train(data, model=module, img_size=40).summary.reused == 0
    module.conv1[0].weight.data[0, 0, 0, 0] += 1e-3
    assert seewhy.train(data, model=module).summary.reused == 0
    module.bn1.eps = 0.1
    assert seewhy.train(data, model=module).summary.reused == 0
    module.bn1.register_forward_hook(lambda _module, _inputs, output: output + 1)
    assert seewhy.train(data, model=module).summary.reused == 0


def test_damaged_rows_are_recomputed_and_repaired(data, tiny_cnn):
    options = {"model": tiny_cnn, "batch_size": 1}  # so that no feature depends on the other images of a batch
    expected = seewhy.train(data, **options)
    with closing(sqlite3.connect(get_cache_path())) as database, database:
        keys, values = zip(*database.execute("SELECT key, vector FROM features"), strict=True)
        for index, damage in enumerate(ROW_DAMAGES.values()):
            value = damage(values[index], values[index + 1])
            database.execute("UPDATE features SET vector = ? WHERE key = ?", [value, keys[index]])
    for reused_count in (20 - len(ROW_DAMAGES), 20):
        classifier = seewhy.train(data, **options)
        assert classifier.summary.reused == reused_count
        assert_same_model(classifier, expected)


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: b"not a database" * 100,
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
        lambda content: content.replace(b"vector BLOB", b"column BLOB"),
    ],
    ids=["garbage", "truncated", "undecodable_schema", "other_schema"],
)
def test_damaged_database_is_reported_once_and_not_used(data, tiny_cnn, caplog, damage):
    expected = seewhy.train(data, model=tiny_cnn)
    get_cache_path().write_bytes(damage(get_cache_path().read_bytes()))
    assert_same_model(seewhy.train(data, model=tiny_cnn), expected)
    assert caplog.text.count(str(get_cache_path())) == 1


def test_cache_evicts_oldest_rows(data, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2_000_000)
    with closing(FeatureCache("model")) as store:
        for index in range(4000):
            store.put_vector(index.to_bytes(4), np.full(384, index))
        assert store.get_vector((0).to_bytes(4)) is None
        assert store.get_vector((3999).to_bytes(4))[0] == 3999
    assert get_cache_path().stat().st_size < 3_000_000
