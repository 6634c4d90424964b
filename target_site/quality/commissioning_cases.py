"""Listing and changing of the commissioning set's members."""

from collections.abc import Callable, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from shared.core.base_models import Page
from shared.service.cases.annotations import get_reviewed_slices
from shared.service.cases.tasks import resolve_task_id
from shared.service.imports.commissioning import set_membership
from shared.service.schemas.cases import TaskFilter
from shared.service.storage.database import fetch_page, get_row
from shared.service.storage.tables import CaseRow
from target_site.quality.schemas import CommissioningCase
from target_site.registry.commissioning import find_trained_models, select_commissioning_cases
from target_site.site import TargetSite
from target_site.tables import ModelRow


def list_cases(site: TargetSite, filters: TaskFilter) -> Page[CommissioningCase]:
    """Return one page of the commissioning cases, ordered by name."""
    with site.db.read() as session:
        query = select_commissioning_cases(filters.task and resolve_task_id(session, filters.task))
        return fetch_page(session, query, filters, _create_case_describer(session))


def add_patients(site: TargetSite, actor: str, case_ids: Sequence[str]) -> list[CommissioningCase]:
    """Add the patients of `case_ids` to their tasks' commissioning sets, and describe those cases."""
    with site.db.write() as session:
        cases = [get_row(session, CaseRow, case_id) for case_id in dict.fromkeys(case_ids)]
        for case in cases:
            set_membership(session, actor, case, is_member=True)
        return list(map(_create_case_describer(session), cases))


def remove_patients(site: TargetSite, actor: str, case_ids: Sequence[str]) -> None:
    """Remove the patients of `case_ids` from their tasks' commissioning sets, so that they may train."""
    with site.db.write() as session:
        for case_id in case_ids:
            set_membership(session, actor, get_row(session, CaseRow, case_id), is_member=False)


def _create_case_describer(session: Session) -> Callable[[CaseRow], CommissioningCase]:
    models = session.scalars(select(ModelRow).options(undefer(ModelRow.annotation_versions))).all()
    trained_models = find_trained_models(session, models)
    return lambda case: CommissioningCase(
        id=case.id,
        name=case.name,
        patient=case.patient,
        task_id=case.task_id,
        slices=case.grid.slice_count,
        reviewed_slices=len(get_reviewed_slices(case)),
        trained_model_ids=trained_models.get((case.task_id, case.patient), []),
    )
