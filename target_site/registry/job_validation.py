"""Validation of job requests at submission, so that predictable failures are reported immediately."""

from sqlalchemy.orm import Session

from shared.core.errors import ConflictError
from shared.learning.config.options import GENERATOR_STEPS, HealStep
from shared.learning.heal.plan import INSTALL_HINT, has_heal_extra
from shared.service.cases.records import get_task_cases
from shared.service.cases.tasks import require_task
from shared.service.imports.import_jobs import validate_pacs_request
from shared.service.schemas.cases import RejectedCase
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow
from target_site.registry import commissioning, pool
from target_site.registry.models import resolve_model
from target_site.registry.predictions import require_pacs_eligible
from target_site.schemas import Adapt, AdaptLabelFree, Compare, Predict, Select, StoreInPacs
from target_site.site import TargetSite
from target_site.sources.releases import resolve_release
from target_site.sources.withdrawals import require_unblocked
from target_site.tables import ModelRow, Prediction, Release

_FILTERS_ONLY_CAUSE = "HEAL's filters alone can only shrink contours, so a site does not run them."


def validate_select(site: TargetSite, request: Select) -> None:
    """Require at least one slice that is neither reviewed nor queued."""
    with site.db.read() as session:
        cases = pool.build_pool(session, resolve_release(session, request.release, request.task)).cases
        pool.require_available_slices(pool.get_available_slices(session, cases))


def validate_adapt(site: TargetSite, request: Adapt) -> None:
    """Require an annotation that contains one of the release's labels."""
    with site.db.read() as session:
        release = resolve_release(session, request.release, request.task)
        pool.require_contours(session, release, pool.build_pool(session, release).cases)


def validate_label_free(site: TargetSite, request: AdaptLabelFree) -> None:
    """Require an eligible case and, for HEAL, a generator that can run."""
    with site.db.read() as session:
        release = resolve_release(session, request.release, request.task)
        pool.build_pool(session, release)
        resolve_heal_steps(request, release)


def validate_compare(site: TargetSite, request: Compare) -> None:
    """Require existing models of one task, and hold-out or commissioning patients."""
    with site.db.read() as session:
        task_id = get_row(session, ModelRow, request.model).task_id
        if request.baseline:
            resolve_model(session, request.baseline, task_id)
        if not (commissioning.is_in_effect(session, task_id) or pool.get_holdout_patients(session, task_id)):
            raise ConflictError(
                "The site has no hold-out patients yet. An adapt job assigns them once enough patients "
                "are annotated."
            )


def validate_predict(site: TargetSite, request: Predict) -> None:
    """Require existing cases and an unblocked model that accepts at least one of them."""
    with site.db.read() as session:
        for case_id in request.cases or ():
            get_row(session, CaseRow, case_id)
        model = resolve_prediction_model(session, request)
        require_unblocked(model, request.override)
        resolve_prediction_cases(session, request, model)


def validate_pacs_store(site: TargetSite, request: StoreInPacs) -> None:
    """Require a configured PACS, and predictions that are neither outdated nor blocked."""
    validate_pacs_request(site, request)
    with site.db.read() as session:
        for prediction_id in request.predictions:
            require_pacs_eligible(get_row(session, Prediction, prediction_id), request.override)


def resolve_heal_steps(request: AdaptLabelFree, release: Release) -> list[HealStep]:
    """Return the requested HEAL steps. Raise `ConflictError` unless one of them can use a generator."""
    if request.method != "heal":
        return []
    if not release.manifest.generator:
        raise ConflictError(
            f"The release has no generator. {_FILTERS_ONLY_CAUSE} Use the default method, or ask the "
            "source's admin to run train-generator and publish the result."
        )
    if GENERATOR_STEPS.isdisjoint(request.heal_steps):
        raise ConflictError(
            f"`without` disables both steps that use the generator. {_FILTERS_ONLY_CAUSE} "
            "Keep selection or fusion."
        )
    if not has_heal_extra():
        raise ConflictError(f"The release's generator needs the optional extra `heal`. {INSTALL_HINT}")
    return request.heal_steps


def resolve_prediction_model(session: Session, request: Predict) -> ModelRow:
    """Return the requested model, or the active one of the cases' task. Reject a case of another task."""
    cases = [case for case_id in request.cases or () if (case := session.get(CaseRow, case_id))]
    model = resolve_model(session, request.model, request.task or (cases[0].task_id if cases else None))
    for case in cases:
        if case.task_id != model.task_id:
            require_task(session, case.id, case.task_id, model.task_id)
    return model


def resolve_prediction_cases(session: Session, request: Predict, model: ModelRow) -> pool.Pool:
    """Return the requested cases that `model` accepts, and the reasons for excluding the others."""
    cases_by_id = {case_id: session.get(CaseRow, case_id) for case_id in request.cases or ()}
    requested_cases = (
        [case for case in cases_by_id.values() if case]
        if request.cases
        else get_task_cases(session, model.task_id)
    )
    exclusion_reasons = {
        case: pool.get_case_exclusion_reason(case, model.release.manifest) for case in requested_cases
    }
    excluded_cases = [
        RejectedCase(name=case.name, cause=reason) for case, reason in exclusion_reasons.items() if reason
    ]
    excluded_cases += [
        RejectedCase(name=case_id, cause="The case was deleted after the job was submitted.")
        for case_id, case in cases_by_id.items()
        if case is None
    ]
    if all(exclusion_reasons.values()):
        detail = excluded_cases[0].cause if excluded_cases else "Import some first."
        raise ConflictError(f"There is no case to contour. {detail}")
    return pool.Pool([case for case, reason in exclusion_reasons.items() if not reason], excluded_cases)
