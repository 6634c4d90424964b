"""The models' status, as the Overview and Models pages report it."""

import pytest

from sfada.demo.phantoms import LABEL_VALUES
from shared.core.errors import ConflictError
from shared.core.identifiers import generate_id
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.model.labels import Label
from shared.learning.evaluation.verdict import LabelCounts
from shared.service.cases import annotations, labels, records
from shared.service.cases.learning_cases import get_annotation_versions
from shared.service.imports.importer import import_candidates
from shared.service.schemas.cases import ImportOptions
from shared.service.storage.tables import FIRST_TASK_ID, CaseRow
from target_site.overview import build_overview
from target_site.registry import deletion, models
from target_site.tables import Comparison, HoldoutCase, ModelRow
from tests.support.in_process_site import get_rows
from tests.support.running_site import write_small_phantoms
from tests.target_site.test_models import activate_model, add_adapted_model_row, add_pulled_release


@pytest.fixture
def site(create_site):
    site = create_site("target")
    with site.db.write() as session:
        labels.store_labels(
            session, FIRST_TASK_ID, [Label(name, value) for name, value in LABEL_VALUES.items()]
        )
    return site


def import_annotated_cases(site, case_count):
    directory = write_small_phantoms(site.data.with_name("phantoms"), "target", case_count)
    with discover_cases(directory) as discovered:
        import_candidates(site, "admin", discovered, ImportOptions(contours=True))
    return get_rows(site, CaseRow)


def add_adapted_model(site, source, training_cases):
    versions = get_annotation_versions(training_cases)
    model = ModelRow(
        id=generate_id("model"), release_id=source.release_id, kind="adapted", annotation_versions=versions
    )
    with site.db.write() as session:
        session.add(model)
    return model


def test_first_activation_rolls_back_to_source_model(site):
    source = add_pulled_release(site)
    activate_model(site, add_adapted_model_row(site, source), override=True)
    restored = models.roll_back_model(site, "admin")
    assert (restored.id, restored.active) == (source.id, True)
    with pytest.raises(ConflictError, match="source model"):
        models.roll_back_model(site, "admin")


def test_rollback_skips_deleted_model_between_activations(site):
    source = add_pulled_release(site)
    retained, deleted = (add_adapted_model_row(site, source) for _ in range(2))
    for model in retained, deleted, retained:
        activate_model(site, model, override=True)
    deletion.delete_model(site, "admin", deleted.id)
    assert models.roll_back_model(site, "admin").id == source.id


def test_repeated_rollback_request_is_rejected(site):
    source = add_pulled_release(site)
    first, second = (
        activate_model(site, add_adapted_model_row(site, source), override=True) for _ in range(2)
    )
    assert models.roll_back_model(site, "admin", second.id).id == first.id
    with pytest.raises(ConflictError, match=f"changed to {first.id}"):
        models.roll_back_model(site, "admin", second.id)


def test_annotation_submitted_during_adapt_job_is_reported_as_unused(site):
    source = add_pulled_release(site)
    training_case, late_case = import_annotated_cases(site, 2)
    add_adapted_model(site, source, [training_case])
    assert build_overview(site).has_changed_annotations
    with site.db.write() as session:
        session.add(HoldoutCase(case_id=late_case.id))
    assert not build_overview(site).has_changed_annotations
    annotations.set_annotation_in_use(site, "admin", training_case.annotations[0].id, False)
    assert build_overview(site).has_changed_annotations


def test_totals_and_verdict_exclude_deleted_patients(site):
    source = add_pulled_release(site)
    model, holdout_cases = add_adapted_model_row(site, source), import_annotated_cases(site, 4)
    case_ids = [case.id for case in holdout_cases]
    comparison = Comparison(
        id=generate_id("comparison"),
        model_id=model.id,
        baseline_id=source.id,
        dice=0.55,
        baseline_dice=0.5,
        by_case=dict(zip(case_ids, [1.0, 0.4, 0.4, 0.4], strict=True)),
        baseline_by_case=dict.fromkeys(case_ids, 0.5),
        label_counts={
            case_id: {"GTV": [LabelCounts(overlap, 10, 10), LabelCounts(5, 10, 10)]}
            for case_id, overlap in zip(case_ids, [10, 4, 4, 4], strict=True)
        },
    )
    with site.db.write() as session:
        session.add(comparison)
    assert models.get_model(site, model.id).verdict == "passed"
    states = []
    for case in holdout_cases:
        records.delete_patient(site, "admin", case.patient)
        info = models.get_model(site, model.id)
        states.append(
            (info.verdict, [round(comparison_info.dice, 3) for comparison_info in info.comparisons])
        )
    assert states == [("worse", [0.4]), ("unchecked", [0.4]), ("unchecked", [0.4]), ("unchecked", [])]


@pytest.mark.parametrize(
    ("label_counts", "expected_verdict", "expected_text"),
    [
        (
            {
                "GTVp": [LabelCounts(900, 1000, 1000, 1, 1), LabelCounts(700, 1000, 1000, 1, 1)],
                "GTVn": [LabelCounts(8, 10, 10, 2, 1), LabelCounts(8, 10, 10, 2, 2)],
            },
            "worse",
            "detects 3 of 6 GTVn lesions, fewer than the 6 of the source model",
        ),
        (None, "unchecked", "needs a new compare job"),
    ],
)
def test_higher_pooled_dice_without_lesion_evidence_does_not_pass(
    site, label_counts, expected_verdict, expected_text
):
    source = add_pulled_release(site)
    model, case_ids = (
        add_adapted_model_row(site, source),
        [case.id for case in import_annotated_cases(site, 3)],
    )
    comparison = Comparison(
        id=generate_id("comparison"),
        model_id=model.id,
        baseline_id=source.id,
        dice=0.9,
        baseline_dice=0.7,
        by_case=dict.fromkeys(case_ids, 0.9),
        baseline_by_case=dict.fromkeys(case_ids, 0.7),
        label_counts=dict.fromkeys(case_ids, label_counts) if label_counts else {},
    )
    with site.db.write() as session:
        session.add(comparison)
    info = models.get_model(site, model.id)
    assert info.verdict == expected_verdict and expected_text in info.objection
