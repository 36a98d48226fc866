import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image, ImageEnhance, ImageOps
from scipy.fft import dctn
from scipy.spatial.distance import cdist

from seewhy.data import duplicates
from seewhy.data.duplicates import (
    DuplicateIndex,
    compute_pixel_descriptor,
    find_nearest,
    find_pixel_duplicates,
    project_features,
)


@pytest.fixture(params=[1, 700, 4_000_000])
def vary_chunk_size(request, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_PAIRS", request.param)


def create_scene(rng):
    """Return an image of random smooth blobs."""
    return Image.fromarray(rng.normal(128, 30, (8, 8, 3)).clip(0, 255).astype(np.uint8)).resize((96, 72))


def find_originals(images, originals):
    descriptors = ([compute_pixel_descriptor(np.asarray(image)) for image in split] for split in (images, originals))
    return find_pixel_duplicates(*map(np.stack, descriptors)).tolist()


@pytest.mark.parametrize("feature_count", [5, 64, 150])
def test_projection_sums_every_64th_feature_and_is_idempotent(feature_count):
    features = np.random.default_rng(0).normal(size=(3, feature_count))
    embeddings = project_features(features)
    assert_allclose(embeddings.T, [features[:, column::64].sum(1) for column in range(64)], atol=1e-6)
    assert np.array_equal(project_features(embeddings), embeddings)


@pytest.mark.usefixtures("vary_chunk_size")
def test_find_nearest_matches_brute_force_far_from_origin():
    points, queries = np.split(np.random.default_rng(0).normal(1000, 1, (90, 64)).astype(np.float32), [60])
    distances, indices = find_nearest(queries, points)
    assert indices.tolist() == cdist(queries, points).argmin(1).tolist()
    assert_allclose(distances, cdist(queries, points).min(1), rtol=1e-5)


@pytest.mark.usefixtures("vary_chunk_size")
def test_index_matches_brute_force():
    rng, groups = np.random.default_rng(0), np.arange(60) // 2
    features = rng.normal(size=(30, 64))[groups] + rng.normal(0, 0.01, (60, 64))
    index = DuplicateIndex.from_features(features, groups)
    neighbor_distances = np.where(groups[:, None] != groups, cdist(features, features), np.inf).min(1)
    assert_allclose(index.neighbor_distances, neighbor_distances, rtol=1e-5)
    queries = features + rng.normal(size=(60, 64)) * np.linspace(0, 1, 60)[:, None]
    for radius in (0.3, 0.6):
        expected = [
            row.argmin() if row.min() <= radius * neighbor_distances[row.argmin()] else -1
            for row in cdist(queries, features)
        ]
        assert 0 < expected.count(-1) < 60
        assert index.find_duplicates(queries, radius).tolist() == expected


def test_index_supports_slicing_concatenation_and_no_rows():
    features = np.random.default_rng(0).normal(size=(4, 64))
    index, empty = DuplicateIndex.from_features(features, range(4)), DuplicateIndex.create_empty()
    assert (index[[3]] + empty + index[[0, 1]]).find_duplicates(features).tolist() == [1, 2, -1, 0]
    assert empty.find_duplicates(features).tolist() == [-1] * 4


@pytest.mark.usefixtures("vary_chunk_size")
def test_max_radius_matches_brute_force():
    features, groups = np.random.default_rng(0).normal(size=(400, 12)), np.arange(400)
    features[:40], groups[:40] = (features[40:80] + 0.01, groups[40:80])  # near-duplicates, which must not count
    distances = np.where(groups[:, None] != groups, cdist(features, features), np.inf)
    first, second = np.sort(distances[::2], axis=1)[:, :2].T  # every second image is sampled
    expected = np.quantile(first / second, 0.01) ** 2
    assert 0.3 < expected < 0.6  # not clipped
    assert DuplicateIndex.from_features(features, groups).estimate_max_radius() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("dimension_count", "noise", "max_false_matches"), [(64, 0.3, 0), (5, 0.02, 6)])
def test_max_radius_finds_edits_and_excludes_distinct_images(dimension_count, noise, max_false_matches):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(600, dimension_count)).astype(np.float32)
    index = DuplicateIndex.from_features(features[:300], np.arange(300))
    edited, radius = features[:50] + rng.normal(0, noise, (50, dimension_count)), index.estimate_max_radius()
    assert index.find_duplicates(edited, radius).tolist() == list(range(50))
    assert (index.find_duplicates(features[300:], radius) >= 0).sum() <= max_false_matches


def test_pixel_descriptor_is_weighted_dct():
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    expected = dctn(pixels.transpose(2, 0, 1).astype(float), axes=(1, 2))[:, :8, :8] * np.hypot(*np.indices((8, 8)))
    assert_allclose(compute_pixel_descriptor(pixels), expected / np.linalg.norm(expected), atol=1e-6)
    assert not compute_pixel_descriptor(np.full((9, 7, 3), 200, np.uint8)).any()


@pytest.mark.usefixtures("vary_chunk_size")
def test_pixel_search_matches_edited_duplicates_only():
    rng = np.random.default_rng(0)
    originals = [create_scene(rng) for _ in range(30)]
    edited = [originals[index].transpose(method) for index, method in enumerate(Image.Transpose)]
    edited += [originals[7].reduce(2), ImageEnhance.Brightness(originals[8]).enhance(0.7)]
    edited += [ImageOps.crop(originals[9], 1)]
    distinct = [Image.new("RGB", (9, 9), "red"), *(create_scene(rng) for _ in range(30))]
    originals += [Image.new("RGB", (9, 9), "blue")]
    assert find_originals(edited + distinct, originals) == [*range(10), *[-1] * 31]


def test_pixel_search_separates_images_from_fixed_camera():
    rng = np.random.default_rng(0)
    background = create_scene(rng)
    images = [Image.blend(background, create_scene(rng), 0.1) for _ in range(50)]
    assert find_originals([images[3], *images[30:]], images[:30]) == [3, *[-1] * 20]
