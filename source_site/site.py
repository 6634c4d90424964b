"""The source site's settings and data directory."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field
from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from shared.core.filesystem import write_atomically
from shared.net.transport import validate_secure_url
from shared.release.manifest import Acquisition
from shared.release.signing import derive_public_key
from shared.service.cases.acquisitions import count_acquisitions, find_majority_acquisition
from shared.service.integrity import StoredFile
from shared.service.settings import Settings
from shared.service.site import Site
from shared.service.storage.tables import Annotation, CaseRow
from source_site.download_log import import_download_log
from source_site.publisher.settings import PublisherSettings
from source_site.schemas import JOB_CLASSES
from source_site.stored_files import copy_published_releases, iter_source_files
from source_site.tables import Release


class SourceSettings(Settings, PublisherSettings):
    port: int = Field(8000, ge=1, le=65535)
    publisher_url: Annotated[str, AfterValidator(validate_secure_url)] | None = None

    @property
    def partners_url(self) -> str:
        return self.publisher_url or f"http://127.0.0.1:{self.publisher_port}"


class SourceSite(Site):
    kind = "source"
    job_classes = JOB_CLASSES
    migrations = Path(__file__).parent / "migrations"
    imports_define_labels = True
    settings: SourceSettings

    @property
    def signing_key_file(self) -> Path:
        return self.data / "signing.key"

    @property
    def public_key(self) -> str:
        return derive_public_key(self.signing_key_file.read_bytes())

    @staticmethod
    def get_closed_marker_path(data: Path) -> Path:
        """Return the path of the marker file that closes the publisher after a restore."""
        return data / "closed-after-restore"

    @property
    def is_closed(self) -> bool:
        """Whether a restore has suspended serving and exporting releases."""
        return self.get_closed_marker_path(self.data).exists()

    def iter_stored_files(self, session: Session) -> Iterator[StoredFile]:
        yield from iter_source_files(self, session)

    def get_expected_acquisition(self, session: Session, task_id: str) -> Acquisition | None:
        """Return the majority acquisition of the annotated cases."""
        return find_majority_acquisition(
            count_acquisitions(session, CaseRow.id.in_(select(Annotation.case_id)))
        )

    def list_models_trained_on(self, session: Session, case_ids: set[str]) -> list[str]:
        releases = session.scalars(select(Release).options(undefer(Release.annotation_versions)))
        return [release.id for release in releases if not case_ids.isdisjoint(release.annotation_versions)]

    def run_maintenance(self) -> None:
        self.import_audit_entries()
        if not self.is_closed:
            with self.db.write() as session:
                copy_published_releases(self, session)

    def import_audit_entries(self) -> None:
        import_download_log(self.db, self.settings.download_log)

    @classmethod
    def on_restore(cls, data: Path) -> None:
        """Close the publisher, since the backup may predate a revocation or a withdrawal."""
        write_atomically(cls.get_closed_marker_path(data), b"")
        (data / "downloads").mkdir(exist_ok=True)
