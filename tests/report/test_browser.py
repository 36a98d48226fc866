"""The page in real Chromium. SEEWHY_CHROMIUM may name a browser that is not on the PATH."""

import os
import shutil

import numpy as np
import pytest

import seewhy
from seewhy.report import render
from seewhy.report.records import ReportRecord
from seewhy.report.thumbnails import create_thumbnail

NAMES = ["<b>x</b>", "</script><img src=x>", "{{7*7}}", "=1+1", "고양이", "long" * 80, "<!--<script>"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    candidates = [os.environ.get("SEEWHY_CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if (executable := next(filter(None, map(shutil.which, candidates)), None)) is None:
        pytest.skip("there is no Chromium on the PATH or in SEEWHY_CHROMIUM")
    with api.sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        yield playwright.chromium.launch(executable_path=executable, args=flags, timeout=0)


@pytest.fixture
def open_page(browser):
    """Opens a file. A script error, a policy violation or any further request fails the test."""
    page, errors = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))

    def open_page(path):
        allowed = ("data:", path.as_uri())
        page.on("request", lambda request: request.url.startswith(allowed) or errors.append(request.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def colors_report(tmp_path_factory, trained, colors):
    """The evaluation and the report of data with two mislabeled images and one duplicate."""
    directory = shutil.copytree(colors, tmp_path_factory.mktemp("report") / "colors")
    for number in (0, 1):
        (directory / f"test/red/{number}.png").rename(directory / f"test/blue/red-{number}.png")
    shutil.copy(directory / "train/green/3.png", directory / "test/green/copy.png")
    return seewhy.evaluate(trained, directory, report=directory / "r.html"), directory / "r.html"


def test_matrix_and_viewer_work_by_keyboard(open_page, colors_report):
    page = open_page(colors_report[1])
    page.check("#matrix-guesses")
    for key in ("Tab", "ArrowDown", "ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    assert page.inner_text("#subset-title") == "Labeled blue, predicted red (2)"
    page.locator("#subset .card").first.press("Enter")
    first_title = page.inner_text("#viewer-title")
    page.keyboard.press("ArrowRight")
    assert {first_title, page.inner_text("#viewer-title")} == {"test/blue/red-0.png", "test/blue/red-1.png"}
    assert page.eval_on_selector("#viewer img", "async img => (await img.decode(), img.naturalWidth)") == 48
    page.keyboard.press("Escape")
    assert page.locator("dialog[open]").count() == 1


def test_gallery_filters_cards_and_toggles_overlays(open_page, colors_report):
    page = open_page(colors_report[1])
    cards = page.locator("#gallery .card")
    assert cards.count() == 21
    assert "red-" in cards.first.inner_text()
    assert page.locator("#mislabeled-list .card").count() == 2
    assert "copy.png" in page.inner_text("#duplicate-list")
    page.select_option("#gallery-class", label="blue")
    assert cards.count() == 7
    page.click("#gallery-filters button:has-text('Mistakes')")
    assert cards.count() == 2
    page.fill("#gallery-search", "1.PNG")
    assert cards.count() == 1
    overlays = cards.first.locator("canvas"), cards.first.locator(".box").first
    assert [overlay.is_visible() for overlay in overlays] == [False, True]
    page.check("#gallery [data-overlay=maps]")
    page.uncheck("#gallery [data-overlay=boxes]")
    assert [overlay.is_visible() for overlay in overlays] == [True, False]


def test_slider_starts_at_model_rate_and_opens_changed_images(open_page, colors_report):
    metrics, page = colors_report[0].open_set, open_page(colors_report[1])

    def read_rejected_counts():
        return [int(text.split()[0]) for text in page.locator("#rate-metrics dd span").all_inner_texts()[:2]]

    initial_counts = read_rejected_counts()
    assert initial_counts == [metrics["known_rejected"] * 16, metrics["unknown_rejected"] * 5]
    page.press("#rate", "End")
    assert page.inner_text("#rate-command").endswith("--reject-rate 0.5")
    page.click("#rate-changes")
    assert page.locator("#subset .card").count() == sum(read_rejected_counts()) - sum(initial_counts) > 0


@pytest.mark.parametrize("has_labels", [True, False])
def test_names_are_escaped_and_fit_narrow_viewport(open_page, color_counter, create_color_image, tmp_path, has_labels):
    rng, report = np.random.default_rng(0), tmp_path / "<i>.html"
    model = color_counter.replace(labels=NAMES[:2] + NAMES[5:6] if has_labels else NAMES[2:5])
    images = [create_color_image(color, rng) for color in ("red", "green", "blue") * 3]
    if has_labels:
        model = seewhy.calibrate(model, zip(images, model.labels * 3, strict=True), method="energy")
        seewhy.evaluate(model, zip(images, NAMES, strict=False), report=report)
    else:
        list(seewhy.predict(model, [*images, "<b>missing.png"], report=report))
    page = open_page(report)
    expected_names = NAMES if has_labels else NAMES[2:5]
    assert set(page.locator("#class-table tbody th").all_text_contents()) == set(expected_names)
    assert page.locator("script").count() == 2
    assert page.locator("img[src=x], #class-table b, #about b").count() == 0
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.locator("#gallery .card").first.click()
    assert page.eval_on_selector("#viewer", "dialog => dialog.scrollWidth <= dialog.clientWidth")


def test_page_of_1000_classes_meets_size_limit_and_counts_omissions(open_page, create_contents, tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(96, 96, 3), dtype=np.uint8)  # compresses worst
    thumbnail = create_thumbnail(noise)
    cells = {(label, label, False): 9 for label in range(1000)} | {(900, 3, False): 7, (5, 6, False): 1}
    pairs = [(900, 3)] * 4 + [(label, label) for label in range(200)]
    records = [
        ReportRecord(index, "a.jpg", (96, 96), label, ((prediction, 0.9),), thumbnail=thumbnail)
        for index, (label, prediction) in enumerate(pairs)
    ]
    records[0].thumbnail = None
    monkeypatch.setattr(render, "MAX_PAGE_BYTES", 800_000)
    content = render.render_page(create_contents(cells, 1000, records=records))
    assert 300_000 < len(content) < 800_000
    (tmp_path / "r.html").write_bytes(content)
    page = open_page(tmp_path / "r.html")
    assert "8,804 are left out" in page.inner_text("#left-out")
    assert page.locator("#matrix tbody th").all_inner_texts() == ["class 900", "class 3", "class 5", "class 6"]
    page.select_option("#matrix-class", label="class 3")
    page.click("#matrix button.wrong")
    assert page.inner_text("#subset .status").startswith("7 images: 3 shown, 1 listed by name only, 3 left out")
    assert page.locator("*").count() < 4000
