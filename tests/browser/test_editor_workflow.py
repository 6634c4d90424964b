"""Takeovers, conflicts, uploads, retries and candidates in the editor, on DICOM cases with a known draft."""

import hashlib
import itertools
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
from playwright.sync_api import expect

from shared.service.editor import rle
from shared.service.schemas.cases import ImportOptions
from shared.service.storage import masks
from target_site.schemas import Predict, Select
from tests.support.accounts import add_account, execute_sql, get_embedded_json, open_signed_in_client
from tests.support.browser_actions import (
    click_control,
    confirm_submission,
    drag_mouse,
    sign_in,
    wait_for_case,
)
from tests.support.imaging.builders import make_grid, make_scan, make_series, zip_directory
from tests.support.running_site import (
    LABEL_NAMES,
    read_voxels,
    start_site,
    write_small_phantoms,
    write_with_reference_geometry,
)

pytestmark = pytest.mark.browser

CASE_COUNT = 15
GRID = make_grid(size=(48, 48, 4), spacing=(2, 2, 5))
DRAFT = np.zeros(GRID.shape, np.uint8)
DRAFT[:3, 6:14, 6:14], DRAFT[1:3, 30:36, 6:12] = 1, 2
CANDIDATES = np.zeros(GRID.shape, np.uint8)
CANDIDATES[2:, 8:16, 32:40], CANDIDATES[2, 34:38, 34:38] = 2, 1
CENTRE = np.s_[24, 24]


@pytest.fixture(scope="module")
def target(start_target, tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("workflow"), cases=0) as site:
        for seed in range(CASE_COUNT):
            series = make_series(GRID, make_scan(GRID, seed).voxels, PatientID=f"P{seed}")
            site.admin.upload_cases(
                zip_directory(series.write(site.root / str(seed)), site.root / f"{seed}.zip")
            )
        site.run_job(Select(share=1))
        site.wait_for_jobs()
        site.unused_items = list(site.admin.list_queue_items())
        for item in site.unused_items:
            write_model_contour(site, item.case_id, item.id)
        site.account = add_account(site, "Clinician")
        yield site


@pytest.fixture(scope="module")
def colleague(target):
    with open_signed_in_client(target, "Colleague") as client:
        yield client


@pytest.fixture
def item(target, page):
    """A queue item that is open in the editor."""
    item = target.unused_items.pop()
    sign_in(page, target, target.account)
    page.locator(f"form[action='/worklist/{item.id}/open'] button").click()
    wait_for_case(page)
    press_keys(page, "b")
    yield item
    execute_sql(target, "UPDATE queue_items SET state = 'done' WHERE id = ?", item.id)


def write_model_contour(site, case_id, contour_id):
    path, content = f"cases/{case_id}/{contour_id}.npz", masks.encode_stack(DRAFT, CANDIDATES)
    (site.site.data / path).write_bytes(content)
    execute_sql(
        site, "UPDATE file_digests SET sha256 = ? WHERE path = ?", hashlib.sha256(content).hexdigest(), path
    )


def expire_session(site):
    execute_sql(
        site, "DELETE FROM sign_ins WHERE account_id IN (SELECT id FROM accounts WHERE name = 'Clinician')"
    )


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def locate_pixel(page, row, column):
    box = page.locator("#slice").bounding_box()
    scale = min(box["width"], box["height"]) / 48
    return box["x"] + box["width"] / 2 + (column - 23.5) * scale, box["y"] + box["height"] / 2 + (
        row - 23.5
    ) * scale


def read_shown_contour(page):
    """Return the initial contour with the saved edits applied, as a reload displays it."""
    expect(page.locator("#save-status")).to_have_text("Saved")
    html = SimpleNamespace(text=page.request.get(page.url).text())
    slices = get_embedded_json(html, "viewer-state")["contour"]
    slices |= {
        index: state["runs"]
        for index, state in get_embedded_json(html, "editor-state")["slices"].items()
        if state["runs"]
    }
    return np.array([rle.decode_slice(slices.get(str(index), [0, 48 * 48]), (48, 48)) for index in range(4)])


def upload_contour(page, path):
    click_control(page, "Files")
    with page.expect_response("**/preview"):
        page.get_by_label("Upload a contour").set_input_files(path)
    expect(page.locator("main")).not_to_have_attribute("inert", "")
    expect(page.locator("#notice")).to_contain_text("The file changes")


def download_file(page, row_text, link_name, directory):
    with page.expect_download() as download:
        page.locator("#files p", has_text=row_text).get_by_role("link", name=link_name).click()
    download.value.save_as(path := directory / download.value.suggested_filename)
    return path


