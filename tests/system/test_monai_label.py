"""The 3D Slicer plugin's calls, made with MONAI Label's own client. `make test-system` installs it."""

import importlib
import sys
from pathlib import Path
from urllib.parse import quote_plus

import httpx
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from shared.learning.config.channels import COLOUR_CHANNELS
from tests.support.accounts import add_account, execute_sql, open_signed_in_client
from tests.support.click_site import (
    DRAFT,
    REQUESTED_SLICES,
    add_release,
    download_latest_annotation,
    keep_requested_slices,
    queue_case,
    queue_image,
    read_in_lps,
    start_click_site,
    use_release,
)
from tests.support.colour_images import read_png

pytestmark = [
    pytest.mark.system,
    # The client closes neither its connections nor its files, and imports the backport of `cgi`.
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning"),
]

CLIENT_DIRECTORY = Path(sys.prefix) / "monai-label"
SEGMENTS = ["GTVp", "GTVn", "slices to review"]


@pytest.fixture(scope="module")
def client_module():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(CLIENT_DIRECTORY)])
        return importlib.import_module("monailabel.client.client")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    with start_click_site(tmp_path_factory.mktemp("slicer"), is_supervised=True) as site:
        site.url = f"{site.site.url}/monai-label"
        site.account = add_account(site, "Clinician")
        yield site


@pytest.fixture
def connect(client_module, target, tmp_path):
    def create_signed_in_client(account=target.account):
        client = client_module.MONAILabelClient(target.url, str(tmp_path), "user-xyz")
        assert client.auth_enabled() and not client.auth_valid_token()
        client.update_auth(client.auth_token(account.name, account.password))
        assert client.auth_valid_token()
        return client

    yield create_signed_in_client
    execute_sql(target, "UPDATE queue_items SET state = 'done' WHERE state = 'open'")


def download_image(target, handle):
    """Request an image without a token, as Slicer does."""
    return httpx.get(f"{target.url}/datastore/image?image={quote_plus(handle)}", trust_env=False)


def submit_voxels(client, sample, voxels, reference, directory, segments=SEGMENTS, model="draft"):
    image = sitk.GetImageFromArray(voxels)
    image.CopyInformation(reference)
    sitk.WriteImage(image, path := str(directory / "label.nii.gz"))
    label_info = [{"name": name, "idx": index} for index, name in enumerate(segments, start=1)]
    return client.save_label(sample["id"], path, params={"label_info": label_info, "model": model})


def load_draft(client, sample):
    path, parameters = client.infer("draft", sample["id"], {"result_extension": ".nrrd"})
    assert parameters["label_names"] == {name: index for index, name in enumerate(SEGMENTS, start=1)}
    return sitk.ReadImage(path)


# The slice index increases towards the head for "S" and towards the feet for "I". DRAFT is stored by index.
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "IAL"])
def test_client_fetches_segments_clicks_and_submits(target, connect, tmp_path, orientation):
    case, client = queue_case(target, orientation), connect()
    info = client.info()
    assert info["labels"] == SEGMENTS and "config" not in info
    assert (info["models"]["clicks"]["type"], info["models"]["clicks"]["dimension"]) == ("deepgrow", 2)
    assert not client.train_status(check_if_running=True)

    sample = client.next_sample("worklist", {})
    assert ("K=1 (S 58.0 mm)" if "I" in orientation else "K=1 (S 46.0 mm)") in sample["PatientID"]
    (tmp_path / sample["name"]).write_bytes(download_image(target, sample["id"]).content)
    image = sitk.ReadImage(tmp_path / sample["name"])
    assert np.array_equal(read_in_lps(tmp_path / sample["name"]), read_in_lps(case.image_path))
    assert np.linalg.det(np.reshape(image.GetDirection(), (3, 3))) > 0
    assert client.datastore()["objects"] == {}

    draft = load_draft(client, sample)
    assert draft.IsSameImageGeometryAs(image, 1e-3, 1e-3)
    voxels = sitk.GetArrayFromImage(draft)
    assert np.flatnonzero((voxels == 3).any(axis=(1, 2))).tolist() == REQUESTED_SLICES

    def get_point(row, column):
        i, j, _ = image.TransformPhysicalPointToIndex((-30 + 1.5 * column, 12 + 2.0 * row, 40))
        return [i, j, 1]

    (first_i, first_j, _), (last_i, last_j, _) = get_point(4, 30), get_point(9, 40)
    prompt = {
        "foreground": [get_point(6, 35), get_point(20, 30)],
        "background": [get_point(30, 38)],
        "slice": 1,
    }
    prompt["roi"] = [first_i, last_i, first_j, last_j, 0, 2]
    path, _ = client.infer("clicks", sample["id"], {"label": "GTVn", **prompt})
    mask = sitk.GetArrayFromImage(sitk.ReadImage(path))
    assert np.flatnonzero(mask.any(axis=(1, 2))).tolist() == [1]
    voxels[1] = np.where(mask[1], 2, np.where(voxels[1] == 2, 0, voxels[1]))
    voxels[2, 20:24, 20:24] = 1  # on a slice that is not requested

    result = submit_voxels(client, sample, voxels, image, tmp_path)
    assert (result["reviewed_slices"], result["ignored_slices"]) == (REQUESTED_SLICES, [2])
    expected = keep_requested_slices(DRAFT)
    expected[1, 20, 30], expected[1, 4:10, 30:41], expected[1, 28:32, 36:42] = 2, 2, 0
    stored = download_latest_annotation(target, case, tmp_path)
    assert np.array_equal(stored[::-1] if "I" in orientation else stored, expected)
    assert execute_sql(target, "SELECT state, click_count FROM queue_items WHERE id = ?", case.item_id) == [
        ("done", 3)
    ]
    assert client.info()["datastore"]["completed"] == info["datastore"]["completed"] + 1
    assert client.next_sample("worklist", {}) == {}

    entries = target.admin.http.get("/audit", params={"subject": case.case_id}).json()["items"]
    actions = {entry["action"] for entry in entries if entry["actor"] == "Clinician"}
    assert actions >= {"claimed", "downloaded image", "exported draft"}
    secret = sample["id"].partition(".")[2]
    assert secret not in target.site.log.read_text() and secret not in str(entries)


