"""The model registry: verdicts, activation and rollback."""

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.core.errors import ConflictError
from shared.learning.evaluation.holdout import MIN_PATIENTS
from shared.learning.evaluation.verdict import Verdict
from shared.service import audit
from shared.service.cases.labels import find_label_index
from shared.service.cases.tasks import get_tasks, match_task, require_task, resolve_task_id
from shared.service.storage.database import fetch_page, get_row
from target_site.registry import commissioning
from target_site.registry.comparisons import get_valid_comparisons, list_comparisons
from target_site.registry.label_sync import sync_site_labels
from target_site.schemas import ModelDetail, ModelInfo
from target_site.site import TargetSite
from target_site.sources.releases import get_release_labels
from target_site.sources.withdrawals import is_blocked
from target_site.tables import Activation, ModelRow, Release


def get_active_model(session: Session, task_id: str) -> ModelRow | None:
    """Return the task's active model, or None if no model has been activated."""
    activation = _get_recent_activations(session, task_id)[:1]
    return get_row(session, ModelRow, activation[0].model_id) if activation else None


def get_active_models(session: Session) -> list[ModelRow]:
    """Return the active model of each task that has one."""
    return [model for task in get_tasks(session) if (model := get_active_model(session, task.id))]


def resolve_model(session: Session, model_id: str | None, task: str | None = None) -> ModelRow:
    """Return the model `model_id`, or by default the active model of `task`."""
    model = (
        get_row(session, ModelRow, model_id)
        if model_id
        else get_active_model(session, resolve_task_id(session, task))
    )
    if model is None:
        raise ConflictError("No model is active. Activate one first.")
    require_task(session, model.id, model.task_id, task)
    return model


def get_source_model(session: Session, release_id: str) -> ModelRow:
    """Return the release's unadapted model."""
    return session.scalars(select(ModelRow).filter_by(release_id=release_id, kind="source")).one()


def get_baselines(session: Session, model: ModelRow) -> list[ModelRow]:
    """Return the release's source model and the active model, excluding `model` itself."""
    task_id = get_row(session, Release, model.release_id).task_id  # `model` may not be stored yet
    models_by_id = {
        baseline.id: baseline
        for baseline in (get_source_model(session, model.release_id), get_active_model(session, task_id))
        if baseline
    }
    return [baseline for baseline in models_by_id.values() if baseline.id != model.id]


def evaluate_activation(session: Session, model: ModelRow) -> tuple[Verdict, str | None]:
    """Return the model's verdict, and the reasons why activation needs an override, or None."""
    verdict, objection = _evaluate_comparisons(session, model)
    withdrawal = f"The source has withdrawn {model.release_id}." if model.release.withdrawn else None
    return verdict, " ".join(filter(None, [withdrawal, objection])) or None


def _evaluate_comparisons(session: Session, model: ModelRow) -> tuple[Verdict, str | None]:
    comparisons_by_baseline = get_valid_comparisons(session, model)
    baselines = get_baselines(session, model)
    comparisons = [
        comparisons_by_baseline[baseline.id]
        for baseline in baselines
        if baseline.id in comparisons_by_baseline
    ]
    if worse_comparisons := [comparison for comparison in comparisons if comparison.verdict == "worse"]:
        return "worse", worse_comparisons[0].objection
    if uncompared_ids := [
        baseline.id for baseline in baselines if baseline.id not in comparisons_by_baseline
    ]:
        if commissioning.is_in_effect(session, model.task_id):
            return "unchecked", (
                f"It has not been compared with {' or '.join(uncompared_ids)} on the current "
                "commissioning set. Run a compare job."
            )
        return "unchecked", (
            f"It has not been compared with {' or '.join(uncompared_ids)} on at least {MIN_PATIENTS} "
            "hold-out patients who are still at the site. An adapt job assigns them once enough patients "
            "are annotated; if the site has them, run a compare job."
        )
    if missing_labels := _find_missing_labels(session, model):
        return "worse", f"It does not contour {', '.join(missing_labels)}, which the active model does."
    if unchecked_comparisons := [
        comparison for comparison in comparisons if comparison.verdict == "unchecked"
    ]:
        return "unchecked", unchecked_comparisons[0].objection
    return "passed" if baselines else "unchecked", None


def _find_missing_labels(session: Session, model: ModelRow) -> list[str]:
    """Return the names of the active model's labels that `model` lacks, which no comparison covers."""
    active = get_active_model(session, model.task_id)
    if active is None:
        return []
    labels = get_release_labels(session, model.release)
    return [
        label.name for label in active.release.manifest.labels if find_label_index(label.name, labels) is None
    ]