def write_edited_rtstruct(target, item, directory, deleted_roi=None, deleted_slice=None):
    """Download the draft, and delete the ROI at index `deleted_roi` or the first ROI's `deleted_slice`."""
    dataset = pydicom.dcmread(target.admin.download_draft(item.id, directory, "rtstruct"))
    if deleted_slice is not None:
        del dataset.ROIContourSequence[0].ContourSequence[deleted_slice]
    if deleted_roi is not None:
        for name in "StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence":
            del getattr(dataset, name)[deleted_roi]
    dataset.save_as(path := directory / "edited.dcm")
    return path


def save_accepted_slices(client, view_id, indices):
    slices = {index: {"runs": [1, 48 * 48], "reviewed": True} for index in indices}
    state = {
        "author": client.account.name,
        "window": "1",
        "revision": 0,
        "labels": LABEL_NAMES,
        "slices": slices,
    }
    return client.put(f"/editor/{view_id}/work", json=state).raise_for_status().json()


def sign_in_again(page, account):
    page.get_by_label("Password").fill(account.password)
    press_keys(page, "Enter")


def test_slice_and_roi_deleted_in_rtstruct_stay_deleted(target, page, item, tmp_path):
    upload_contour(page, write_edited_rtstruct(target, item, tmp_path, deleted_roi=1, deleted_slice=1))
    expected = np.where(DRAFT == 1, DRAFT, 0)
    expected[1] = 0
    assert np.array_equal(read_shown_contour(page), expected)
    expect(page.locator("#notice")).to_contain_text('"GTVn" is not in the file: removed on slices 2, 3.')


def test_second_upload_replaces_first_upload(target, page, item, tmp_path):
    draft_file = target.admin.download_draft(item.id, tmp_path)
    incorrect_contour = DRAFT.copy()
    incorrect_contour[0, 20:26, 20:26], incorrect_contour[3, 20:26, 20:26] = 2, 1
    upload_contour(
        page, write_with_reference_geometry(incorrect_contour, draft_file, tmp_path / "mistake.nii.gz")
    )
    assert np.array_equal(read_shown_contour(page), incorrect_contour)
    press_keys(page, "Enter")
    page.reload()
    wait_for_case(page)
    upload_contour(page, write_edited_rtstruct(target, item, tmp_path, deleted_roi=1))
    assert np.array_equal(read_shown_contour(page), np.where(DRAFT == 1, DRAFT, 0))
    upload_contour(page, draft_file)
    page.reload()
    wait_for_case(page)
    press_keys(page, *["Enter"] * 4)
    confirm_submission(page)
    (annotation,) = target.admin.list_annotations(item.case_id)
    assert np.array_equal(read_voxels(target.admin.download_annotation(annotation.id, tmp_path)), DRAFT)


def test_upload_keeps_other_structure_drawn_in_editor(target, page, item, tmp_path):
    press_keys(page, "2")
    drag_mouse(page, [locate_pixel(page, 24, 20), locate_pixel(page, 24, 28)])
    drawn = read_shown_contour(page)[0]
    assert drawn[CENTRE] == 2
    for _ in range(2):
        upload_contour(page, write_edited_rtstruct(target, item, tmp_path, deleted_roi=1, deleted_slice=0))
        assert np.array_equal(read_shown_contour(page)[0], np.where(drawn == 2, drawn, 0))


def test_single_undo_restores_edits_replaced_by_upload(target, page, item, tmp_path):
    drag_mouse(page, [locate_pixel(page, 24, 20), locate_pixel(page, 24, 28)])
    edited = read_shown_contour(page)
    click_control(page, "Files")
    assert np.array_equal(read_voxels(download_file(page, "As shown", "NIfTI", tmp_path)), edited)
    press_keys(page, "Escape")
    upload_contour(page, write_edited_rtstruct(target, item, tmp_path, deleted_slice=2))
    expect(page.locator("#notice")).to_contain_text("Slice 1: the file replaced your edits")
    assert read_shown_contour(page)[0][CENTRE] == 0
    press_keys(page, "z")
    edited[2][edited[2] == 1] = 0
    assert np.array_equal(read_shown_contour(page), edited)


def test_unmatched_lesion_stays_unknown_until_slice_is_cleared(target, page, item, tmp_path):
    dataset = pydicom.dcmread(path := write_edited_rtstruct(target, item, tmp_path, deleted_slice=2))
    dataset.StructureSetROISequence[1].ROIName = "GTV_retropharyngeal"
    dataset.save_as(path)
    upload_contour(page, path)
    expect(page.locator("#notice")).to_contain_text("The unknown voxels on slices 2, 3 are shown in grey")
    press_keys(page, "Enter", "Enter", "n", "Enter")
    confirm_submission(page)
    unknown_query = "SELECT unknown_slices FROM annotations WHERE case_id = ? ORDER BY version"
    assert execute_sql(target, unknown_query, item.case_id) == [("[1]",)]

    page.goto(f"{target.site.url}/editor/{item.case_id}")
    wait_for_case(page)
    page.locator("#slice-strip button").nth(1).click()
    press_keys(page, "Enter", "Control+Enter")
    confirm_submission(page)
    assert execute_sql(target, unknown_query, item.case_id) == [("[1]",), ("[1]",)]


