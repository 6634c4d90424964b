"""Request and response models for the commissioning set and evaluations."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from shared.core.base_models import RequestModel, ResponseModel
from shared.service.schemas.cases import RejectedCase
from target_site.schemas import Ids, ModelProvenance

MetricName = Literal[
    "dice",
    "surface_dice",
    "added_path_mm",
    "hd95_mm",
    "assd_mm",
    "truth_ml",
    "predicted_ml",
    "detected_fraction",
    "false_positive_count",
]


class CommissioningChange(RequestModel):
    cases: Ids = Field(description="The change applies to every case of these cases' patients")


class CommissioningCase(ResponseModel):
    id: str
    name: str
    patient: str
    task_id: str
    slices: int
    reviewed_slices: int
    trained_model_ids: list[str] = Field(description="Models that this patient trained, and so cannot score")


class CommissioningCases(ResponseModel):
    cases: list[CommissioningCase]


class Estimate(ResponseModel):
    """A mean over patients, with its 95% bootstrap interval. One patient gives no interval."""

    mean: float
    low: float | None
    high: float | None
    patient_count: int


class LabelResult(ResponseModel):
    """One model's results for one label."""

    model_id: str
    label: str
    metrics: dict[MetricName, Estimate] = Field(description="A metric that no patient defines is absent")
    differences: dict[MetricName, Estimate] = Field(
        description="This model minus the evaluation's first model, paired by patient"
    )
    lesion_count: int
    detected_lesion_count: int
    false_positive_count: int
    missed_case_count: int = Field(description="Cases that have the label, and whose prediction is empty")


class EvaluationInfo(ResponseModel):
    id: str
    created: datetime
    task_id: str
    author: str
    software_version: str
    tolerance_mm: float
    models: list[ModelProvenance] = Field(description="The first is the baseline of paired differences")


class EvaluationDetail(EvaluationInfo):
    """An evaluation's results over the patients who are still at the site."""

    patient_count: int
    case_count: int
    deleted_case_count: int
    results: list[LabelResult]
    left_out: list[RejectedCase]