def test_image_needs_an_unused_handle_with_a_current_claim(target, connect):
    case, other_case, client = queue_case(target), queue_case(target), connect()
    handle = client.next_sample("worklist", {})["id"]
    for invalid_handle in "", case.item_id, case.case_id, handle.replace(case.item_id, other_case.item_id):
        assert download_image(target, invalid_handle).status_code == 401
    assert [download_image(target, handle).status_code for _ in range(2)] == [200, 401]

    handle = client.next_sample("worklist", {})["id"]
    execute_sql(target, "UPDATE queue_items SET held_until = NULL")
    assert download_image(target, handle).status_code == 401


def test_unedited_draft_is_stored_only_after_explicit_acceptance(target, connect, client_module, tmp_path):
    case, client = queue_case(target), connect()
    sample = client.next_sample("worklist", {})
    draft = load_draft(client, sample)
    voxels = sitk.GetArrayFromImage(draft)
    edited_elsewhere, with_extra_segment = voxels.copy(), voxels.copy()
    edited_elsewhere[2], with_extra_segment[1, 20, 20] = 0, 4
    for rejected_voxels, segments, expected_message in [
        (voxels, SEGMENTS, "Nothing was edited"),
        (edited_elsewhere, SEGMENTS, "Nothing was edited"),
        (np.zeros_like(voxels), SEGMENTS, "Nothing was edited"),
        (with_extra_segment, [*SEGMENTS, "Segment_4"], "no label for the segment Segment_4"),
        (voxels, ["GTVp", "renamed", SEGMENTS[2]], "no segment named GTVn"),
    ]:
        with pytest.raises(client_module.MONAILabelClientException) as error:
            submit_voxels(client, sample, rejected_voxels, draft, tmp_path, segments)
        assert expected_message in error.value.msg
    assert target.admin.list_annotations(case.case_id) == []

    submit_voxels(client, sample, voxels, draft, tmp_path, model="accept-unchanged")
    assert np.array_equal(download_latest_annotation(target, case, tmp_path), keep_requested_slices(DRAFT))


def test_click_errors_name_the_cause(target, connect, client_module):
    queue_case(target)
    client = connect()
    sample = client.next_sample("worklist", {})

    def get_click_error(point):
        with pytest.raises(client_module.MONAILabelClientException) as error:
            client.infer("clicks", sample["id"], {"label": "GTVp", "foreground": [point], "slice": point[2]})
        return error.value.msg

    assert "Only these are submitted: K=1 (S 46.0 mm), K=3 (S 58.0 mm)" in get_click_error([9, 9, 2])
    assert "outside the image" in get_click_error([-1, 9, 1])
    with use_release(target.opened_site, None):
        assert "Clicking is unavailable" in get_click_error([9, 9, 1])


def test_roles_claims_and_passwords_are_enforced(target, connect, client_module):
    queue_case(target)
    handle = connect().next_sample("worklist", {})["id"]
    viewer, colleague = (
        connect(add_account(target, "Viewer", "viewer")),
        connect(add_account(target, "Other")),
    )
    for call, expected_status in [
        (lambda: viewer.next_sample("worklist", {}), 403),
        (lambda: viewer.infer("draft", handle, {}), 403),
        (lambda: colleague.infer("draft", handle, {}), 409),
        (lambda: viewer.auth_token("Viewer", "wrong password"), 403),
    ]:
        with pytest.raises(client_module.MONAILabelClientException) as error:
            call()
        assert f"Status: {expected_status}" in error.value.msg


