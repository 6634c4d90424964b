"""Switching between the sequences of one case in the viewer."""

import numpy as np
import pytest
from playwright.sync_api import expect

from shared.service.schemas.cases import ImportOptions
from tests.support.accounts import add_account
from tests.support.browser_actions import sign_in, wait_for_case
from tests.support.imaging.builders import zip_directory
from tests.support.imaging.studies import REFERENCE_GRID, StudyWriter, compute_ramp
from tests.support.running_site import start_site

pytestmark = pytest.mark.browser


def test_key_and_list_switch_sequence_and_load_only_shown_channel(page, tmp_path):
    study = StudyWriter(tmp_path / "study")
    offsets = {"T1c": 0, "T1": 1000, "T2": 2000}
    for name, offset in offsets.items():
        study.add_series(name, offset=offset)
    with start_site("source", tmp_path, api_only=True) as source:
        options = ImportOptions(channels=list(offsets), contours=False)
        archive = zip_directory(study.directory, tmp_path / "study.zip")
        [case] = source.admin.upload_cases(archive, options=options).cases
        sign_in(page, source, add_account(source, "viewer"))
        requested_urls = []
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(f"{source.site.url}/cases/{case.id}/view")
        wait_for_case(page)
        expect(page.locator("#series option")).to_have_text(list(offsets))
        assert not any("channel_index" in url for url in requested_urls)
        for name, switch_sequence in (
            ("T1", lambda: page.keyboard.press("s")),
            ("T2", lambda: page.select_option("#series", label="T2")),
        ):
            previous_readout = page.locator("#window-level").inner_text()
            with page.expect_response("**/stacks/*") as response:
                switch_sequence()
            expected = REFERENCE_GRID.to_stack(compute_ramp(REFERENCE_GRID, offsets[name]))
            assert np.array_equal(np.frombuffer(response.value.body(), "<i2"), expected.ravel())
            expect(page.locator("#window-level")).not_to_have_text(previous_readout)
            expect(page.locator("#series option:checked")).to_have_text(name)