def test_uploads_of_one_structure_each_are_combined(target, page, item, tmp_path):
    for deleted_roi in 1, 0:
        upload_contour(page, write_edited_rtstruct(target, item, tmp_path, deleted_roi=deleted_roi))
    assert np.array_equal(read_shown_contour(page), DRAFT)


def test_eraser_removes_every_structure(page, item):
    press_keys(page, "Enter", "e", *"]" * 20)
    drag_mouse(page, [locate_pixel(page, 6, 9), locate_pixel(page, 36, 9)])
    assert not read_shown_contour(page)[1].any()


def test_submit_dialog_lists_conflict_and_other_slices_are_used(target, page, item, colleague):
    press_keys(page, *["Enter"] * 4, "Escape")
    expect(page.locator("#save-status")).to_have_text("Saved")
    save_accepted_slices(colleague, item.case_id, [1])
    colleague.post(f"/editor/{item.case_id}/hand-in", json={"revision": 1})
    press_keys(page, "Control+Enter")
    expect(page.locator("#conflicts")).to_contain_text(
        "Slice 2 will not be in use; the other 3 will. Colleague"
    )
    confirm_submission(page)
    versions = [
        (row.author, row.in_use, row.reviewed["GTVp"]) for row in target.admin.list_annotations(item.case_id)
    ]
    assert versions == [("Colleague", True, [1]), ("Clinician", False, [1]), ("Clinician", True, [0, 2, 3])]
    assert item.id in [done.id for done in target.admin.list_queue_items("done")]


def test_stale_tab_cannot_overwrite_state_saved_after_submission(target, page, item):
    url = f"{target.site.url}/editor/{item.case_id}"
    page.goto(url)
    wait_for_case(page)
    press_keys(page, "n")
    expect(page.locator("#save-status")).to_have_text("Saved")
    stale_page = page.context.new_page()
    stale_page.goto(url)
    wait_for_case(stale_page)
    press_keys(page, "Control+Enter")
    confirm_submission(page)
    page.goto(url)
    wait_for_case(page)
    press_keys(page, "b")
    drag_mouse(page, [locate_pixel(page, 24, 20), locate_pixel(page, 24, 28)])
    newer = read_shown_contour(page)
    press_keys(stale_page, "n")
    expect(stale_page.locator("#notice")).to_contain_text("from another window")
    assert newer.any()
    assert np.array_equal(read_shown_contour(page), newer)


def test_submission_with_lost_response_is_retried_and_stored_once(target, page, item, tmp_path):
    def drop_response(route):
        route.fetch()
        route.abort()

    page.route("**/hand-in", drop_response, times=1)
    press_keys(page, *"nnnn")
    confirm_submission(page)
    assert [row.in_use for row in target.admin.list_annotations(item.case_id)] == [True]

    page.goto(f"{target.site.url}/editor/{item.id}")
    wait_for_case(page)
    click_control(page, "Files")
    assert not read_voxels(download_file(page, "The submitted contour", "NIfTI", tmp_path)).any()
    assert np.array_equal(read_voxels(download_file(page, "The model's draft", "NIfTI", tmp_path)), DRAFT)


def test_download_and_skip_continue_after_signing_in_again(target, page, item):
    click_control(page, "Files")
    expire_session(target)
    page.locator("#files p", has_text="The image").get_by_role("link").click()
    with page.expect_download() as download:
        sign_in_again(page, target.account)
    assert download.value.suggested_filename == f"{item.case_id}-image.nii.gz"
    press_keys(page, "Escape")

    click_control(page, "Skip case")
    page.get_by_label("Reason").fill("Motion")
    expire_session(target)
    click_control(page, "Skip and open")
    with page.expect_navigation():
        sign_in_again(page, target.account)
    assert [(row.id, row.skip_reason) for row in target.admin.list_queue_items("skipped")] == [
        (item.id, "Motion")
    ]


def test_case_page_download_redirects_to_sign_in_after_session_expiry(target, page):
    sign_in(page, target, target.account)
    page.goto(f"{target.site.url}/cases/{target.unused_items[0].case_id}")
    expire_session(target)
    click_control(page, "Download image")
    page.wait_for_url("**/sign-in?next=*case-*")