def request_click_mask(client, sample, **prompt):
    return sitk.GetArrayFromImage(sitk.ReadImage(client.infer("clicks", sample["id"], prompt)[0]))


def test_leftover_box_does_not_affect_click_on_another_lesion(target, connect):
    queue_case(target)
    client = connect()
    sample = client.next_sample("worklist", {})
    mask = request_click_mask(
        client, sample, label="GTVn", foreground=[[30, 20, 1]], slice=1, roi=[30, 40, 4, 9, 0, 4]
    )
    expected = DRAFT[1] == 2
    expected[20, 30] = True
    assert np.array_equal(mask[1], expected)


def test_click_without_slice_keeps_contour_on_other_slices(target, connect):
    queue_case(target)
    client = connect()
    mask = request_click_mask(
        client, client.next_sample("worklist", {}), label="GTVn", foreground=[[30, 20, 1]]
    )
    expected = DRAFT == 2
    expected[1, 20, 30] = True
    assert np.array_equal(mask, expected)


def test_submission_does_not_supersede_review_made_after_draft_was_loaded(target, connect, tmp_path):
    case, client = queue_case(target), connect()
    sample = client.next_sample("worklist", {})
    draft = load_draft(client, sample)
    reviewed = DRAFT.copy()
    reviewed[3, 18:24, 20:26] = 2
    image = sitk.GetImageFromArray(reviewed)
    image.CopyInformation(draft)
    sitk.WriteImage(image, tmp_path / "review.nii.gz")
    target.admin.add_annotation(case.case_id, tmp_path / "review.nii.gz", slices=[3])

    voxels = sitk.GetArrayFromImage(draft)
    for column in 30, 32:  # the second submission does not conflict with the first
        voxels[1, 20, column] = reviewed[1, 20, column] = 1
        assert submit_voxels(client, sample, voxels, draft, tmp_path)["conflicting_slices"] == [3]
        stored = download_latest_annotation(target, case, tmp_path)
        assert np.array_equal(stored, keep_requested_slices(reviewed))


def test_each_task_has_own_strategy_and_2d_image_round_trips(client_module, tmp_path):
    with start_click_site(tmp_path / "site") as target:
        target.url = f"{target.site.url}/monai-label"
        volume_case = queue_case(target)
        task = target.admin.create_task("colon polyps")
        model = add_release(target.opened_site, task_id=task.id, channel_names=COLOUR_CHANNELS)
        pixels = np.random.default_rng(0).integers(0, 256, (*DRAFT.shape[1:], 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / "video7_frame3.png")
        case = queue_image(target, tmp_path / "video7_frame3.png", model, DRAFT[1:2], [0])
        with open_signed_in_client(target, "Clinician") as browser:
            client = client_module.MONAILabelClient(target.url, str(tmp_path), "user-xyz")
            client.update_auth(client.auth_token("Clinician", browser.account.password))
            assert 'data-command="propagateLesion" hidden' in browser.get(f"/editor/{case.case_id}").text

        first_strategy, second_strategy = client.info()["strategies"]
        assert second_strategy == "worklist: colon polyps"
        with pytest.raises(client_module.MONAILabelClientException) as error:
            client.next_sample("worklist", {})
        assert second_strategy in error.value.msg
        assert client.next_sample(first_strategy, {})["id"].startswith(volume_case.item_id)
        sample = client.next_sample(second_strategy, {})
        assert sample["PatientID"] == "video7 (colon polyps): review K=0"

        (tmp_path / sample["name"]).write_bytes(download_image(target, sample["id"]).content)
        image = sitk.ReadImage(tmp_path / sample["name"])
        assert np.allclose(sitk.GetArrayFromImage(image).squeeze(), pixels.mean(axis=-1))
        draft = load_draft(client, sample)
        voxels = sitk.GetArrayFromImage(draft)
        mask = request_click_mask(client, sample, label="GTVn", foreground=[[30, 20, 0]], slice=0)
        voxels[mask > 0] = 2
        submit_voxels(client, sample, voxels, draft, tmp_path)
        expected = DRAFT[1].copy()
        expected[20, 30] = 2
        (annotation,) = target.admin.list_annotations(case.case_id)
        assert np.array_equal(read_png(target.admin.download_annotation(annotation.id, tmp_path)), expected)
        assert client.next_sample(second_strategy, {}) == {}
