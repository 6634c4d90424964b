"""Listing and confirmation of groups of cases that share an acquisition which mismatches the model's."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Page, Paging
from shared.release.manifest import Acquisition
from shared.service.cases import records
from shared.service.cases.acquisitions import count_acquisitions, describe_mismatch
from shared.service.cases.tasks import get_tasks
from shared.service.schemas.cases import CaseGroup
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow


def list_case_groups(site: Site, paging: Paging) -> Page[CaseGroup]:
    """Return one page of the groups that models exclude, largest first."""
    with site.db.read() as session:
        groups = [
            CaseGroup(
                task_id=task.id,
                acquisition=acquisition,
                mismatch=mismatch,
                case_count=len(ids),
                example_case_id=ids[0],
            )
            for task in get_tasks(session)
            if (expected := site.get_expected_acquisition(session, task.id))
            for acquisition, _ in count_acquisitions(
                session, ~CaseRow.confirmed & (CaseRow.task_id == task.id)
            )
            if (mismatch := describe_mismatch(acquisition, expected))
            and (ids := _get_unconfirmed_case_ids(session, task.id, acquisition))
        ]
    groups.sort(key=lambda group: (-group.case_count, group.example_case_id))
    return paging.create_page(groups[paging.offset : paging.offset + paging.limit], len(groups))


def confirm_case_groups(site: Site, actor: str, case_ids: Sequence[str]) -> None:
    """Confirm every case that has the same task and acquisition as one of `case_ids`."""
    with site.db.read() as session:
        cases = [get_row(session, CaseRow, case_id) for case_id in case_ids]
        acquisitions = [(case.task_id, Acquisition.model_validate(case)) for case in cases]
        groups = {
            (task_id, acquisition.model_dump_json()): acquisition for task_id, acquisition in acquisitions
        }
        member_ids = [
            case_id
            for (task_id, _), acquisition in groups.items()
            for case_id in _get_unconfirmed_case_ids(session, task_id, acquisition)
        ]
    records.confirm_cases(site, actor, member_ids)


def _get_unconfirmed_case_ids(session: Session, task_id: str, acquisition: Acquisition) -> Sequence[str]:
    return session.scalars(
        select(CaseRow.id)
        .filter_by(task_id=task_id, confirmed=False, **dict(acquisition))
        .order_by(CaseRow.name)
    ).all()
