"""The base class of a site: one data directory and one database, shared by its API and its workers."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from tempfile import mkdtemp
from typing import ClassVar, Self

from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer
from prometheus_client import Metric
from sqlalchemy import inspect
from sqlalchemy.orm import Session

from shared.core.errors import InvalidInputError, SfadaError, UnavailableError
from shared.core.filesystem import path_exists_strict
from shared.imaging.model.contours import Contours
from shared.release.manifest import Acquisition
from shared.service.integrity import StoredFile
from shared.service.schemas.job_kinds import JobClasses
from shared.service.settings import Settings
from shared.service.storage import locks
from shared.service.storage.database import Database, DatabaseUnavailableError
from shared.service.storage.disk_reserve import borrow_reserve
from shared.service.storage.migrations import migrate_database
from shared.service.storage.tables import Annotation, CaseRow

KIND_FILE = "kind"
# Identifies a recent audit entry, so that an empty, stale or unrelated database can be detected.
WATERMARK_FILE = "last-swept-entry"


@contextmanager
def translate_database_outage() -> Iterator[None]:
    """Convert `DatabaseUnavailableError` to `UnavailableError`, for commands that do not retry."""
    try:
        yield
    except DatabaseUnavailableError as error:
        cause = str(error.orig).partition("\n")[0]
        raise UnavailableError(f"The database cannot be reached: {cause}") from None


class Site:
    """An open site, with its database migrated. Subclasses implement the source's and target's hooks."""

    kind: ClassVar[str]
    job_classes: ClassVar[JobClasses]
    migrations: ClassVar[Path]
    # True at the source, whose imported contours define the labels. A target's labels come from a release.
    imports_define_labels: ClassVar[bool]
    # Job kinds that tolerate the deletion of a case while they run.
    deletion_tolerant_job_kinds: ClassVar[tuple[str, ...]] = ()
    # "module:function" names. A worker of the transfer queue calls each with the site, at least every second.
    scheduled_tasks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.data = settings.data
        kind_path = self.data / KIND_FILE
        if not path_exists_strict(kind_path):
            raise InvalidInputError(f"{self.data} holds no site. Make one with `sfada {self.kind} init`.")
        if (stored_kind := kind_path.read_text()) != self.kind:
            raise InvalidInputError(f"{self.data} holds a {stored_kind} site, not a {self.kind} site.")
        self.db = Database(settings.database, partial(borrow_reserve, self.data))
        try:
            with translate_database_outage(), borrow_reserve(self.data):
                self._require_nonempty_database()
                migrate_database(self.db, self.migrations)
        except SfadaError:
            self.db.engine.dispose()
            raise
        DBOS.migrate(settings.database)
        self.temporary_directory.mkdir(exist_ok=True)

    def _require_nonempty_database(self) -> None:
        with self.db.read() as session:
            if (self.data / WATERMARK_FILE).exists() and not inspect(session.connection()).get_table_names():
                raise InvalidInputError(
                    f"{self.data} holds a site, but the database is empty. Check SFADA_DATABASE_URL."
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.db.engine.dispose()

    @cached_property
    def workflows(self) -> DBOSClient:
        return DBOSClient(
            system_database_url=self.settings.database,
            system_database_engine=self.db.engine,
            serializer=DBOSPortableJSONSerializer(),
        )

    @property
    def cache_directory(self) -> Path:
        return self.data / "cache"

    @property
    def temporary_directory(self) -> Path:
        return self.data / "tmp"

    @property
    def work_lock(self) -> Path:
        return self.data / "work.lock"

    @property
    def backup_lock(self) -> Path:
        return self.data / "backup.lock"

    def get_case_directory(self, case_id: str) -> Path:
        return self.data / "cases" / case_id

    def get_release_directory(self, release_id: str) -> Path:
        return self.data / "releases" / release_id

    def get_job_directory(self, job_id: str) -> Path:
        return self.data / "jobs" / job_id

    def hold_work_lock(self) -> AbstractContextManager[None]:
        """Return a context that prevents orphan cleanup. Hold it to write files outside a transaction."""
        return locks.shared_lock(self.work_lock)

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        """Yield a temporary directory inside the data directory, and delete it afterwards."""
        with self.hold_work_lock():
            directory = Path(mkdtemp(dir=self.temporary_directory))
            try:
                yield directory
            finally:
                shutil.rmtree(directory)

    # Hooks for the source and target sites.

    def run_maintenance(self) -> None:
        """Run the periodic tasks that are specific to this kind of site."""

    def iter_stored_files(self, session: Session) -> Iterator[StoredFile]:
        """Yield the files that rows of this kind of site's own tables reference."""
        return iter(())

    def get_expected_acquisition(self, session: Session, task_id: str) -> Acquisition | None:
        """Return the acquisition type that the task's models expect, or None if it is not yet known."""
        raise NotImplementedError

    def list_models_trained_on(self, session: Session, case_ids: set[str]) -> list[str]:
        """Return the IDs of the models or releases that were trained on any of `case_ids`."""
        raise NotImplementedError

    def list_spool_directories(self, session: Session) -> list[Path]:
        """Return the directories in spool/ that a row references."""
        return []

    def delete_spooled_data(self, session: Session, patient: str, cases: Sequence[CaseRow]) -> list[Path]:
        """Delete the spool's rows for `cases`, before those are deleted, and return the directories."""
        return []

    def import_audit_entries(self) -> None:
        """Add the entries that other processes have logged to files. Runs before the audit log is read."""

    def collect_metrics(self, session: Session) -> Iterator[Metric]:
        """Yield the Prometheus metrics that are specific to this kind of site."""
        return iter(())

    def record_returned_contours(
        self, actor: str, contours: Contours, case_id: str | None = None, task: str | None = None
    ) -> Annotation | None:
        """Store approved `contours` as a correction. Return None if they match no case with a prediction."""
        return None

    def on_annotation_added(self, session: Session, case: CaseRow) -> None:
        """Update dependent rows, in the transaction that adds an annotation to `case`."""

    @classmethod
    def on_restore(cls, data: Path) -> None:
        """Prepare the restored data directory `data`, before it can be opened as a site."""
