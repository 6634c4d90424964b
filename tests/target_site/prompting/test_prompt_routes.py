"""The prompt routes and the inference process, with a click model of constant output."""

import stat
from pathlib import Path

import numpy as np
import pytest

from shared.service.editor import rle
from target_site.annotation.effort import measure_changed_outline
from target_site.prompting.engine import InferenceEngine
from target_site.prompting.messages import InferenceRequest
from tests.support.click_site import (
    DRAFT,
    SHAPE,
    add_release,
    queue_case,
    start_click_site,
    use_release,
    withdraw_release,
)
from tests.support.in_process_site import run_cli
from tests.support.system.processes import wait_until

SLICE_PROMPT = {"slice_index": 1, "label": 2, "runs": rle.encode_slice(DRAFT[1])}
CLICK_PROMPT = SLICE_PROMPT | {"clicks": [{"row": 20, "column": 30, "is_positive": True}]}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    # The path exceeds the 107 bytes of a Unix socket's address.
    with start_click_site(tmp_path_factory.mktemp("prompts") / ("long" * 30)) as site:
        site.case = queue_case(site)
        site.had_torch_before_first_prompt = has_loaded_torch(site.inference_process)
        yield site


def has_loaded_torch(process):
    return "libtorch" in Path(f"/proc/{process.pid}/maps").read_text()


def send_prompt(target, kind, body):
    return target.admin.http.post(f"/cases/{target.case.case_id}/prompts/{kind}", json=body)


def get_proposals(target, kind, body):
    response = send_prompt(target, kind, body)
    assert response.status_code == 200, response.text
    return {
        int(index): rle.decode_slice(runs, SHAPE[1:]) for index, runs in response.json()["slices"].items()
    }


def test_click_changes_only_its_pixel_and_only_the_inference_process_loads_torch(target):
    expected = DRAFT[1].copy()
    expected[20, 30] = 2
    assert np.array_equal(get_proposals(target, "click", CLICK_PROMPT)[1], expected)
    assert not target.had_torch_before_first_prompt
    assert has_loaded_torch(target.inference_process)
    assert not has_loaded_torch(target.site.processes[-2])
    assert stat.S_IMODE((target.site.data / "inference.sock").stat().st_mode) == 0o600


def test_negative_click_keeps_protected_pixels_and_other_lesions(target):
    protected, expected = np.zeros(SHAPE[1:], np.uint8), DRAFT[1].copy()
    protected[28, 6:12], expected[29:34, 6:12] = 1, 0
    clicks = [{"row": 31, "column": 8, "is_positive": False}]
    prompt = SLICE_PROMPT | {"clicks": clicks, "protected_runs": rle.encode_slice(protected)}
    assert np.array_equal(get_proposals(target, "click", prompt)[1], expected)


def test_box_adds_a_lesion(target):
    expected = DRAFT[1].copy()
    expected[4:10, 30:41] = 2
    prompt = SLICE_PROMPT | {"top": 4, "left": 30, "bottom": 9, "right": 40}
    assert np.array_equal(get_proposals(target, "box", prompt)[1], expected)


def test_propagation_stops_at_fixed_slices(target):
    prompt = {"slice_index": 1, "label": 1, "slices": {1: SLICE_PROMPT["runs"]}, "fixed_slices": [3]}
    with use_release(target.opened_site, "foreground"):
        assert sorted(get_proposals(target, "propagation", prompt)) == [0, 2]


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"slice_index": 5}, "has no slice 5"),
        ({"runs": [0, 10**12]}, "does not fit"),
        ({"protected_runs": [2, 40 * 48]}, "does not fit"),
        ({"clicks": [{"row": 40, "column": 0, "is_positive": True}]}, "outside the slice"),
        ({"clicks": CLICK_PROMPT["clicks"] * 101}, "at most 100"),
    ],
)
def test_invalid_prompt_is_rejected(target, changes, expected_message):
    response = send_prompt(target, "click", CLICK_PROMPT | changes)
    assert response.status_code == 422
    assert expected_message in response.json()["detail"]


def test_release_without_click_model_is_reported(target):
    with use_release(target.opened_site, None) as model:
        response = send_prompt(target, "click", CLICK_PROMPT)
    assert response.status_code == 409
    assert f"unavailable, because {model.release_id} has no click model" in response.json()["detail"]


def test_deleted_patient_and_withdrawn_model_are_evicted(target):
    site, deleted_case = target.opened_site, queue_case(target)
    engine, withdrawn_model = InferenceEngine(site), add_release(site)
    kept_key = target.case.case_id, target.model.id
    keys = [kept_key, (deleted_case.case_id, target.model.id), (target.case.case_id, withdrawn_model.id)]
    for case_id, model_id in keys:
        request = InferenceRequest(case_id=case_id, model_id=model_id, prompt=None)
        engine.handle_message(request.model_dump_json().encode())
    assert engine.cases.list_keys() == keys

    target.admin.http.delete(f"/cases/{deleted_case.case_id}").raise_for_status()
    withdraw_release(site, withdrawn_model)
    engine.evict_stale_entries()
    assert (engine.cases.list_keys(), engine.segmenters.list_keys()) == ([kept_key], [target.model.id])
    assert target.admin.http.post(f"/cases/{deleted_case.case_id}/prompts/preload").status_code == 404


def test_stopped_inference_process_is_reported_and_can_be_restarted(target):
    def is_healthy():
        return run_cli("healthcheck", "--data", target.site.data, "--part", "inference").exit_code == 0

    assert is_healthy()
    target.inference_process.kill()
    target.inference_process.wait()
    response = send_prompt(target, "click", CLICK_PROMPT)
    assert (response.status_code, is_healthy()) == (503, False)
    assert "sfada target inference" in response.json()["detail"]
    target.inference_process = target.site.spawn_command("inference")
    wait_until(is_healthy)


def test_changed_outline_counts_a_moved_edge_once_and_a_deleted_lesion():
    submitted = DRAFT.copy()
    submitted[2, 14, 6:14], submitted[3, 28:34, 6:12] = 1, 0
    moved_edge_mm, deleted_lesion_mm = 8 * 1.5 + 2 * 2.0, 12 * 1.5 + 12 * 2.0
    assert measure_changed_outline(DRAFT, submitted, (6.0, 2.0, 1.5)) == moved_edge_mm + deleted_lesion_mm
