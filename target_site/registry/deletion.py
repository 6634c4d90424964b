"""Deletion of a single model or prediction."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from sqlalchemy import delete, or_, select
from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.service import audit
from shared.service.jobs import lifecycle
from shared.service.maintenance.deletion import begin_deletion
from shared.service.storage.database import get_row
from shared.service.storage.tables import Job, SavedWork
from target_site.registry.models import get_active_model, select_activations
from target_site.site import TargetSite
from target_site.stored_files import get_click_weights_file
from target_site.tables import Activation, Comparison, ModelRow, Prediction, QueueItem, Round


def delete_prediction(site: TargetSite, actor: str, prediction_id: str, discard_edits: bool = False) -> str:
    """Delete a prediction and return its case ID. Annotations that were submitted from it stay."""
    with begin_deletion(site) as (session, paths):
        prediction = get_row(session, Prediction, prediction_id)
        paths += _delete_predictions(site, session, [prediction], discard_edits)
        audit.record_entry(session, actor, "deleted prediction", prediction.case_id, prediction.id)
    return prediction.case_id


def delete_model(site: TargetSite, actor: str, model_id: str, discard_edits: bool = False) -> None:
    """Delete an inactive model with its predictions and comparisons, and a source model's release."""
    with begin_deletion(site) as (session, paths):
        model = get_row(session, ModelRow, model_id)
        _require_unused_model(session, model)
        predictions = session.scalars(select(Prediction).filter_by(model_id=model_id)).all()
        paths += _delete_predictions(site, session, predictions, discard_edits)
        is_compared = or_(Comparison.model_id == model_id, Comparison.baseline_id == model_id)
        session.execute(delete(Comparison).where(is_compared))
        _delete_activations(session, model)
        if model.kind == "source":
            paths.append(site.get_release_directory(model.release_id))
            session.delete(model.release)
        else:
            paths.append(site.get_weights_path(model))
        if model.kind == "adapted" and (click_file := get_click_weights_file(site, model)):
            paths.append(click_file.path)
        session.delete(model)
        audit.record_entry(session, actor, "deleted model", model_id)


def _delete_activations(session: Session, model: ModelRow) -> None:
    """Delete the model's activations and merge adjacent duplicates, so that a rollback changes the model."""
    session.execute(delete(Activation).filter_by(model_id=model.id))
    for current, previous in pairwise(session.scalars(select_activations(model.task_id)).all()):
        if previous.model_id == current.model_id:
            session.delete(previous)


def _require_unused_model(session: Session, model: ModelRow) -> None:
    if model is get_active_model(session, model.task_id):
        raise ConflictError(f"{model.id} is the active model. Activate another model first.")
    if session.scalar(select(QueueItem.id).filter_by(draft_model_id=model.id, state="open")):
        raise ConflictError(f"{model.id} drafts open queue items. Have them submitted or skipped first.")
    for job in session.scalars(select(Job).where(Job.state.in_(lifecycle.UNFINISHED_STATES))):
        # A running job may have loaded the model as a default or as a baseline.
        may_use_any_model = job.state == "running" and job.queue != "transfer"
        if may_use_any_model or model.id in job.request.values():
            raise ConflictError(
                f"The {job.kind} job {job.id} may use {model.id}. Let it end, or cancel it, first."
            )
    if model.kind == "source":
        derived_models = (
            select(ModelRow.id).filter_by(release_id=model.release_id).where(ModelRow.id != model.id)
        )
        rounds = select(Round.id).filter_by(release_id=model.release_id)
        if dependent_id := session.scalar(derived_models) or session.scalar(rounds):
            raise ConflictError(
                f"{model.id} is the source model of {model.release_id}, which {dependent_id} uses."
            )


def _delete_predictions(
    site: TargetSite, session: Session, predictions: Sequence[Prediction], discard_edits: bool
) -> list[Path]:
    """Delete the rows, and return the paths of their files."""
    for prediction in predictions:
        for row in session.scalars(select(SavedWork).filter_by(sheet_id=prediction.id)).all():
            if row.has_edits and not discard_edits:
                raise ConflictError(
                    f"{row.author} has unsubmitted edits on {prediction.id}. Have them submitted first, "
                    "or delete with --discard-edits."
                )
            session.delete(row)
        session.delete(prediction)
    session.flush()
    return [site.get_contour_path(prediction.case_id, prediction.id) for prediction in predictions]
