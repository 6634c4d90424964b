"""A 2D colour image in the editor."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.accounts import add_account
from tests.support.browser_actions import drag_mouse, sign_in, wait_for_case
from tests.support.colour_images import HEIGHT, WIDTH, read_png, write_colour_dataset
from tests.support.running_site import start_site

pytestmark = pytest.mark.browser


def test_editor_shows_colours_and_exports_stroke_where_it_was_drawn(page, tmp_path):
    dataset = write_colour_dataset(tmp_path / "data", 1)
    (image_path,), (mask_path,) = (dataset / "images").iterdir(), (dataset / "labels").iterdir()
    with start_site("source", tmp_path, api_only=True) as source:
        [case] = source.admin.upload_cases(image_path, mask_path).cases
        sign_in(page, source, add_account(source, "Anna"))
        page.goto(f"{source.site.url}/editor/{case.id}")
        wait_for_case(page)
        expect(page.locator("#brush-size-value")).to_have_text("6 px")
        expect(page.locator("#orthogonal-views")).to_have_count(0)
        box = page.locator("#slice").bounding_box()
        scale = min(box["width"] / WIDTH, box["height"] / HEIGHT)
        x, y = (box["width"] - scale * (WIDTH - 7)) / 2, (box["height"] - scale * (HEIGHT - 7)) / 2
        red, green, blue, _ = page.locator("#slice").evaluate(
            "(canvas, [x, y]) => [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]", [x, y]
        )
        assert np.abs(np.subtract((red, green, blue), (150, 50, 50))).max() < 30

        page.keyboard.press("b")
        drag_mouse(page, [(box["x"] + x, box["y"] + y), (box["x"] + x + 1, box["y"] + y)])
        page.get_by_role("button", name="Files").click()
        with page.expect_download() as download:
            page.locator("p", has_text="As shown").get_by_role("link", name="PNG").click()
        added = (read_png(download.value.path()) > 0) & (read_png(mask_path) == 0)
        assert added[3, 3] and added.sum() == added[:8, :8].sum()
