"""The publisher application, which serves releases to invited partners and logs each download."""

import hmac
import os
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Annotated, Any

import safetensors.numpy
from fastapi import APIRouter, Depends, FastAPI, Query, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from shared.core.base_models import Page, Paging
from shared.core.errors import GoneError, NotFoundError, UnauthenticatedError, UnavailableError
from shared.core.identifiers import hash_secret
from shared.core.logging_config import configure_logging
from shared.net.problems import PROBLEM_RESPONSES, register_problem_handlers
from shared.net.transport import serve_app, validate_bind_address
from shared.release.manifest import (
    FILE_NAMES,
    MANIFEST,
    OPTIONAL_FILE_NAMES,
    REFERENCES,
    Manifest,
    ReleaseListing,
)
from source_site.publisher import outbox
from source_site.publisher.settings import PublisherSettings

Bearer = Annotated[
    HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False, scheme_name="token"))
]

TOKEN_REJECTED_MESSAGE = "The token is unknown, expired or revoked. Ask the source for a new invitation."


def _authenticate_partner(
    credentials: Bearer, partners: list[outbox.PartnerCredential]
) -> outbox.PartnerCredential:
    digest = hash_secret(credentials.credentials if credentials else "")
    for partner in partners:
        if hmac.compare_digest(partner.secret_hash, digest):
            return partner
    raise UnauthenticatedError(TOKEN_REJECTED_MESSAGE)


def create_app(settings: PublisherSettings) -> FastAPI:
    """Create the publisher's application, which has no access to the database or the cases."""
    app = FastAPI(title="sfada publisher", version=version("sfada"), openapi_url=None)
    register_problem_handlers(app)

    def read_index() -> outbox.Index:
        # Not cached, so that a revocation or withdrawal takes effect immediately.
        path = settings.outbox / outbox.INDEX_FILE
        index = outbox.Index.model_validate_json(path.read_bytes()) if path.exists() else outbox.CLOSED_INDEX
        if index.closed:
            raise UnavailableError("The publisher is closed until the source's admin opens it again.")
        return index

    def authenticate_active_partner(credentials: Bearer) -> str:
        partner = _authenticate_partner(credentials, read_index().partners)
        if partner.expires <= datetime.now(UTC):
            raise UnauthenticatedError(TOKEN_REJECTED_MESSAGE)
        return partner.partner_id

    def read_release_file(partner_id: str, release_id: str, name: str) -> bytes:
        """Return the file `name` of a published release, after appending to the download log."""
        listing = next((listing for listing in read_index().releases if listing.id == release_id), None)
        if listing is None or name not in (*FILE_NAMES, *OPTIONAL_FILE_NAMES):
            raise NotFoundError("There is no such release or file.")
        if listing.withdrawn:
            raise GoneError(f"The source has withdrawn {listing.id}.")
        file = outbox.get_release_directory(settings.outbox, listing.id) / name
        if not file.exists():
            raise NotFoundError("There is no such release or file.")
        content = file.read_bytes()
        entry = outbox.DownloadLogEntry(
            time=datetime.now(UTC), partner_id=partner_id, release_id=listing.id, file=name
        )
        with settings.download_log.open("ab", buffering=0) as log:
            # The leading newline separates this entry from one that a full disk truncated.
            log.write(b"\n" + entry.model_dump_json().encode() + b"\n")
            os.fsync(log.fileno())
        return content

    router = APIRouter(
        prefix="/v1", dependencies=[Depends(authenticate_active_partner)], responses=PROBLEM_RESPONSES
    )

    @app.get("/v1/health")
    def get_health() -> dict[str, str]:
        return {"status": "ok", "site": "publisher"}

    @app.get("/v1/withdrawals", responses=PROBLEM_RESPONSES)
    def list_withdrawals(credentials: Bearer, paging: Annotated[Paging, Query()]) -> Page[ReleaseListing]:
        """List withdrawn releases. Also accept revoked and expired tokens, whose holders may use one."""
        index = read_index()
        _authenticate_partner(credentials, [*index.partners, *index.revoked_partners])
        listings = [listing for listing in index.releases if listing.withdrawn]
        return paging.create_page(listings[paging.offset : paging.offset + paging.limit], len(listings))

    @router.get("/openapi.json")
    def get_openapi_schema() -> dict[str, Any]:
        return app.openapi()

    @router.get("/releases")
    def list_releases(paging: Annotated[Paging, Query()]) -> Page[ReleaseListing]:
        listings = read_index().releases
        return paging.create_page(listings[paging.offset : paging.offset + paging.limit], len(listings))

    @router.get("/releases/{release_id}", response_model=Manifest)
    def get_release(
        partner_id: Annotated[str, Depends(authenticate_active_partner)], release_id: str
    ) -> Response:
        return Response(read_release_file(partner_id, release_id, MANIFEST), media_type="application/json")

    @router.get("/releases/{release_id}/files/{name}", response_class=Response)
    def get_file(
        partner_id: Annotated[str, Depends(authenticate_active_partner)], release_id: str, name: str
    ) -> Response:
        return Response(
            read_release_file(partner_id, release_id, name), media_type="application/octet-stream"
        )

    @router.get("/releases/{release_id}/references")
    def get_references(
        partner_id: Annotated[str, Depends(authenticate_active_partner)], release_id: str
    ) -> dict[str, list[list[float]]]:
        arrays = safetensors.numpy.load(read_release_file(partner_id, release_id, REFERENCES))
        return {projection: vectors.tolist() for projection, vectors in arrays.items()}

    app.include_router(router)
    return app


def serve_publisher(settings: PublisherSettings) -> None:
    """Run the publisher's HTTP server until the process is stopped."""
    configure_logging("publisher", settings)
    certificate = settings.publisher_certificate if settings.publisher_certificate.exists() else None
    validate_bind_address(settings.publisher_host, certificate is not None, settings.behind_proxy)
    serve_app(
        create_app(settings),
        settings.publisher_host,
        settings.publisher_port,
        certificate,
        behind_proxy=settings.behind_proxy,
    )