@pytest.mark.parametrize("view_kind", ["draft", "prediction"])
def test_candidate_shortcut_adds_all_slices_and_undo_removes_them(target, page, item, view_kind):
    if view_kind == "prediction":
        result = target.run_job(Predict(cases=[item.case_id], model=target.source_model_id))
        write_model_contour(target, item.case_id, prediction_id := result["predictions"][item.case_id])
        page.goto(f"{target.site.url}/editor/{prediction_id}")
        wait_for_case(page)
    expect(page.locator("#candidate-count")).to_have_text("2")
    press_keys(page, "g")
    expect(page.locator("#candidate")).to_have_text("Candidate: GTVn, 2.6 ml")
    x, y = locate_pixel(page, 6, 30)
    region = {"x": x, "y": y, "width": 150, "height": 150}
    with_outline = page.screenshot(clip=region)
    page.keyboard.down("h")
    assert page.screenshot(clip=region) != with_outline
    page.keyboard.up("h")

    press_keys(page, "k")
    assert np.array_equal(read_shown_contour(page), DRAFT + np.where(CANDIDATES == 2, CANDIDATES, 0))
    expect(page.locator("#candidate-count")).to_have_text("1")
    press_keys(page, "z")
    expect(page.locator("#candidate-count")).to_have_text("2")
    page.mouse.move(*locate_pixel(page, 40, 40))
    press_keys(page, "k")
    assert np.array_equal(read_shown_contour(page), DRAFT + np.where(CANDIDATES == 1, CANDIDATES, 0))


def test_buttons_fit_viewport_at_768_px(page, item):
    page.set_viewport_size({"width": 768, "height": 1024})
    boxes = [button.bounding_box() for button in page.locator("header button, header a, main button").all()]
    assert len(boxes) > 20
    assert all(0 <= box["x"] <= 768 - box["width"] and 0 <= box["y"] <= 1024 - box["height"] for box in boxes)


def test_case_with_saved_edits_is_assigned_last_and_takeover_names_author(target, page, colleague):
    execute_sql(target, "DELETE FROM saved_work")
    execute_sql(target, "UPDATE queue_items SET state = 'done'")
    started, unedited = (row.id for row in itertools.islice(target.admin.list_queue_items("done"), 2))
    execute_sql(
        target,
        "UPDATE queue_items SET state = 'open', held_until = NULL WHERE id IN (?, ?)",
        started,
        unedited,
    )
    colleague.post(f"/worklist/{started}/open")
    save_accepted_slices(colleague, started, [0])
    execute_sql(target, "UPDATE queue_items SET held_until = '2000-01-01 00:00:00'")

    sign_in(page, target, target.account)
    expect(page.get_by_text("Started by Colleague")).to_be_visible()
    click_control(page, "Open next case")
    page.wait_for_url(f"**/editor/{unedited}")
    wait_for_case(page)
    press_keys(page, *"nnnn")
    confirm_submission(page)
    wait_for_case(page)
    expect(page.locator("header")).to_contain_text("Colleague started this case")
    assert [row.id for row in target.admin.list_queue_items("waiting")] == [started]
    click_control(page, "Take over from Colleague")
    expect(page.locator("#review-progress")).to_have_text("0 of 4 done")
    assert "Clinician has taken this case over" in save_accepted_slices(colleague, started, [0])["warning"]


def test_source_annotator_uploads_draws_and_submits(page, tmp_path):
    with start_site("source", tmp_path, api_only=True) as source:
        image = next((write_small_phantoms(tmp_path / "phantoms", "source", 1) / "images").iterdir())
        case_id = source.admin.upload_cases(image, options=ImportOptions(contours=False)).cases[0].id
        voxels = np.zeros_like(read_voxels(image), np.uint8)
        voxels[2, 6:14, 6:14] = 2
        sign_in(page, source, add_account(source, "Clinician"))
        page.goto(f"{source.site.url}/editor/{case_id}")
        expect(page.locator("#notice")).to_contain_text("no labels")
        source.admin.request(
            "PUT", "/labels", json=[{"name": "GTVp", "value": 1}, {"name": "GTVn", "value": 2}]
        )
        page.goto(f"{source.site.url}/cases/{case_id}")
        click_control(page, "Edit contour")
        wait_for_case(page)
        upload_contour(page, write_with_reference_geometry(voxels, image, tmp_path / "contour.nii.gz"))
        drag_mouse(page, [locate_pixel(page, 24, 20), locate_pixel(page, 24, 28)])
        press_keys(page, "Enter", "Control+Enter")
        confirm_submission(page)
        (annotation,) = source.admin.list_annotations(case_id)
        assert annotation.reviewed == annotation.drawn == {"GTVp": [2], "GTVn": [2]}
        stored = read_voxels(source.admin.download_annotation(annotation.id, tmp_path))
        assert np.array_equal(stored == 2, voxels == 2)
