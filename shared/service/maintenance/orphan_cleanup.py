"""Deleting the files that a crash has left without a database row.

Files are written only under the database's write lock or `Site.hold_work_lock`. While both locks are held, no
write is in progress, so a file without a row is an orphan regardless of its age.
"""

import logging
from contextlib import suppress
from datetime import timedelta
from glob import iglob
from pathlib import Path

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from shared.core.filesystem import PARTIAL_PREFIX, remove_directory, write_atomically
from shared.service.site import WATERMARK_FILE, Site
from shared.service.storage import locks
from shared.service.storage.database import DatabaseUnavailableError
from shared.service.storage.tables import AuditEntry, CaseRow, Job, get_utc_now

# A worker deletes a job's directory shortly after the job finishes.
JOB_DIRECTORY_GRACE_PERIOD = timedelta(hours=1)
MANAGED_DIRECTORIES = ("tmp", "jobs", "cases", "cache", "spool")
CANDIDATE_PATTERNS = (
    *(f"{parent}{PARTIAL_PREFIX}*" for parent in ("", "*/", "cases/*/", "releases/*/", "cache/*/")),
    *("spool/series-*", f"spool/*/{PARTIAL_PREFIX}*"),
    *("tmp/*", "jobs/job-*", "cases/case-*", "cache/case-*", "cache/*/partial-*", "cache/*/targets-*"),
)

log = logging.getLogger(__name__)


def delete_orphaned_files(site: Site) -> None:
    """Delete files that no row references. Do nothing while another holder has the work lock.

    If the database is older than the watermark, case directories without a row are kept.
    """
    # Unlike iglob, Path.glob raises if a directory is deleted during the scan.
    names = (name for pattern in CANDIDATE_PATTERNS for name in iglob(pattern, root_dir=site.data))  # noqa: PTH207
    candidates = {site.data / name for name in names}
    with site.db.write() as session, locks.try_exclusive_lock(site.work_lock) as is_idle:
        if not is_idle:
            return
        orphans = candidates - _get_referenced_paths(site, session)
        orphaned_cases = {path for path in orphans if path.match("cases/case-*") and path.exists()}
        retained_cases = set() if is_database_current(site, session) else orphaned_cases
        for path in orphans - retained_cases:
            if path.is_dir():
                remove_directory(path)
            else:
                path.unlink(missing_ok=True)
        if retained_cases:
            log.error(
                "The database is older than the data directory. Keeping %d cases that have no row",
                len(retained_cases),
            )
        else:
            write_watermark(site, session)


def write_watermark(site: Site, session: Session) -> None:
    """Write the newest audit entry's ID and time to the watermark file."""
    newest_entry = session.scalar(select(AuditEntry).order_by(AuditEntry.id.desc()).limit(1))
    if newest_entry is not None:
        write_atomically(site.data / WATERMARK_FILE, format_watermark(newest_entry).encode())


def advance_watermark(site: Site) -> None:
    """Update the watermark after a case is added, unless the database is already stale.

    Cleanup can then detect a database that predates the case, and keep the case's directory.
    """
    # The case is already committed, so an error here must not fail the import. The next cleanup retries.
    with suppress(OSError, DatabaseUnavailableError), site.db.write() as session:
        if is_database_current(site, session):
            write_watermark(site, session)


def is_database_current(site: Site, session: Session) -> bool:
    """Return whether the database contains the audit entry that the watermark identifies."""
    watermark_path = site.data / WATERMARK_FILE
    if not watermark_path.exists():
        return False
    watermark = watermark_path.read_text()
    entry = session.get(AuditEntry, int(watermark.split()[0]))
    return entry is not None and format_watermark(entry) == watermark


def format_watermark(entry: AuditEntry) -> str:
    """Return the watermark file's content for `entry`."""
    return f"{entry.id} {entry.time.isoformat()}"


def _get_referenced_paths(site: Site, session: Session) -> set[Path]:
    referenced_paths = set(site.list_spool_directories(session))
    for case_id in session.scalars(select(CaseRow.id)):
        referenced_paths |= {site.get_case_directory(case_id), site.cache_directory / case_id}
    is_recent = or_(Job.finished.is_(None), Job.finished > get_utc_now() - JOB_DIRECTORY_GRACE_PERIOD)
    for job in session.scalars(select(Job).where(is_recent)):
        referenced_paths.add(site.get_job_directory(job.id))
        # An uploaded release stays in the temporary directory until its job finishes.
        if job.finished is None and (release_id := job.request.get("release")):
            referenced_paths.add(site.temporary_directory / release_id)
    return referenced_paths