def describe_model(session: Session, model: ModelRow) -> ModelInfo:
    """Return the model's details with its verdict and comparisons."""
    verdict, objection = evaluate_activation(session, model)
    return ModelInfo.model_validate(
        {
            **{
                name: getattr(model, name)
                for name in ("id", "created", "kind", "task_id", "release_id", "settings")
            },
            "annotated_slices": model.annotated_slices,
            "release_withdrawn": model.release.withdrawn,
            "blocked": is_blocked(model),
            "active": model is get_active_model(session, model.task_id),
            "verdict": verdict,
            "objection": objection,
            "comparisons": list_comparisons(session, model),
        }
    )


def list_models(site: TargetSite, paging: Paging, task: str | None = None) -> Page[ModelInfo]:
    """Return one page of the models of `task`, or of every task, newest first."""
    with site.db.read() as session:
        query = select(ModelRow).join(Release).where(match_task(session, Release.task_id, task))
        query = query.order_by(ModelRow.created.desc())
        return fetch_page(session, query, paging, lambda model: describe_model(session, model))


def get_model(site: TargetSite, model_id: str) -> ModelDetail:
    """Return the model's details with the annotation versions that it was trained on."""
    with site.db.read() as session:
        model = get_row(session, ModelRow, model_id)
        return ModelDetail(
            annotation_versions=model.annotation_versions, **dict(describe_model(session, model))
        )


def activate_model(site: TargetSite, actor: str, model_id: str, override: bool) -> ModelInfo:
    """Make the model active. Raise `ConflictError` if it has an objection and `override` is false."""
    with site.db.write() as session:
        model = get_row(session, ModelRow, model_id)
        is_active = model is get_active_model(session, model.task_id)
        if not is_active or is_blocked(model):
            _, objection = evaluate_activation(session, model)
            if objection and not override:
                raise ConflictError(f"{objection} Activating it needs an explicit override.")
            if not is_active:
                session.add(Activation(model_id=model.id))
            model.withdrawal_overridden = model.release.withdrawn
            sync_site_labels(session, model.task_id, model)
            audit.record_entry(
                session, actor, "activated", model.id, f"Overrode: {objection}" if objection else ""
            )
        return describe_model(session, model)


def get_rollback_model(session: Session, task_id: str) -> ModelRow | None:
    """Return the previously active model, or else the active model's source model. None if neither exists."""
    activated_models = [
        get_row(session, ModelRow, activation.model_id)
        for activation in _get_recent_activations(session, task_id)
    ]
    if len(activated_models) == 1 and activated_models[0].kind != "source":
        return get_source_model(session, activated_models[0].release_id)
    return activated_models[1] if len(activated_models) > 1 else None


def roll_back_model(
    site: TargetSite, actor: str, expected_active_id: str | None = None, task: str | None = None
) -> ModelInfo:
    """Activate the model of `get_rollback_model`. `expected_active_id` rejects a stale page's request."""
    with site.db.write() as session:
        task_id = resolve_task_id(session, task)
        activations, previous = (
            _get_recent_activations(session, task_id),
            get_rollback_model(session, task_id),
        )
        if not activations:
            raise ConflictError("No model is active.")
        current = activations[0]
        if expected_active_id not in (None, current.model_id):
            raise ConflictError(f"The active model has changed to {current.model_id}. Reload the page.")
        if previous is None:
            raise ConflictError("No model was active before this one, which is its release's source model.")
        if previous.release.withdrawn:
            raise ConflictError(
                f"The source has withdrawn the release of {previous.id}. Activating it needs an "
                "explicit override."
            )
        current.rolled_back = True
        if len(activations) == 1:
            session.add(Activation(model_id=previous.id))
        sync_site_labels(session, task_id, previous)
        audit.record_entry(session, actor, "rolled back", current.model_id, f"to {previous.id}")
        return describe_model(session, previous)


def select_activations(task_id: str) -> Select[Activation]:
    """Return a query for the task's activations that are not rolled back, newest first."""
    query = select(Activation).join(ModelRow).join(Release)
    return query.where(Release.task_id == task_id, ~Activation.rolled_back).order_by(Activation.id.desc())


def _get_recent_activations(session: Session, task_id: str) -> list[Activation]:
    return list(session.scalars(select_activations(task_id).limit(2)))
