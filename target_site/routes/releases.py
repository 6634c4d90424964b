"""Routes for sources and their releases."""

from fastapi import UploadFile

from shared.core.base_models import Page
from shared.release.invitation import Invitation
from shared.service.api.authorisation import ADMIN, VIEWER, ActorName, create_api_router, require_role
from shared.service.api.routes.parameters import PagingQuery, TaskFilterQuery, TaskQuery
from shared.service.schemas.jobs import JobDetail
from target_site.routes.parameters import Target
from target_site.schemas import ReleaseInfo, SourceInfo
from target_site.sources import connections, releases

router = create_api_router("releases")


@router.put("/source", openapi_extra=ADMIN)
def connect_source(site: Target, actor: ActorName, invitation: Invitation) -> SourceInfo:
    """Add a source, or update the one with the same public key or URL. Other sources are unaffected."""
    return connections.connect_source(site, actor, invitation)


@router.get("/source", openapi_extra=VIEWER)
def get_source(site: Target) -> SourceInfo:
    """Return the most recently connected source."""
    return connections.get_source(site).to_info()


@router.get("/sources", openapi_extra=VIEWER)
def list_sources(site: Target, paging: PagingQuery) -> Page[SourceInfo]:
    """List the connected sources, most recent first."""
    items = [source.to_info() for source in connections.list_sources(site)]
    return paging.create_page(items[paging.offset : paging.offset + paging.limit], len(items))


@router.get("/releases", openapi_extra=VIEWER)
def list_releases(site: Target, filters: TaskFilterQuery) -> Page[ReleaseInfo]:
    """List the pulled releases, newest first."""
    return releases.list_releases(site, filters)


@router.post("/releases", status_code=202, openapi_extra=require_role("admin", upload=True))
def upload_release(site: Target, actor: ActorName, release: UploadFile, task: TaskQuery = None) -> JobDetail:
    """Import a release file at a site without network access to its source. It is validated like a pull."""
    return releases.receive_release_file(site, actor, release, task)
