"""The click tool and first-slice loading, with a click model of constant output."""

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.support.accounts import add_account, execute_sql
from tests.support.browser_actions import confirm_submission, drag_mouse, sign_in, wait_for_case
from tests.support.click_site import (
    DRAFT,
    SHAPE,
    download_latest_annotation,
    keep_requested_slices,
    queue_case,
    start_click_site,
    use_release,
)

pytestmark = pytest.mark.browser

PIXEL_MM = np.array([1.5, 2.0])  # along columns and rows


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with start_click_site(tmp_path_factory.mktemp("clicks")) as site:
        site.account = add_account(site, "Clinician", "admin")
        yield site


@pytest.fixture
def case(target, page):
    sign_in(page, target, target.account)
    yield queue_case(target, "RAS")
    execute_sql(target, "UPDATE queue_items SET state = 'done' WHERE state = 'open'")


def open_case(page, target, case):
    page.goto(f"{target.site.url}/worklist")
    page.locator(f"form[action='/worklist/{case.item_id}/open'] button").click()


def get_screen_point(page, row, column):
    box, extent_mm = page.locator("#slice").bounding_box(), PIXEL_MM * SHAPE[:0:-1]
    corner, size = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])
    offset_mm = (np.array([column, row]) + 0.5) * PIXEL_MM - extent_mm / 2
    return (corner + size / 2 + offset_mm * (size / extent_mm).min()).tolist()


def drag_pixels(page, *pixels):
    """Click one (row, column), or drag through several, and wait for the click model's response."""
    drag_mouse(page, [get_screen_point(page, *pixel) for pixel in pixels])
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#slice")).not_to_have_attribute("aria-busy", "true")


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_clicks_box_and_undo_store_expected_voxels(target, page, case, tmp_path):
    open_case(page, target, case)
    wait_for_case(page)
    expect(page.get_by_role("button", name="Inside, or box")).to_have_attribute("aria-pressed", "true")
    expected = keep_requested_slices(DRAFT)

    press_keys(page, "2")
    drag_pixels(page, (20, 30))
    drag_pixels(page, (22, 24))
    press_keys(page, "z")
    drag_pixels(page, (4, 30), (9, 40))
    page.keyboard.down("Shift")
    drag_pixels(page, (30, 38))
    page.keyboard.up("Shift")
    expected[1, 20, 30], expected[1, 4:10, 30:41], expected[1, 28:32, 36:42] = 2, 2, 0
    press_keys(page, "Enter")

    # The brush marks one pixel of the node, which a negative click keeps even after a reload.
    page.locator("#brush-size").fill("1")
    page.locator("#brush-size").blur()
    press_keys(page, "b")
    drag_pixels(page, (34, 8))
    expect(page.locator("#save-status")).to_have_text("Saved")
    page.reload()
    wait_for_case(page)
    press_keys(page, "u")
    drag_pixels(page, (10, 10))
    expected[3, 6:14, 6:14], expected[3, 34, 8] = 0, 2
    press_keys(page, "2")
    drag_pixels(page, (30, 8))
    expected[3, 28:34, 6:12] = 0

    press_keys(page, "ArrowLeft")
    drag_pixels(page, (30, 8))
    expect(page.locator("#notice")).to_contain_text("This slice is accepted")
    press_keys(page, "ArrowRight", "Enter")
    confirm_submission(page)

    assert np.array_equal(download_latest_annotation(target, case, tmp_path), expected)
    (effort,) = target.admin.http.get("/effort").json()
    assert effort["click_count"] == 6
    page.goto(f"{target.site.url}/effort")
    expect(page.locator("tbody")).to_contain_text(f"{effort['changed_outline_mm']:.0f} mm")


def test_propagated_slices_are_reviewed_only_if_accepted(target, page, case, tmp_path):
    with use_release(target.opened_site, "foreground"):
        open_case(page, target, case)
        wait_for_case(page)
        press_keys(page, "ArrowRight", "Enter")  # accepts slice index 3, and returns to index 1
        page.mouse.move(*get_screen_point(page, 10, 10))
        press_keys(page, "t")
        expect(page.locator("#notice")).to_contain_text("Proposed changes on 2 of the other slices")
    press_keys(page, "ArrowUp")
    expect(page.locator("#slice-status")).to_have_text("Proposed, not accepted yet")
    press_keys(page, "Enter", "Enter")  # accepts indices 2 and 1
    page.get_by_role("button", name="Discard those changes").click()
    page.get_by_role("button", name="Submit and open").focus()
    confirm_submission(page)

    stored = download_latest_annotation(target, case, tmp_path)
    assert target.admin.list_annotations(case.case_id)[0].reviewed["GTVp"] == [1, 2, 3]
    assert np.array_equal(stored[[1, 3]], DRAFT[[1, 3]]) and not stored[[0, 4]].any()
    assert (stored[2] == 1).sum() > (DRAFT[2] == 1).sum()


def test_tool_is_unavailable_with_release_without_click_model(target, page, case):
    with use_release(target.opened_site, None):
        open_case(page, target, case)
        wait_for_case(page)
    press_keys(page, "i")
    expect(page.locator("#notice")).to_contain_text("has no click model")
    expect(page.get_by_role("button", name="Brush")).to_have_attribute("aria-pressed", "true")


def test_requested_slice_is_usable_before_stack_has_loaded(target, page, case):
    held_routes = []
    page.route(lambda url: "/stacks/" in url and "slice_index" not in url, lambda r: held_routes.append(r))
    open_case(page, target, case)
    expect(page.locator("#slice-status")).to_contain_text("To review")
    press_keys(page, "Enter")
    expect(page.locator("#slice-status")).to_have_text("Loading…")
    press_keys(page, "Enter")  # ignored, because the slice is not displayed
    held_routes[0].continue_()
    wait_for_case(page)
    expect(page.locator("#review-progress")).to_have_text("1 of 2 done")
    expect(page.locator("#slice-status")).to_contain_text("To review")
