"""Per-route authorisation and body size limits, which are checked before the request body is read."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute
from fastapi.security.utils import get_authorization_scheme_param
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import Receive, Scope, Send

from shared.core.errors import ForbiddenError, TooLargeError, UnauthenticatedError
from shared.imaging.model.limits import MAX_UPLOAD_BYTES
from shared.net.problems import PROBLEM_RESPONSES
from shared.service.api.inline_reads import run_read_query
from shared.service.api.memory_limits import acquire_slot, admit_upload
from shared.service.api.query_validation import get_query_parameters, reject_unknown_parameters
from shared.service.auth import sessions, tokens
from shared.service.schemas.cases import Actor, ImportOptions, Role, includes_role
from shared.service.schemas.jobs import ImportFromPacs
from shared.service.site import Site

MAX_BODY_BYTES = 8 * 2**20
ROLES: tuple[Role, ...] = get_args(Role)
_ADMIN_FIELDS = ("label", "contours", "contour_series", "commissioning", "override")


def require_role(role: Role, upload: bool = False) -> dict[str, Any]:
    """Return the `openapi_extra` from which `AuthorisedRoute` reads the minimum role and body size limit."""
    return {
        "x-role": role,
        "x-max-bytes": MAX_UPLOAD_BYTES if upload else MAX_BODY_BYTES,
        "security": [{"token": []}],
    }


VIEWER, ANNOTATOR, OPERATOR, ADMIN = (require_role(role) for role in ROLES)
ANONYMOUS = {"x-role": None, "x-max-bytes": 4096}  # only for sign-in, and for single-use handles


class AuthorisedRoute(APIRoute):
    """A route that enforces the role and the body size limit in its `openapi_extra`.

    FastAPI reads the body before it runs dependencies, so a dependency would spool an unauthenticated upload
    to disk.
    """

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        max_bytes = (self.openapi_extra or {})["x-max-bytes"]
        # The middleware would reject this header with plain text in place of a problem response.
        if int(Request(scope).headers.get("content-length", 0)) > max_bytes:
            raise _create_size_error(max_bytes)
        await RequestBodyLimitMiddleware(super().handle, max_bytes)(scope, receive, send)

    def authenticate_actor(self, request: Request) -> Actor:
        """Return the actor of a request to a route that has a role, or raise `UnauthenticatedError`."""
        return authenticate_request(request)

    def check_anonymous_request(self, request: Request) -> None:
        """Raise unless a request to a route that has no role may proceed."""
        _require_same_origin(request)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        rules = self.openapi_extra or {}
        role, max_bytes = rules["x-role"], rules["x-max-bytes"]
        query_parameters = get_query_parameters(self)

        async def handle_authorised_request(request: Request) -> Response:
            if role is None:
                self.check_anonymous_request(request)
            else:
                request.state.actor = actor = await run_read_query(
                    request.app.state.site, lambda: self.authenticate_actor(request)
                )
                check_role(actor, role)
            reject_unknown_parameters(request, query_parameters)
            receive = request.receive
            if max_bytes == MAX_UPLOAD_BYTES:
                receive = await admit_upload(
                    receive, "contour upload" if role == "annotator" else "image upload"
                )
            elif self.response_class is Response:  # a file download
                await acquire_slot("volume")
            try:
                return await handler(Request(request.scope, receive))
            except HTTPException as error:
                if error.status_code == TooLargeError.status:
                    raise _create_size_error(max_bytes) from None
                raise

        return handle_authorised_request


def authenticate_request(request: Request) -> Actor:
    """Return the actor of the bearer token or session cookie, or raise `UnauthenticatedError`."""
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() == "bearer":
        return tokens.authenticate_token(request.app.state.site, secret)
    if cookie := request.cookies.get(get_cookie_name(request)):
        _require_same_origin(request)
        return sessions.authenticate_session(request.app.state.site, cookie)
    raise UnauthenticatedError("Send a token, as `Authorization: Bearer TOKEN`.")


def has_role(actor: Actor, role: Role) -> bool:
    """Return whether `actor` has `role` or one that includes it."""
    return includes_role(actor.role, role)


def check_role(actor: Actor, role: Role, subject: str = "This") -> None:
    """Raise `ForbiddenError` unless `actor` has `role`. `subject` starts the message."""
    if not has_role(actor, role):
        raise ForbiddenError(f"{subject} needs the {role} role, and {actor.name} has the {actor.role} role.")


def authorise_request_body(request: Request, body: BaseModel, role: Role = "operator") -> None:
    """Require `role`, or the admin role if `body` adds training data or overrides a safeguard.

    For an operator's import, set `body.contours` to False, because the default records approved contours.
    """
    actor: Actor = request.state.actor
    check_role(actor, "admin" if request.app.state.site.imports_define_labels else role)
    for name, value in body:
        if value and name in _ADMIN_FIELDS:
            check_role(actor, "admin", f"The option `{name}`")
    if isinstance(body, ImportOptions | ImportFromPacs) and not has_role(actor, "admin"):
        body.contours = False


def get_cookie_name(request: Request) -> str:
    """Return the session cookie's name. It includes the site kind, because cookies ignore ports."""
    return f"sfada_{request.app.state.site.kind}"


def get_client_address(request: Request) -> str:
    """Return the IP address against which failed sign-in attempts are counted."""
    return request.client.host if request.client else "unknown"


def _require_same_origin(request: Request) -> None:
    """Reject cross-site request forgery, using the `Sec-Fetch-Site` or `Origin` header."""
    if request.method == "GET":
        return
    if fetch_site := request.headers.get("sec-fetch-site"):
        is_same_origin = fetch_site == "same-origin"
    else:
        is_same_origin = request.headers.get("origin", "").partition("://")[2] == request.url.netloc
    if not is_same_origin:
        raise ForbiddenError("The request did not come from one of this site's pages.")


def create_api_router(tag: str) -> APIRouter:
    """Create a `/v1` router of `AuthorisedRoute`s with the OpenAPI `tag`."""
    return APIRouter(prefix="/v1", tags=[tag], route_class=AuthorisedRoute, responses=PROBLEM_RESPONSES)


def _create_size_error(max_bytes: int) -> TooLargeError:
    limit = f"{max_bytes // 2**20} MiB" if max_bytes >= 2**20 else f"{max_bytes} bytes"
    return TooLargeError(f"The request is larger than this route's limit of {limit}.")


async def get_current_site(request: Request) -> Site:
    site: Site = request.app.state.site
    return site


async def _get_actor_name(request: Request) -> str:
    actor: Actor = request.state.actor
    return actor.name


AnySite = Annotated[Site, Depends(get_current_site)]
ActorName = Annotated[str, Depends(_get_actor_name)]
