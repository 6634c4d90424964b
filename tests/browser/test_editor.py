"""Drawing in the editor. Positions are measured on screenshots and verified with SimpleITK."""

import io
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.image import imread
from matplotlib.path import Path as Polygon
from playwright.sync_api import expect
from scipy.ndimage import binary_opening
from scipy.spatial.transform import Rotation

from target_site.schemas import Select
from tests.support.accounts import add_account, add_temporary_label, execute_sql, open_signed_in_client
from tests.support.browser_actions import (
    click_control,
    confirm_submission,
    drag_mouse,
    sign_in,
    wait_for_case,
)
from tests.support.imaging.builders import make_grid, make_series, zip_directory
from tests.support.running_site import LABEL_NAMES, read_voxels, write_with_reference_geometry

pytestmark = pytest.mark.browser

# Voxel counts, and spacing in millimetres, along each scan's left, posterior and superior axes.
SIZE, SPACING = np.array([80, 56, 4]), np.array([1.5, 2.0, 6.0])
CENTRE = np.array([11.0, -23.0, 40.0])
FIDUCIAL = np.array([36.0, -30.0])  # a bright rod, left and anterior of the centre
L_SHAPE = np.array([(-42, -28), (-24, -28), (-24, 16), (6, 16), (6, 32), (-42, 32)], float)
TILT = Rotation.from_euler("xyz", [19, -11, 24], degrees=True)
LAYOUTS = {
    "axial": ("LPS", Rotation.identity()),
    "flipped": ("RAI", Rotation.identity()),
    "mirrored": ("RPS", Rotation.identity()),
    "permuted": ("SAL", Rotation.identity()),
    "oblique": ("LPS", TILT),
    "oblique and permuted": ("PIR", TILT),
}


@dataclass
class Scan:
    case_id: str
    item_id: str
    file: object
    tilt: Rotation

    def load_contour_points(self, target, directory):
        """Return the latest annotation's voxel centres in millimetres along the scan's LPS axes."""
        latest = target.admin.list_annotations(self.case_id)[-1]
        contour = sitk.ReadImage(target.admin.download_annotation(latest.id, directory))
        assert contour.IsSameImageGeometryAs(sitk.ReadImage(self.file), 1e-3, 1e-3)
        indices = np.argwhere(sitk.GetArrayFromImage(contour))[:, ::-1].tolist()
        points = np.reshape([contour.TransformIndexToPhysicalPoint(index) for index in indices], (-1, 3))
        return self.tilt.inv().apply(points - CENTRE)


def get_voxel_centres(axis):
    return (np.arange(SIZE[axis]) - (SIZE[axis] - 1) / 2) * SPACING[axis]


