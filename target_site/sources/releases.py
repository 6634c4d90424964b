"""Lookup, listing and upload of pulled releases."""

from pathlib import Path

from fastapi import UploadFile
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Page
from shared.core.errors import ConflictError, InvalidInputError, SfadaError
from shared.imaging.model.labels import Label
from shared.release.bundle import Bundle, read_bundle_archive
from shared.service.cases.labels import add_site_aliases
from shared.service.cases.tasks import match_task, require_task, resolve_task_id
from shared.service.imports.uploads import save_temporary_upload
from shared.service.jobs import lifecycle
from shared.service.schemas.cases import TaskFilter
from shared.service.schemas.jobs import JobDetail
from shared.service.site import Site
from shared.service.storage.database import fetch_page, get_row
from target_site.schemas import PullFile, ReleaseInfo
from target_site.sources.connections import Source, require_sources
from target_site.tables import Release, get_latest_release


def resolve_release(session: Session, release_id: str | None, task: str | None) -> Release:
    """Return the release `release_id`, or by default the latest of `task`. Reject a withdrawn one."""
    release = (
        get_row(session, Release, release_id)
        if release_id
        else get_latest_release(session, resolve_task_id(session, task))
    )
    if release is None:
        raise ConflictError("This site holds no release that the source still offers. Pull one first.")
    require_task(session, release.id, release.task_id, task)
    if release.withdrawn:
        raise ConflictError(f"The source has withdrawn {release.id}. Pull another.")
    return release


def get_release_labels(session: Session, release: Release) -> list[Label]:
    """Return the release's labels in class order, with the site's aliases added."""
    return add_site_aliases(session, release.task_id, release.manifest.labels)


def list_releases(site: Site, filters: TaskFilter) -> Page[ReleaseInfo]:
    """Return one page of the pulled releases, newest first."""
    with site.db.read() as session:
        query = select(Release).where(match_task(session, Release.task_id, filters.task))
        return fetch_page(
            session, query.order_by(Release.created.desc()), filters, ReleaseInfo.model_validate
        )


def get_upload_directory(site: Site, release_id: str) -> Path:
    """Return the temporary directory that holds an uploaded release until its job runs."""
    return site.temporary_directory / release_id


def receive_release_file(site: Site, actor: str, upload: UploadFile, task: str | None = None) -> JobDetail:
    """Verify an uploaded release's signature, and submit the job that validates and registers it."""
    sources = require_sources(site)
    with save_temporary_upload(site, upload) as path:
        source, bundle = _read_signed_archive(path, sources)
    with site.db.write() as session:
        task_id = resolve_task_id(session, task) if task else None
        bundle.save(get_upload_directory(site, bundle.manifest.id))
        return lifecycle.submit_job(
            site, session, actor, PullFile(release=bundle.manifest.id, source=source.id, task=task_id)
        )


def _read_signed_archive(path: Path, sources: list[Source]) -> tuple[Source, Bundle]:
    """Return the source whose key verifies the archive, and the archive's content."""
    error_messages = []
    for source in sources:
        try:
            return source, read_bundle_archive(path, source.invitation.public_key)
        except SfadaError as error:
            error_messages.append(str(error))
    raise InvalidInputError(" ".join(dict.fromkeys(error_messages)))
