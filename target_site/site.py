"""The target site's settings, file paths and lifecycle hooks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from prometheus_client import Metric
from pydantic import Field
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from shared.imaging.model.contours import Contours
from shared.release.manifest import WEIGHTS, Acquisition
from shared.service.cases import annotations
from shared.service.integrity import StoredFile
from shared.service.site import Site
from shared.service.storage.tables import Annotation, CaseRow, get_utc_now
from target_site.flag_metrics import collect_flag_metrics
from target_site.planning.corrections import record_correction
from target_site.planning.trend import collect_agreement_metrics
from target_site.schemas import JOB_CLASSES
from target_site.sources import publisher_client
from target_site.spool import storage as spool
from target_site.spool.metrics import collect_routing_metrics
from target_site.spool.settings import DicomSettings
from target_site.stored_files import iter_target_files
from target_site.tables import ModelRow, QueueItem, get_latest_release


class TargetSettings(DicomSettings):
    """Settings of a target site."""

    port: int = Field(8100, ge=1, le=65535)
    claim_minutes: float = Field(60, gt=0)


class TargetSite(Site):
    """A site that pulls releases and adapts them to its own cases."""

    kind = "target"
    job_classes = JOB_CLASSES
    migrations = Path(__file__).parent / "migrations"
    imports_define_labels = False
    deletion_tolerant_job_kinds = ("draft", "draft-item")
    scheduled_tasks = (
        "target_site.routing.scheduler:schedule_runs",
        "target_site.routing.senders:start_senders",
    )
    settings: TargetSettings

    def get_weights_path(self, model: ModelRow) -> Path:
        """Return the path of the model's weights. A source model's are in its release directory."""
        if model.kind == "source":
            return self.get_release_directory(model.release_id) / WEIGHTS
        return self.data / "models" / f"{model.id}.safetensors"

    def get_contour_path(self, case_id: str, owner_id: str) -> Path:
        """Return the path of the mask file of the queue item or prediction `owner_id`."""
        return self.get_case_directory(case_id) / f"{owner_id}.npz"

    def get_draft_model_path(self, round_id: str) -> Path:
        """Return the path of the optional file with the weights that the round recalibrated."""
        return self.data / "models" / f"{round_id}.safetensors"

    def iter_stored_files(self, session: Session) -> Iterator[StoredFile]:
        yield from iter_target_files(self, session)
        yield from spool.iter_routing_files(self, session)

    def list_spool_directories(self, session: Session) -> list[Path]:
        return spool.list_series_directories(self, session)

    def delete_spooled_data(self, session: Session, patient: str, cases: Sequence[CaseRow]) -> list[Path]:
        return spool.delete_patient_series(self, session, patient, cases)

    def get_expected_acquisition(self, session: Session, task_id: str) -> Acquisition | None:
        release = get_latest_release(session, task_id)
        return release.manifest.acquisition if release else None

    def list_models_trained_on(self, session: Session, case_ids: set[str]) -> list[str]:
        models = session.scalars(select(ModelRow).options(undefer(ModelRow.annotation_versions)))
        return [model.id for model in models if not case_ids.isdisjoint(model.annotation_versions)]

    def collect_metrics(self, session: Session) -> Iterator[Metric]:
        yield from collect_agreement_metrics(session)
        yield from collect_flag_metrics(session)
        yield from collect_routing_metrics(session)

    def record_returned_contours(
        self, actor: str, contours: Contours, case_id: str | None = None, task: str | None = None
    ) -> Annotation | None:
        return record_correction(self, actor, contours, case_id, task)

    def on_annotation_added(self, session: Session, case: CaseRow) -> None:
        """Close the case's unclaimed items whose requested slices are all reviewed."""
        reviewed = annotations.get_reviewed_slices(case)
        for item in session.scalars(select(QueueItem).filter_by(case_id=case.id, state="open")):
            if item.claimed_by is None and reviewed.issuperset(item.slices):
                item.state, item.closed = "done", get_utc_now()

    def run_maintenance(self) -> None:
        spool.delete_expired_series(self)
        publisher_client.poll_withdrawals(self)
