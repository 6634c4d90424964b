"""Images that compare a model, its source model and the annotation on a hold-out case."""

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.errors import NotFoundError
from shared.service import audit
from shared.service.cases import annotations
from shared.service.cases.records import load_case_scan
from shared.service.jobs import lifecycle
from shared.service.storage import masks
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow, Job
from target_site.registry import models
from target_site.registry.predictions import get_prediction_path, select_current_predictions
from target_site.schemas import ModelInfo, Predict
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.tables import ModelRow, Prediction

MARGIN_MM = 35


def list_missing_predictions(site: TargetSite, model: ModelInfo) -> list[Predict]:
    """Return the predict requests that the model's overlays still need, since the API runs no inference."""
    case_ids = {
        patient.case_id
        for comparison in model.comparisons
        if not comparison.cross_validated
        for patient in comparison.patients
    }
    with site.db.read() as session:
        missing_by_model = {
            compared_model.id: case_ids
            - set(
                session.scalars(
                    select_current_predictions(compared_model.id).with_only_columns(Prediction.case_id)
                )
            )
            for compared_model in _get_source_and_model(session, model.id)
        }
    return [
        Predict(model=model_id, cases=sorted(missing_case_ids), override=True)
        for model_id, missing_case_ids in missing_by_model.items()
        if missing_case_ids
    ]


def is_predicting(site: TargetSite) -> bool:
    """Return whether any predict job is queued or running."""
    with site.db.read() as session:
        query = select(Job.id).where(Job.kind == "predict", Job.state.in_(lifecycle.UNFINISHED_STATES))
        return session.scalar(query) is not None


def start_missing_predictions(site: TargetSite, actor: str, model_id: str) -> None:
    """Start a job for each request of `list_missing_predictions`."""
    for request in list_missing_predictions(site, models.get_model(site, model_id)):
        lifecycle.start_job(site, actor, request)


def render_overlay(site: TargetSite, actor: str, model_id: str, case_id: str) -> bytes:
    """Return a PNG of the annotation and both predictions on the slice with the largest annotated area.

    The choice of slice is independent of the predictions, so that it favours neither model.
    """
    from shared.plotting import render_overlay_png  # deferred: matplotlib is slow to import

    with site.db.read() as session:
        case, compared_models = get_row(session, CaseRow, case_id), _get_source_and_model(session, model_id)
        labels = get_release_labels(session, compared_models[0].release)
        prediction_ids = {
            model.kind.capitalize(): session.scalar(
                select_current_predictions(model.id)
                .filter_by(case_id=case_id)
                .with_only_columns(Prediction.id)
            )
            for model in compared_models
        }
    reviewed_slices = sorted(annotations.get_reviewed_slices(case))
    if not (reviewed_slices and all(prediction_ids.values())):
        raise NotFoundError("The case needs an annotation, and a prediction by each model.")
    truth = annotations.load_merged_labels(site, case, annotations.get_annotations_in_use(case), labels)
    index = max(reviewed_slices, key=lambda index: np.count_nonzero(truth[index]))
    contours = {"Clinician": truth[index]}
    contours |= {
        name: masks.load_stack(get_prediction_path(site, case_id, str(prediction_id)))[index]
        for name, prediction_id in prediction_ids.items()
    }
    _, row_mm, column_mm = case.grid.stack_spacing
    foreground_indices = np.nonzero(np.any(list(contours.values()), axis=0))
    rows, columns = (
        slice(
            max(axis_indices.min() - round(MARGIN_MM / spacing_mm), 0),
            axis_indices.max() + round(MARGIN_MM / spacing_mm) + 1,
        )
        if axis_indices.size
        else slice(None)
        for axis_indices, spacing_mm in zip(foreground_indices, (row_mm, column_mm), strict=True)
    )
    audit.record_access(site, actor, "viewed image", case_id)
    image = load_case_scan(site, case_id).get_display_slice(index)
    cropped = {name: mask[rows, columns] for name, mask in contours.items()}
    return render_overlay_png(image[rows, columns], cropped, (row_mm, column_mm))


def _get_source_and_model(session: Session, model_id: str) -> list[ModelRow]:
    model = get_row(session, ModelRow, model_id)
    return list(dict.fromkeys([models.get_source_model(session, model.release_id), model]))
