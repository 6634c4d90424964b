"""The target's Overview and Models pages after an adaptation job."""

import pytest
from playwright.sync_api import expect

from sfada.server import launcher
from shared.service.schemas.jobs import ImportDirectory
from target_site.schemas import Adapt
from tests.support.accounts import add_account, execute_sql
from tests.support.browser_actions import click_control, sign_in
from tests.support.running_site import write_small_phantoms
from tests.target_site.test_models import add_pulled_release

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def target(start_target, tmp_path_factory):
    with start_target(tmp_path_factory.mktemp("model-pages"), cases=0) as site:
        site.account = add_account(site, "Ad Min", "admin")
        write_small_phantoms(site.root / "pool", "target", 3)
        site.run_job(ImportDirectory(folder="pool", contours=True))
        site.model_id = site.run_job(Adapt(steps=2, method="paper"))["id"]  # has no verdict
        yield site


@pytest.fixture(autouse=True)
def sign_in_as_admin(page, target):
    sign_in(page, target, target.account)


def test_first_activation_rolls_back_to_named_source_model(page, target):
    dialog_messages = []
    page.on("dialog", lambda dialog: dialog_messages.append(dialog.message))
    page.goto(f"{target.site.url}/models/{target.model_id}")
    page.get_by_label("override the check").check()
    click_control(page, "Activate anyway")
    click_control(page, "Roll back")
    expect(page.get_by_role("row").filter(has_text="Active")).to_contain_text("Source model")
    assert f"source model {target.source_model_id}" in dialog_messages[0]
    expect(page.get_by_role("button", name="Roll back")).to_have_count(0)


def test_cross_validated_model_has_scores_but_no_overlays(page, target):
    model_id = target.run_job(Adapt(steps=2))["id"]
    page.goto(f"{target.site.url}/models/{model_id}")
    expect(page.get_by_role("row").filter(has_text="All cross-validated patients")).to_be_visible()
    expect(page.get_by_text("This model trained on the cross-validated patients")).to_be_visible()
    expect(page.locator("#overlays")).to_have_count(0)


def test_overview_reports_annotations_added_after_adaptation_started(page, target):
    summary = page.locator("summary").filter(has_text="Last adapted on 24 slices")
    expect(summary).not_to_contain_text("changed")
    write_small_phantoms(target.root / "late", "target", 1, seed=7)
    target.run_job(ImportDirectory(folder="late", contours=True))
    execute_sql(target, "UPDATE annotations SET created = (SELECT started FROM jobs WHERE kind = 'adapt')")
    page.reload()
    expect(summary).to_contain_text("the annotations have changed since")


def test_compare_fails_with_too_few_holdout_patients(page, target):
    execute_sql(target, "INSERT INTO check_cases SELECT id FROM cases LIMIT 1")
    page.goto(f"{target.site.url}/models/{target.model_id}")
    click_control(page, "Compare")
    expect(page.locator("h1 .tag")).to_have_text("Failed")
    expect(page.get_by_text("Nothing was compared")).to_be_visible()


def test_overview_is_consistent_after_second_pull(page, target):
    target.admin.activate_model(target.model_id, override=True)
    with launcher.open_site(launcher.load_settings("target", target.site.data)) as site:
        add_pulled_release(site)
    page.reload()
    expect(page.locator("#site-status")).to_contain_text(f"{target.model_id} is active")
    expect(page.locator(".step.next summary")).to_contain_text("Last adapted from an earlier release")
    expect(page.get_by_text("The active model comes from an earlier release")).to_be_visible()
