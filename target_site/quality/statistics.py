"""Means over patients, and paired differences between models, with bootstrap intervals."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np

from shared.learning.evaluation.bootstrap import compute_confidence_interval
from shared.learning.evaluation.label_score import LabelScore
from target_site.quality.schemas import Estimate, LabelResult, MetricName

MetricGetter = Callable[[LabelScore], float | None]


class PatientScore(NamedTuple):
    """The score of one model and label in one of a patient's cases."""

    patient: str
    model_id: str
    label: str
    score: LabelScore


def _restrict_to_present_label(name: str) -> MetricGetter:
    """Return a getter that is None for a case without the label, where an empty prediction would score 1."""
    return lambda score: getattr(score, name) if score.truth_ml else None


def _compute_detected_fraction(score: LabelScore) -> float | None:
    return score.detected_lesion_count / score.lesion_count if score.lesion_count else None


METRIC_GETTERS: dict[MetricName, MetricGetter] = {
    "dice": _restrict_to_present_label("dice"),
    "surface_dice": _restrict_to_present_label("surface_dice"),
    "added_path_mm": _restrict_to_present_label("added_path_mm"),
    "hd95_mm": _restrict_to_present_label("hd95_mm"),
    "assd_mm": _restrict_to_present_label("assd_mm"),
    "truth_ml": attrgetter("truth_ml"),
    "predicted_ml": attrgetter("predicted_ml"),
    "detected_fraction": _compute_detected_fraction,
    "false_positive_count": attrgetter("false_positive_count"),
}


def summarise_scores(rows: Sequence[PatientScore], model_ids: Sequence[str]) -> list[LabelResult]:
    """Return the result of each label and model. Differences are relative to the first of `model_ids`."""
    groups = defaultdict[tuple[str, str], list[PatientScore]](list)
    for row in rows:
        groups[row.label, row.model_id].append(row)
    return [
        _summarise_group(group, groups.get((label, model_ids[0]), []) if model_id != model_ids[0] else [])
        for label in dict.fromkeys(row.label for row in rows)
        for model_id in model_ids
        if (group := groups.get((label, model_id)))
    ]


def _summarise_group(rows: Sequence[PatientScore], baseline_rows: Sequence[PatientScore]) -> LabelResult:
    metrics, differences = {}, {}
    for name, get_metric in METRIC_GETTERS.items():
        values, baseline_values = (_average_by_patient(group, get_metric) for group in (rows, baseline_rows))
        if values:
            metrics[name] = _estimate_mean(values.values())
        paired_patients = sorted(values.keys() & baseline_values.keys())
        if paired_patients and name != "truth_ml":
            differences[name] = _estimate_mean(
                [values[patient] - baseline_values[patient] for patient in paired_patients]
            )
    scores = [row.score for row in rows]
    return LabelResult(
        model_id=rows[0].model_id,
        label=rows[0].label,
        metrics=metrics,
        differences=differences,
        lesion_count=sum(score.lesion_count for score in scores),
        detected_lesion_count=sum(score.detected_lesion_count for score in scores),
        false_positive_count=sum(score.false_positive_count for score in scores),
        missed_case_count=sum(score.truth_ml > 0 and not score.predicted_ml for score in scores),
    )


def _average_by_patient(rows: Sequence[PatientScore], get_metric: MetricGetter) -> Mapping[str, float]:
    """Return each patient's mean over the cases that define the metric."""
    values_by_patient = defaultdict[str, list[float]](list)
    for row in rows:
        if (value := get_metric(row.score)) is not None:
            values_by_patient[row.patient].append(value)
    return {patient: fmean(values) for patient, values in values_by_patient.items()}


def _estimate_mean(values: Collection[float]) -> Estimate:
    low, high = compute_confidence_interval(np.array([sorted(values)])) if len(values) > 1 else (None, None)
    return Estimate(mean=fmean(values), low=low, high=high, patient_count=len(values))