def write_scan(path, layout, seed):
    order, tilt = LAYOUTS[layout]
    voxels = np.random.default_rng(seed).integers(380, 420, SIZE[::-1]).astype(np.int16)
    left, posterior = np.meshgrid(get_voxel_centres(0), get_voxel_centres(1))
    voxels[:, np.hypot(left - FIDUCIAL[0], posterior - FIDUCIAL[1]) < 7] = 1000
    voxels[:, np.hypot(left - 40, posterior - 30) < 7] = 0
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(SPACING.tolist())
    image.SetOrigin([get_voxel_centres(axis)[0] for axis in range(3)])
    image = sitk.DICOMOrient(image, order)
    image.SetOrigin((tilt.apply(image.GetOrigin()) + CENTRE).tolist())
    image.SetDirection((tilt.as_matrix() @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    sitk.WriteImage(image, path)
    return path


@pytest.fixture(scope="module")
def target(start_target, tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("editor"), cases=0) as site:
        site.account = add_account(site, "Clinician")
        layouts = [*LAYOUTS, *["flipped"] * 10]
        files = [
            write_scan(site.root / f"{seed}.nii.gz", layout, seed) for seed, layout in enumerate(layouts)
        ]
        cases = [site.admin.upload_cases(file).cases[0].id for file in files]
        site.run_job(Select(share=1))
        items = {item.case_id: item.id for item in site.admin.list_queue_items()}
        site.scans = {layout: [] for layout in LAYOUTS}
        for layout, file, case_id in zip(layouts, files, cases, strict=True):
            site.scans[layout].append(Scan(case_id, items[case_id], file, LAYOUTS[layout][1]))
        yield site


@pytest.fixture
def open_scan(target, page):
    def open_layout(layout="flipped"):
        scan = target.scans[layout].pop()
        sign_in(page, target, target.account)
        page.locator(f"form[action='/worklist/{scan.item_id}/open'] button").click()
        wait_for_case(page)
        press_keys(page, "b", "Delete")  # selects the brush, and clears the model's draft
        return scan

    return open_layout


def capture_grey_levels(page, selector="#slice"):
    page.evaluate("new Promise(requestAnimationFrame)")
    colours = imread(io.BytesIO(page.locator(selector).screenshot()))[..., :3]
    return np.where(np.ptp(colours, axis=-1) < 0.02, colours[..., 0], 0)


def find_region_pixels(mask):
    """Return the (x, y) pixel centres of `mask`, after a morphological opening that removes text."""
    return np.argwhere(binary_opening(mask, np.ones((7, 7))))[:, ::-1] + 0.5


def calibrate_screen(page):
    """Return a function from millimetres to screen pixels, and assert the radiological orientation."""
    grey_levels = capture_grey_levels(page)
    image_pixels = find_region_pixels(grey_levels > 0.15)
    low, high = image_pixels.min(axis=0) - 0.5, image_pixels.max(axis=0) + 0.5
    scale = (high - low) / (SIZE * SPACING)[:2]
    assert scale[0] == pytest.approx(scale[1], rel=0.01)
    assert (find_region_pixels(grey_levels > 0.7).mean(axis=0) - (low + high) / 2) / scale == pytest.approx(
        FIDUCIAL, abs=1
    )
    box = page.locator("#slice").bounding_box()
    return lambda mm: (np.asarray(mm) * scale + (low + high) / 2 + (box["x"], box["y"])).tolist()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def submit_remaining_as_empty(page):
    press_keys(page, *"n" * (SIZE[2] - 1))
    confirm_submission(page)


def round_in_plane_points(points):
    return {(round(left, 2), round(posterior, 2)) for left, posterior, *_ in points}


def get_enclosed_points(outline):
    plane = np.array(list(itertools.product(get_voxel_centres(0), get_voxel_centres(1))))
    return round_in_plane_points(plane[Polygon(outline).contains_points(plane)])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drawn_outline_is_stored_at_drawn_position(target, page, open_scan, layout, tmp_path):
    scan = open_scan(layout)
    expect(page.locator("#slice-position")).to_have_text("Axial 1 of 4")
    to_screen = calibrate_screen(page)
    press_keys(page, "o")
    drag_mouse(page, to_screen(L_SHAPE))
    press_keys(page, "Enter")
    submit_remaining_as_empty(page)

    stored_points = scan.load_contour_points(target, tmp_path)
    assert round_in_plane_points(stored_points) == get_enclosed_points(L_SHAPE)
    first_slice = get_voxel_centres(2)[-1 if "I" in LAYOUTS[layout][0] else 0]
    assert stored_points[:, 2] == pytest.approx(np.full(len(stored_points), first_slice), abs=0.01)
    assert target.admin.list_annotations(scan.case_id)[0].reviewed == {
        name: [0, 1, 2, 3] for name in LABEL_NAMES
    }


def test_orthogonal_views_use_radiological_orientation(page, open_scan):
    open_scan()
    to_screen = calibrate_screen(page)
    page.mouse.move(*to_screen(FIDUCIAL))
    press_keys(page, "x")
    for side, is_fiducial_right in (1, False), (2, True):  # sagittal with anterior on the left, then coronal
        canvas = f"#orthogonal-views canvas:nth-child({side})"
        grey_levels = capture_grey_levels(page, canvas)
        assert (
            find_region_pixels(grey_levels > 0.7).mean(axis=0)[0] > grey_levels.shape[1] / 2
        ) == is_fiducial_right
        # This scan is stored from superior to inferior.
        for height, expected_position in (5, "Axial 1 of 4"), (len(grey_levels) - 5, "Axial 4 of 4"):
            column = find_region_pixels(grey_levels > 0.7).mean(axis=0)[0]
            page.locator(canvas).click(position={"x": column, "y": height})
            expect(page.locator("#slice-position")).to_have_text(expected_position)


def test_brush_eraser_and_undo_keep_position_after_zoom_and_pan(target, page, open_scan, tmp_path):
    scan = open_scan()
    press_keys(page, "-", "-")
    drag_mouse(page, [(600, 400), (660, 370)], "middle")
    to_screen = calibrate_screen(page)
    drag_mouse(page, to_screen([(-30, 10), (30, 10)]))
    drag_mouse(page, to_screen([(0, -30), (0, -10)]))
    press_keys(page, "Control+z", "e")
    drag_mouse(page, to_screen([(12, 0), (12, 20)]))
    press_keys(page, "z", "y", "Enter")
    submit_remaining_as_empty(page)

    stored_points = scan.load_contour_points(target, tmp_path)
    assert np.abs(stored_points[:, 1] - 10).max() <= 3.1, "the 6 mm brush, without the undone stroke"
    assert (stored_points[:, 0].min(), stored_points[:, 0].max()) == pytest.approx((-32, 32), abs=1.1)
    assert np.abs(stored_points[:, 0] - 12).min() > 2.9, "the eraser's gap"


def test_edits_persist_across_reload_network_failure_and_session_expiry(target, page, open_scan, tmp_path):
    scan = open_scan()
    to_screen = calibrate_screen(page)
    press_keys(page, "o")
    drag_mouse(page, to_screen(L_SHAPE))
    expect(page.locator("#save-status")).to_have_text("Saved")

    page.route("**/work", lambda route: route.abort())
    press_keys(page, "Enter", "n")
    expect(page.locator("#save-status")).to_have_text("Not saved yet")
    page.reload()
    wait_for_case(page)
    page.unroute("**/work")
    expect(page.locator("#save-status")).to_have_text("Saved")

    execute_sql(target, "DELETE FROM sign_ins")
    press_keys(page, "n")
    page.get_by_label("Password").fill("not the password")
    press_keys(page, "Enter")
    expect(page.locator("#sign-in output")).to_have_text("The name or the password is wrong.")
    page.get_by_label("Password").fill(target.account.password)
    press_keys(page, "Enter")
    expect(page.locator("#save-status")).to_have_text("Saved")
    page.reload()
    wait_for_case(page)
    expect(page.locator("#review-progress")).to_have_text("3 of 4 done")
    press_keys(page, "n")
    confirm_submission(page)
    assert round_in_plane_points(scan.load_contour_points(target, tmp_path)) == get_enclosed_points(L_SHAPE)


def test_key_repeat_accepts_one_slice_and_edit_clears_acceptance(target, page, open_scan):
    scan = open_scan()
    for _ in range(6):
        page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    expect(page.locator("#review-progress")).to_have_text("1 of 4 done")
    press_keys(page, "ArrowLeft")
    drag_mouse(page, [(600, 400), (640, 400)])
    expect(page.locator("#review-progress")).to_have_text("0 of 4 done")
    click_control(page, "Submit")
    expect(page.locator("#notice")).to_have_text("Slices 1, 2, 3, 4: not accepted yet.")
    assert target.admin.list_annotations(scan.case_id) == []


def test_double_click_accepts_one_slice(page, open_scan):
    open_scan()
    for done_count, name in enumerate(["Accept slice", "No tumour"], 1):
        page.get_by_role("button", name=name).first.dblclick()
        expect(page.locator("#review-progress")).to_have_text(f"{done_count} of 4 done")


def test_unsaved_edit_keeps_label_after_label_is_added(target, page, tmp_path):
    scan = target.scans["flipped"].pop()
    square = np.array([(12, -12), (30, -12), (30, 8), (12, 8)], float)
    sign_in(page, target, target.account)
    page.goto(f"{target.site.url}/editor/{scan.case_id}")
    wait_for_case(page)
    to_screen = calibrate_screen(page)
    page.route("**/work", lambda route: route.abort())
    press_keys(page, "o")
    drag_mouse(page, to_screen(L_SHAPE))
    expect(page.locator("#save-status")).to_have_text("Not saved yet")
    with add_temporary_label(target, "Node", position=-1):
        page.reload()
        page.unroute("**/work")
        expect(page.locator("#notice")).to_contain_text("since you drew this")
        wait_for_case(page)
        page.locator("#notice").click()
        press_keys(page, "o", "1")
        drag_mouse(page, to_screen(square))
        press_keys(page, "Enter", "Control+Enter")
        confirm_submission(page)
        (annotation,) = target.admin.list_annotations(scan.case_id)
        stored_points = scan.load_contour_points(target, tmp_path)
        (download_directory := tmp_path / "again").mkdir()
        voxels = read_voxels(target.admin.download_annotation(annotation.id, download_directory))
    values = voxels[voxels > 0]
    assert (
        round_in_plane_points(stored_points[values == 1]),
        round_in_plane_points(stored_points[values == 3]),
    ) == (get_enclosed_points(L_SHAPE), get_enclosed_points(square))
    assert annotation.drawn["GTVp"] == annotation.drawn["Node"]


def test_concurrent_review_is_replaced_only_after_reload(target, page):
    scan = target.scans["flipped"].pop()
    sign_in(page, target, target.account)
    page.goto(f"{target.site.url}/editor/{scan.case_id}")
    wait_for_case(page)
    with open_signed_in_client(target, "Colleague") as colleague:
        slices = {index: {"runs": [1, int(SIZE[0] * SIZE[1])], "reviewed": True} for index in range(SIZE[2])}
        state = {
            "author": "Colleague",
            "window": "other-window",
            "revision": 0,
            "labels": LABEL_NAMES,
            "slices": slices,
        }
        colleague.put(f"/editor/{scan.case_id}/work", json=state)
        colleague.post(f"/editor/{scan.case_id}/hand-in", json={"revision": 1})
    for is_seen in False, True:
        press_keys(page, "n", "Control+Enter")
        expect(page.locator("#save-status")).to_have_text("Saved")
        expect(page.locator("#conflicts")).to_be_visible(visible=not is_seen)
        confirm_submission(page)
        assert target.admin.list_annotations(scan.case_id)[-1].in_use == is_seen
        page.goto(f"{target.site.url}/editor/{scan.case_id}")
        wait_for_case(page)


@pytest.mark.parametrize(
    ("headers", "body", "expected_message"),
    [
        ({"Content-Type": "application/problem+json"}, '{"detail": "The disk is full."}', "disk is full"),
        ({"Content-Type": "text/html"}, "<h1>Bad gateway</h1>", "returned an error"),
    ],
)
def test_form_shows_server_error_and_keeps_input(target, page, headers, body, expected_message):
    sign_in(page, target, add_account(target, f"Admin {len(body)}", "admin"))
    page.goto(f"{target.site.url}/accounts")
    page.route("**/accounts", lambda route: route.fulfill(status=503, headers=headers, body=body))
    page.get_by_label("Name").fill("Newcomer")
    click_control(page, "Add account")
    expect(page.locator("#notice")).to_contain_text(expected_message)
    expect(page.get_by_label("Name")).to_have_value("Newcomer")


def test_form_has_no_timeout_and_reports_network_failure(target, page):
    pending_routes = []
    page.clock.install()
    sign_in(page, target, add_account(target, "Timeout admin", "admin"))
    page.goto(f"{target.site.url}/accounts")
    page.route("**/accounts", lambda route: pending_routes.append(route))
    page.get_by_label("Name").fill("Newcomer")
    with page.expect_request("**/accounts"):
        click_control(page, "Add account")
    page.clock.fast_forward("01:00:00")
    expect(page.locator("form.htmx-request")).to_have_count(1)
    expect(page.locator("#notice")).to_be_empty()
    pending_routes[0].abort()
    expect(page.locator("#notice")).to_contain_text("is not responding")


def test_uploaded_contour_is_displayed_before_submission(target, page, open_scan, tmp_path):
    scan = open_scan()
    voxels = np.zeros(SIZE[::-1], np.uint8)
    voxels[0, 5:20, 30:60] = 1
    blank = capture_grey_levels(page)
    click_control(page, "Files")
    page.get_by_label("Upload a contour").set_input_files(
        write_with_reference_geometry(voxels, scan.file, tmp_path / "mine.nii.gz")
    )
    expect(page.locator("#slice-status")).to_have_text("Changed, not accepted yet")
    assert np.count_nonzero(capture_grey_levels(page)[100:] != blank[100:]) > 20_000
    assert target.admin.list_annotations(scan.case_id) == []
    press_keys(page, *["Enter"] * 4)
    confirm_submission(page)
    (annotation,) = target.admin.list_annotations(scan.case_id)
    assert np.array_equal(read_voxels(target.admin.download_annotation(annotation.id, tmp_path)), voxels)


def test_window_drag_changes_brightness_and_3d_view_renders(page, open_scan):
    open_scan()
    before = np.median(capture_grey_levels(page))
    drag_mouse(page, [(600, 500), (600, 350)], "right")
    assert np.median(capture_grey_levels(page)) > before + 0.1
    press_keys(page, "0", "v")
    page.wait_for_selector("#volume[aria-busy=false]")
    grey_levels = capture_grey_levels(page, "#volume canvas")
    assert np.count_nonzero((grey_levels > 0.2) & (grey_levels < 0.6)) > 20_000


def test_series_switch_changes_image_and_header_shows_patient_id(target, page, tmp_path):
    ramp = np.broadcast_to(np.arange(16) * 50, make_grid().shape)
    cases = []
    for name, voxels in ("T1", ramp), ("T2", ramp[..., ::-1]):
        directory = make_series(None, voxels, FrameOfReferenceUID="1.2.3", SeriesDescription=name).write(
            tmp_path / name
        )
        cases.append(
            target.admin.upload_cases(zip_directory(directory, tmp_path / f"{name}.zip")).cases[0].id
        )
    sign_in(page, target, target.account)
    page.goto(f"{target.site.url}/cases/{cases[0]}/view")
    wait_for_case(page)
    expect(page.locator("header")).to_contain_text("P001")
    expect(page.locator("header")).to_contain_text("2024-03-05")
    for is_brighter_on_the_right in True, False, True:
        grey_levels = capture_grey_levels(page)
        assert (
            find_region_pixels(grey_levels > 0.7).mean(axis=0)[0] > grey_levels.shape[1] / 2
        ) == is_brighter_on_the_right
        press_keys(page, "s")
        page.wait_for_selector("#viewport[aria-busy=false]")
