"""HEAL and the other label-free methods, through both services, on phantoms."""

import sys

import pytest
from pydantic import ValidationError

from sfada.server import launcher
from shared.core.errors import ConflictError, SfadaError
from shared.learning.heal.plan import GeneratorPlan, MemorisationScores
from shared.release.bundle import create_bundle
from shared.release.manifest import GENERATOR, GeneratorEntry
from shared.service.jobs.lifecycle import validate_job
from shared.service.schemas.jobs import ImportDirectory
from source_site.publishing import releases
from source_site.schemas import NewPartner, TrainGeneratorRequest, TrainRequest
from source_site.tables import Release
from target_site.registry.job_validation import resolve_heal_steps
from target_site.schemas import AdaptLabelFree, Predict, Pull, Select
from target_site.tables import ModelRow
from tests.shared.release.test_bundle import BUNDLE, create_description
from tests.support.accounts import open_signed_in_client
from tests.support.running_site import read_voxels, start_site, write_small_phantoms


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A running source with one published release without a generator and one with a generator."""
    with start_site("source", tmp_path_factory.mktemp("heal")) as site:
        write_small_phantoms(site.root / "cohort", "source", 10)
        site.run_job(ImportDirectory(folder="cohort"))
        site.plain_release_id = site.run_job(TrainRequest(steps=100))["release_id"]
        site.generator_release_id = site.run_job(
            TrainGeneratorRequest(release=site.plain_release_id, steps=40)
        )["release_id"]
        assert {release.state for release in site.admin.list_releases()} == {"draft"}
        for release in (site.plain_release_id, site.generator_release_id):
            site.admin.publish_release(release, distinct_patients=True, override=True)
        yield site


@pytest.fixture(scope="module")
def target(source, tmp_path_factory):
    with start_site("target", tmp_path_factory.mktemp("heal")) as site:
        site.admin.connect_source(source.admin.invite_partner(NewPartner(name="Test target")).invitation)
        site.run_job(Pull(release=source.plain_release_id))
        site.source_model_id = site.run_job(Pull(release=source.generator_release_id))["model_id"]
        # Use the source's scanner: the briefly trained model predicts foreground only on that domain.
        write_small_phantoms(site.root / "pool", "source", 3, seed=7)
        for labels in (site.root / "pool" / "labels").iterdir():
            labels.unlink()
        site.run_job(ImportDirectory(folder="pool"))
        yield site


def predict_contours(target, directory, model=None):
    directory.mkdir()
    prediction_ids = target.run_job(Predict(model=model))["predictions"]
    return {
        case: read_voxels(target.admin.download_prediction(prediction_ids[case], directory))
        for case in prediction_ids
    }


def has_different_contours(first, second):
    return any((first[case] != second[case]).any() for case in first)


def test_generator_is_included_only_in_generator_release(source):
    plain, with_generator = (
        source.admin.get_release(release_id).manifest
        for release_id in (source.plain_release_id, source.generator_release_id)
    )
    assert plain.generator is None and with_generator.files == plain.files | {
        GENERATOR: with_generator.files[GENERATOR]
    }
    assert GENERATOR not in plain.files
    assert (with_generator.generator.training_patients, with_generator.generator.held_out_patients) == (7, 3)


def test_heal_model_activates_drafts_predicts_and_rolls_back(target, tmp_path):
    target.admin.activate_model(target.source_model_id, override=True)
    source_contours = predict_contours(target, tmp_path / "before")
    model = target.run_job(AdaptLabelFree(method="heal"))
    assert (model["kind"], model["verdict"], model["annotated_slices"]) == ("label-free", "unchecked", 0)
    assert model["settings"]["heal_steps"] == ["entropy", "nig", "selection", "fusion"]
    with pytest.raises(SfadaError, match="override"):
        target.admin.activate_model(model["id"])
    target.admin.activate_model(model["id"], override=True)
    heal_contours = predict_contours(target, tmp_path / "healed")
    assert has_different_contours(heal_contours, source_contours)

    target.run_job(Select(share=1))
    items = list(target.admin.list_queue_items())
    assert len(items) == 3 and {item.draft_model_id for item in items} == {model["id"]}
    drafts = {item.case_id: read_voxels(target.admin.download_draft(item.id, tmp_path)) for item in items}
    assert not has_different_contours(drafts, heal_contours)

    assert target.admin.roll_back_model().id == target.source_model_id
    assert not has_different_contours(predict_contours(target, tmp_path / "after"), source_contours)


def test_heal_without_generator_is_refused(source, target):
    with pytest.raises(ConflictError, match="has no generator"):
        target.admin.start_job(AdaptLabelFree(method="heal", release=source.plain_release_id))
    with pytest.raises(ConflictError, match="Keep selection or fusion"):
        target.admin.start_job(AdaptLabelFree(method="heal", without=["selection", "fusion"]))


def test_stored_filters_only_model_still_predicts(source, target):
    model_id = target.run_job(AdaptLabelFree(method="heal"))["id"]
    with (
        launcher.open_site(launcher.load_settings("target", target.site.data)) as site,
        site.db.write() as session,
    ):
        model = session.get(ModelRow, model_id)
        model.release_id = source.plain_release_id
        model.settings = model.settings | {"heal_steps": ["entropy", "nig"]}
    assert len(target.run_job(Predict(model=model_id))["predictions"]) == 3


@pytest.mark.parametrize("method", ["default", "batch-norm", "tent"])
def test_label_free_method_creates_usable_unchecked_model(target, method):
    model = target.run_job(AdaptLabelFree(method=method, steps=3))
    assert (model["settings"]["method"], model["verdict"]) == (method, "unchecked")
    assert len(target.run_job(Predict(model=model["id"]))["predictions"]) == 3
    weights = (target.site.data / "models" / f"{model['id']}.safetensors").read_bytes()
    released = (target.site.data / "releases" / model["release_id"] / "weights.safetensors").read_bytes()
    assert (weights == released) == ("kept as it is" in model["settings"]["note"])


@pytest.mark.parametrize("enabled_steps", [["fusion"], ["entropy", "nig", "selection"]])
def test_heal_ablation_runs_enabled_steps(source, target, enabled_steps):
    without = [step for step in ("entropy", "nig", "selection", "fusion") if step not in enabled_steps]
    model = target.run_job(
        AdaptLabelFree(method="heal", without=without, release=source.generator_release_id)
    )
    assert model["settings"]["heal_steps"] == enabled_steps
    assert len(target.run_job(Predict(model=model["id"]))["predictions"]) == 3


def test_release_file_with_generator_is_imported(source, target, tmp_path):
    job = target.admin.upload_release(source.admin.export_release(source.generator_release_id, tmp_path))
    assert target.admin.wait_for_job(job.id).result["release_id"] == source.generator_release_id


def test_pages_offer_generator_and_label_free_jobs_and_show_results(source, target):
    with open_signed_in_client(source, "Ad Min", "admin") as admin:
        assert 'value="train-generator"' in admin.get(f"/releases/{source.plain_release_id}").text
        assert "Samples match" in admin.get(f"/releases/{source.generator_release_id}").text
    with open_signed_in_client(target, "Ad Min", "admin") as admin:
        assert 'value="label-free"' in admin.get("/models").text
        page = admin.post("/jobs", data={"kind": "label-free", "steps": 2}).headers["location"]
        model = target.admin.wait_for_job(page.rpartition("/")[2]).result
        assert f"/models/{model['id']}" in admin.get(page).text
        assert model["settings"]["note"][-30:] in admin.get(f"/models/{model['id']}").text


def test_disabling_steps_requires_heal_method():
    with pytest.raises(ValidationError, match="only the method heal"):
        AdaptLabelFree(method="tent", without=["nig"])


def test_generator_jobs_are_rejected_without_heal_extra(source, idle_source, monkeypatch):
    release = source.admin.get_release(source.generator_release_id)
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(SfadaError, match=r"sfada\[heal\]"):
        validate_job(idle_source, TrainGeneratorRequest(release=source.plain_release_id))
    with pytest.raises(SfadaError, match=r"sfada\[heal\]"):
        resolve_heal_steps(AdaptLabelFree(method="heal"), release)


@pytest.fixture
def idle_source(tmp_path):
    launcher.create_site("source", tmp_path)
    with launcher.open_site(launcher.load_settings("source", tmp_path)) as site:
        yield site


def test_memorising_generator_cannot_be_published_or_exported(idle_source):
    entry = GeneratorEntry(
        plan=GeneratorPlan(),
        training_patients=3,
        held_out_patients=3,
        likeness=MemorisationScores(0.8, 0.2, 0.6),
    )
    arrays, key = BUNDLE.load_arrays("weights.safetensors"), idle_source.signing_key_file.read_bytes()
    bundle = create_bundle(create_description(generator=entry), arrays, arrays, key, arrays)
    bundle.save(idle_source.get_release_directory(release_id := bundle.manifest.id))
    with idle_source.db.write() as session:
        session.add(Release(id=release_id, manifest=bundle.manifest, seed=0, annotation_versions={}))
    with pytest.raises(ConflictError, match=r"memorised.*0\.80"):
        releases.publish_release(idle_source, "admin", release_id)
    with pytest.raises(ConflictError, match="Only a published release"):
        releases.export_release(idle_source, "admin", release_id)
    assert not list(idle_source.settings.outbox.rglob("*.safetensors"))


def test_withdrawal_cascades_to_generator_release(source):
    source.admin.withdraw_release(source.plain_release_id)
    try:
        assert source.admin.get_release(source.generator_release_id).state == "withdrawn"
        with pytest.raises(SfadaError, match="model of a withdrawn release"):
            source.admin.publish_release(source.generator_release_id, distinct_patients=True, override=True)
    finally:
        for release in source.plain_release_id, source.generator_release_id:
            source.admin.publish_release(release, distinct_patients=True, override=True)
