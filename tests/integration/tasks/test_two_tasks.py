"""One target runs two tasks from two sources at once, through its API, worker, command line and pages."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from sfada.server import launcher
from sfada.server.local_site import find_free_port
from shared.core.errors import ConflictError, NotFoundError
from shared.learning.config.plan import Plan
from shared.service.schemas.jobs import ImportDirectory
from source_site.publishing import partners, releases
from source_site.schemas import NewPartner
from target_site.schemas import Adapt, AdaptLabelFree, Compare, Predict, Pull, Select
from tests.support.accounts import open_signed_in_client
from tests.support.in_process_site import run_cli, start_publisher
from tests.support.running_site import get_label_path, start_site, write_small_phantoms
from tests.support.signed_releases import publish_untrained_release

LABEL_NAMES = {"nasopharynx": ["GTVp", "GTVn"], "glioma": ["Core", "Oedema"]}
SMALL_PLAN = Plan(classes=3, architecture="light", crop=32)
MARKUP = "<script>alert(1)</script>"
CLIENT_PAGE = Path(__file__).parents[3] / "docs" / "client.md"


def run_command(target, *arguments):
    return run_cli("target", *arguments, SFADA_URL=target.site.url, SFADA_TOKEN=target.site.token).stdout


def run_concurrently(target, create_request):
    """Queue one job per task before waiting for either, and return the results by task name."""
    jobs = {task: target.admin.start_job(create_request(task)) for task in LABEL_NAMES}
    return {task: target.admin.wait_for_job(job.id).result for task, job in jobs.items()}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """A target whose tasks each have a source, two cases, annotations and an active adapted model."""
    directory = tmp_path_factory.mktemp("tasks")
    with ExitStack() as stack:
        target = stack.enter_context(start_site("target", directory))
        run_command(target, "rename-task", "default", "nasopharynx")
        run_command(target, "add-task", "glioma")
        target.task_ids = {task.name: task.id for task in target.admin.list_tasks()}
        target.sources, target.source_ids, target.release_ids = {}, {}, {}
        for seed, (task, names) in enumerate(LABEL_NAMES.items()):
            launcher.create_site("source", directory / task, publisher_port=find_free_port())
            source = stack.enter_context(
                launcher.open_site(launcher.load_settings("source", directory / task))
            )
            stack.enter_context(start_publisher(source))
            labels = [{"name": name, "value": value} for value, name in enumerate(names, 1)]
            bundle = publish_untrained_release(
                source, labels, plan=SMALL_PLAN, name=MARKUP, publisher=f"{task} centre"
            )
            invitation = partners.invite_partner(source, "admin", NewPartner(name="Target")).invitation
            target.sources[task], target.release_ids[task] = source, bundle.manifest.id
            target.source_ids[task] = target.admin.connect_source(invitation).id
            run_command(target, "pull", "--task", task)
            write_small_phantoms(target.root / task, "target", 2, seed)
        imports = run_concurrently(target, lambda task: ImportDirectory(folder=task, task=task))
        target.case_ids = {task: {case["id"] for case in imports[task]["cases"]} for task in imports}
        run_concurrently(target, lambda task: Select(task=task, share=1))
        target.items = {task: list(target.admin.list_queue_items(task=task)) for task in LABEL_NAMES}
        for task in reversed(LABEL_NAMES):
            for _ in target.items[task]:
                item = target.admin.claim_item(task=task)
                assert list(item.labels) == LABEL_NAMES[task]
                label_path = get_label_path(target.root / task, item.case_name.removesuffix("-2"))
                target.admin.submit_contour(item.id, label_path)
        target.models = run_concurrently(target, lambda task: Adapt(task=task, steps=1))
        for model in target.models.values():
            target.admin.activate_model(model["id"], override=True)
        yield target


@pytest.mark.parametrize("task", LABEL_NAMES)
def test_task_uses_only_its_own_labels_cases_queue_and_model(target, task):
    admin, case_ids, model_id = target.admin, target.case_ids[task], target.models[task]["id"]
    assert [label.name for label in admin.list_labels(task)] == LABEL_NAMES[task]
    assert {
        case["id"] for case in json.loads(run_command(target, "cases", "--json", "--task", task))
    } == case_ids
    assert {item.case_id for item in target.items[task]} == case_ids
    assert set(admin.get_model(model_id).annotation_versions) == case_ids
    assert [model.id for model in admin.list_models(task) if model.active] == [model_id]
    (release,) = admin.list_releases(task)
    assert (release.id, release.source_id) == (target.release_ids[task], target.source_ids[task])
    assert release.manifest.publisher == f"{task} centre"

    assert set(admin.run_job(Predict(task=task)).predictions) == case_ids
    assert set(admin.run_job(Predict(cases=sorted(case_ids))).predictions) == case_ids
    for prediction in admin.list_predictions(task=task):
        assert (prediction.model_id, list(prediction.volumes_ml)) == (model_id, LABEL_NAMES[task])


def test_ambiguous_request_is_rejected_with_task_names(target):
    admin = target.admin
    for request in Pull(), Select(), Adapt(), AdaptLabelFree(), Predict(), ImportDirectory(folder="glioma"):
        with pytest.raises(ConflictError, match="'nasopharynx', 'glioma'"):
            admin.start_job(request)
    for send_request in admin.list_labels, admin.roll_back_model:
        with pytest.raises(ConflictError, match="'nasopharynx', 'glioma'"):
            send_request()
    with pytest.raises(NotFoundError, match="'nasopharynx', 'glioma'"):
        admin.start_job(Select(task="prostate"))


def test_request_that_mixes_tasks_is_rejected(target):
    model_id, other_model_id = (model["id"] for model in target.models.values())
    case_id, other_case_id = map(min, target.case_ids.values())
    for request in (
        Predict(model=model_id, cases=[other_case_id]),
        Predict(cases=[case_id, other_case_id]),
        Predict(model=model_id, task="glioma"),
        Adapt(release=target.release_ids["nasopharynx"], task="glioma"),
        Compare(model=model_id, baseline=other_model_id),
    ):
        with pytest.raises(ConflictError, match="belongs to the task"):
            target.admin.start_job(request)


def test_pages_show_each_task_and_escape_release_name(target):
    glioma_id, glioma_case_id = target.task_ids["glioma"], min(target.case_ids["glioma"])
    with open_signed_in_client(target, "Physicist", "admin") as client:
        for path in "/", "/models", "/labels", "/cases", "/worklist", "/predictions", "/rounds":
            for url in path, f"{path}?task={glioma_id}":
                page = client.get(url)
                assert (page.status_code, f"?task={glioma_id}" in page.text) == (200, True), url
        model_path, item_id = f"/models/{target.models['glioma']['id']}", target.items["glioma"][0].id
        for path in "/tasks", "/import", f"/cases/{glioma_case_id}", model_path:
            assert ">glioma<" in client.get(path).text, path
        editor = client.post(f"/worklist/{item_id}/open", data={"reopen": True}, follow_redirects=True)
        assert f'name="task" value="{glioma_id}"' in editor.text
        overview = client.get("/?task=glioma").text
        assert "&lt;script&gt;alert(1)&lt;/script&gt; by glioma centre" in overview and MARKUP not in overview
        assert set(re.findall(r'name="task" value="(.*?)"', overview)) == {glioma_id}

        fields = {"task": glioma_id, "label": "Core", "alias": "Enhancing"}
        assert client.post("/labels/aliases", data=fields).headers["location"] == f"/labels?task={glioma_id}"
        assert ["Enhancing" in client.get(f"/labels?task={task}").text for task in LABEL_NAMES] == [
            False,
            True,
        ]
        job_path = client.post("/jobs", data={"kind": "predict", "task": glioma_id}).headers["location"]
        target.wait_for_jobs()
        assert "Contoured 2 cases" in client.get(job_path).text


def test_documented_client_example_saves_contours(target, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", CLIENT_PAGE.read_text(), re.DOTALL)
    (tmp_path / "contour.py").write_text(example)
    command = [sys.executable, "contour.py", "glioma", "glioma"]
    environment = target.site.environment | {"SFADA_URL": target.site.url, "SFADA_TOKEN": target.site.token}
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert {path.name for path in (tmp_path / "contours").iterdir()} == {
        f"{case_id}-prediction.nii.gz" for case_id in target.case_ids["glioma"]
    }


def test_withdrawal_and_rollback_affect_one_task(target):
    admin = target.admin
    restored = admin.roll_back_model("glioma")
    assert (restored.kind, restored.task_id) == ("source", target.task_ids["glioma"])
    assert admin.find_task("nasopharynx").active_model_id == target.models["nasopharynx"]["id"]

    source = target.sources["nasopharynx"]
    labels = next(admin.list_releases("nasopharynx")).manifest.labels
    replacement_id = publish_untrained_release(source, labels, plan=SMALL_PLAN).manifest.id
    releases.withdraw_release(source, "admin", target.release_ids["nasopharynx"])
    assert admin.run_job(Pull(task="nasopharynx")).release_id == replacement_id
    with pytest.raises(ConflictError, match="withdrawn"):
        admin.start_job(Predict(task="nasopharynx"))
    admin.activate_model(target.models["glioma"]["id"], override=True)
    assert set(admin.run_job(Predict(task="glioma")).predictions) == target.case_ids["glioma"]
