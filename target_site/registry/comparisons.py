"""Stored comparisons, restricted to the patients that are still at the site."""

from statistics import fmean

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.learning.evaluation.holdout import MIN_PATIENTS
from shared.learning.evaluation.verdict import LabelCounts, decide_verdict, sum_counts
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.registry.commissioning import get_last_change_time
from target_site.schemas import ComparisonInfo, LabelComparison, PatientDice
from target_site.tables import Comparison, ModelRow


def list_comparisons(session: Session, model: ModelRow) -> list[ComparisonInfo]:
    """Return the latest comparison with each baseline, unless all its patients are deleted."""
    comparisons = (_describe_comparison(session, model, row) for row in _get_latest_rows(session, model))
    return [comparison for comparison in comparisons if comparison]


def get_valid_comparisons(session: Session, model: ModelRow) -> dict[str, ComparisonInfo]:
    """Return the latest comparisons that still have enough patients after deletions, by baseline ID.

    Where the commissioning set is in effect, a comparison must have used it as it is now.
    """
    change_time = get_last_change_time(session, model.task_id)
    return {
        row.baseline_id: comparison
        for row in _get_latest_rows(session, model)
        if (comparison := _describe_comparison(session, model, row))
        and len(comparison.patients) >= min(MIN_PATIENTS, len(row.by_case))
        and (change_time is None or (comparison.commissioning and row.created >= change_time))
    }


def _get_latest_rows(session: Session, model: ModelRow) -> list[Comparison]:
    rows = session.scalars(select(Comparison).filter_by(model_id=model.id).order_by(Comparison.created))
    return list({row.baseline_id: row for row in rows}.values())


def _describe_comparison(session: Session, model: ModelRow, row: Comparison) -> ComparisonInfo | None:
    query = select(CaseRow.id, CaseRow.patient, CaseRow.commissioning_time).where(CaseRow.id.in_(row.by_case))
    cases = session.execute(query.order_by(CaseRow.patient)).all()
    # No other comparison uses a model's training patients.
    is_cross_validated = model.kind == "adapted" and not row.by_case.keys().isdisjoint(
        model.annotation_versions
    )
    is_commissioning = (
        not is_cross_validated and bool(cases) and all(case.commissioning_time for case in cases)
    )
    patients = [
        PatientDice(
            patient=patient,
            case_id=case_id,
            dice=row.by_case[case_id],
            baseline_dice=row.baseline_by_case[case_id],
        )
        for case_id, patient, _ in cases
    ]
    deleted_case_ids = row.by_case.keys() - {patient.case_id for patient in patients}
    if deleted_case_ids and not patients:
        return None
    baseline = get_row(session, ModelRow, row.baseline_id)
    counts, baseline_counts = (_sum_label_counts(row, deleted_case_ids, index) for index in range(2))
    if counts:
        dice, baseline_dice = sum_counts(counts.values()).dice, sum_counts(baseline_counts.values()).dice
        verdict, cause = decide_verdict(
            [*counts], [*counts.values()], [*baseline_counts.values()], is_cross_validated=is_cross_validated
        )
    else:
        dice, baseline_dice = row.dice, row.baseline_dice
        if deleted_case_ids:  # these totals pool every patient's voxels
            dice = fmean(patient.dice for patient in patients)
            baseline_dice = fmean(patient.baseline_dice for patient in patients)
        verdict, cause = "unchecked", "it needs a new compare job, which checks its lesions against those"
    comparison = ComparisonInfo(
        created=row.created,
        baseline_id=baseline.id,
        baseline_kind=baseline.kind,
        commissioning=is_commissioning,
        cross_validated=is_cross_validated,
        dice=dice,
        baseline_dice=baseline_dice,
        patients=patients,
        labels=[
            LabelComparison(
                label=name,
                dice=label_counts.dice,
                baseline_dice=baseline_counts[name].dice,
                lesion_count=label_counts.lesion_count,
                detected_lesion_count=label_counts.detected_lesion_count,
                baseline_detected_lesion_count=baseline_counts[name].detected_lesion_count,
            )
            for name, label_counts in counts.items()
        ],
        verdict=verdict,
        objection=None,
    )
    objection = (
        f"On the {comparison.cohort_name} patients {cause} of the {baseline.kind} model {baseline.id}."
    )
    return comparison.model_copy(update={"objection": cause and objection})


def _sum_label_counts(
    row: Comparison, deleted_case_ids: set[str], model_index: int
) -> dict[str, LabelCounts]:
    """Return each label's counts over the remaining patients. `model_index` is 1 for the baseline, else 0."""
    patients = [labels for case_id, labels in row.label_counts.items() if case_id not in deleted_case_ids]
    names = patients[0] if patients else ()
    return {name: sum_counts(labels[name][model_index] for labels in patients) for name in names}
