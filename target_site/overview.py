"""The site's workflow status and the next step for its admin."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.service.cases.tasks import resolve_task_id
from shared.service.storage.database import count_rows, get_row
from shared.service.storage.tables import Annotation, CaseRow
from target_site.annotation import queue
from target_site.registry import models, pool
from target_site.schemas import ModelInfo, ReleaseInfo, SourceInfo
from target_site.site import TargetSite
from target_site.sources import connections
from target_site.tables import Activation, ModelRow, Release, Round, get_latest_release

Step = Literal["connect", "pull", "import", "select", "annotate", "adapt", "activate", "contour"]


@dataclass(frozen=True)
class Overview:
    """The state that the Overview page shows."""

    task_id: str
    sources: list[SourceInfo]
    release: ReleaseInfo | None
    has_withdrawn_release: bool
    case_count: int
    round_count: int
    backlog: queue.Backlog
    annotated_case_count: int
    has_changed_annotations: bool  # since `newest_model` read its training data
    newest_model: ModelInfo | None  # the latest one adapted from `release`, or else from any release
    was_newest_model_activated: bool
    active_model: ModelInfo | None

    @property
    def is_release_adapted(self) -> bool:
        """Whether the newest adapted model derives from the latest release."""
        return bool(self.newest_model and self.release and self.newest_model.release_id == self.release.id)

    @property
    def next_step(self) -> Step:
        """The first workflow step that is pending."""
        is_activation_pending = self.is_release_adapted and not self.was_newest_model_activated
        steps: list[tuple[Step, object]] = [
            ("connect", not self.sources),
            ("pull", not self.release),
            ("import", not self.case_count),
            ("activate", is_activation_pending and self.newest_model and not self.newest_model.objection),
            ("annotate", self.backlog.case_count),
            ("select", not self.annotated_case_count),
            ("adapt", self.has_changed_annotations or not self.is_release_adapted),
            ("activate", is_activation_pending or not self.active_model),
        ]
        return next((step for step, is_pending in steps if is_pending), "contour")


def build_overview(site: TargetSite, task: str | None = None) -> Overview:
    """Query the task's current workflow status."""
    with site.db.read() as session:
        task_id = resolve_task_id(session, task)
        release, active_model = (
            get_latest_release(session, task_id),
            models.get_active_model(session, task_id),
        )
        release_ids = select(Release.id).filter_by(task_id=task_id)
        case_ids = select(CaseRow.id).filter_by(task_id=task_id)
        adapted_models = (
            select(ModelRow).filter_by(kind="adapted").where(ModelRow.release_id.in_(release_ids))
        )
        adapted_models = adapted_models.order_by(ModelRow.created.desc())
        latest_release_models = adapted_models.filter_by(release_id=release.id if release else None)
        newest_model = session.scalar(latest_release_models) or session.scalar(adapted_models)
        return Overview(
            task_id=task_id,
            sources=[source.to_info() for source in connections.list_sources(site)],
            release=ReleaseInfo.model_validate(release) if release else None,
            has_withdrawn_release=count_rows(session, release_ids.where(Release.withdrawn)) > 0,
            case_count=count_rows(session, case_ids),
            round_count=count_rows(session, select(Round.id).where(Round.release_id.in_(release_ids))),
            backlog=queue.get_backlog(site, task_id),
            annotated_case_count=count_rows(
                session,
                select(Annotation.case_id)
                .where(Annotation.in_use, Annotation.case_id.in_(case_ids))
                .distinct(),
            ),
            has_changed_annotations=newest_model is not None
            and _has_changed_annotations(session, newest_model),
            newest_model=models.describe_model(session, newest_model) if newest_model else None,
            was_newest_model_activated=bool(
                newest_model and count_rows(session, select(Activation).filter_by(model_id=newest_model.id))
            ),
            active_model=models.describe_model(session, active_model) if active_model else None,
        )


def _has_changed_annotations(session: Session, model: ModelRow) -> bool:
    """Return whether the training annotation versions differ from those that `model` used."""
    holdout_patients = pool.get_holdout_patients(session, model.task_id)
    query = (
        select(Annotation.case_id, Annotation.version, Annotation.in_use)
        .join(CaseRow, CaseRow.id == Annotation.case_id)
        .where(
            CaseRow.task_id == model.task_id,
            CaseRow.patient.not_in(holdout_patients),
            CaseRow.commissioning_time.is_(None),
        )
    )
    current_versions = defaultdict[str, set[int]](set)
    for case_id, version, in_use in session.execute(query):
        current_versions[case_id] |= {version} if in_use else set()
    return any(
        versions != set(model.annotation_versions.get(case_id, []))
        and not pool.get_case_exclusion_reason(get_row(session, CaseRow, case_id), model.release.manifest)
        for case_id, versions in current_versions.items()
    )
