"""The routes that MONAI Label's client calls. It follows no redirect, so the trailing slashes matter."""

import json
import secrets
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Form, Request, Response, UploadFile
from fastapi.security.utils import get_authorization_scheme_param

from shared.core.errors import NotFoundError, UnauthenticatedError
from shared.service.api.authorisation import (
    ANNOTATOR,
    ANONYMOUS,
    VIEWER,
    ActorName,
    AuthorisedRoute,
    get_client_address,
    require_role,
)
from shared.service.api.memory_limits import VOLUME_SLOT
from shared.service.auth import sessions, tokens
from shared.service.schemas.cases import Actor
from target_site.monai_label import inference, messages, samples
from target_site.monai_label.handles import HandleStore, parse_item_id
from target_site.monai_label.inference import LabelFile
from target_site.monai_label.item_session import ItemSession
from target_site.monai_label.submission import submit_label_file
from target_site.prompting.expiring_cache import ExpiringCache
from target_site.routes.parameters import Target

MAX_ITEM_SESSIONS = 200
FormText = Annotated[str, Form()]


class PluginRoute(AuthorisedRoute):
    """A route that takes a login session's secret or an API token as a bearer token, and ignores cookies."""

    def authenticate_actor(self, request: Request) -> Actor:
        _, secret = get_authorization_scheme_param(request.headers.get("authorization"))
        with suppress(UnauthenticatedError):
            return tokens.authenticate_token(request.app.state.site, secret)
        return sessions.authenticate_session(request.app.state.site, secret)

    def check_anonymous_request(self, request: Request) -> None:
        """Accept any origin. Without cookies, a cross-site request has no authority and sets none."""


class PluginState:
    """The API process's memory of plugin sessions. Losing it loses no contour."""

    def __init__(self) -> None:
        self.handles = HandleStore()
        self.item_sessions = ExpiringCache[tuple[str, str], ItemSession](
            MAX_ITEM_SESSIONS, sessions.SESSION_LIFETIME.total_seconds()
        )


async def _get_plugin_state(request: Request) -> PluginState:
    state: PluginState = request.app.state.monai_label
    return state


State = Annotated[PluginState, Depends(_get_plugin_state)]

router = APIRouter(prefix="/monai-label", route_class=PluginRoute, include_in_schema=False)


@router.get("/auth/", openapi_extra=ANONYMOUS)
def get_authentication_settings() -> dict[str, bool]:
    return {"enabled": True}


@router.post("/auth/token", openapi_extra=ANONYMOUS)
def sign_in(request: Request, site: Target, username: FormText, password: FormText) -> dict[str, str]:
    secret = sessions.create_session(site, username, password, get_client_address(request))
    return {"access_token": secret, "token_type": "Bearer"}


@router.get("/auth/token/valid", openapi_extra=VIEWER)
def validate_token(actor: ActorName) -> dict[str, str]:
    return {"username": actor}


@router.get("/info/", openapi_extra=VIEWER)
def describe_server(site: Target) -> dict[str, Any]:
    return samples.describe_server(site)


@router.post("/activelearning/{strategy:path}", openapi_extra=ANNOTATOR)
def claim_sample(site: Target, actor: ActorName, state: State, strategy: str) -> dict[str, str]:
    return samples.claim_sample(site, actor, state.handles, strategy)


@router.get("/datastore/", openapi_extra=VIEWER)
def describe_datastore(site: Target, output: str = "") -> dict[str, Any]:
    """List no objects, so that the plugin loads no separate label. The draft includes earlier annotations."""
    return {**samples.count_samples(site), "objects": {}}


@router.get("/datastore/image", response_class=Response, openapi_extra=ANONYMOUS)
def download_image(site: Target, state: State, image: str = "") -> Response:
    """Return an image. The handle in `image` is the only credential that the plugin sends."""
    return samples.export_sample_image(site, state.handles, image).to_response()


@router.post("/infer/{model}", dependencies=[VOLUME_SLOT], openapi_extra=ANNOTATOR)
def run_model(
    site: Target, actor: ActorName, state: State, model: str, image: str, params: FormText = "{}"
) -> Response:
    if model not in messages.describe_models([]):
        raise NotFoundError(f"The model must be one of: {', '.join(messages.describe_models([]))}.")
    view = inference.open_item(site, actor, parse_item_id(image))
    item_session = state.item_sessions.get_or_create((actor, view.id), ItemSession)
    if model != messages.CLICK_MODEL:
        item_session.set_base_version(view.requested_slices, len(view.case.annotations))
        return _create_multipart_response(view.case.id, inference.export_draft(site, actor, view))
    parameters = messages.parse_parameters(messages.ClickParameters, params)
    label_file = inference.apply_points(site, view, parameters, item_session)
    return _create_multipart_response(view.case.id, label_file)


@router.put("/datastore/label", openapi_extra=require_role("annotator", upload=True))
def submit_label(
    site: Target,
    actor: ActorName,
    state: State,
    image: str,
    label: UploadFile,
    params: FormText = "{}",
    tag: Literal["final"] = "final",
) -> dict[str, Any]:
    parameters = messages.parse_parameters(messages.SubmissionParameters, params)
    view = inference.open_item(site, actor, parse_item_id(image))
    item_session = state.item_sessions.get_or_create((actor, view.id), ItemSession)
    return submit_label_file(site, actor, view, label, parameters, item_session)


def _create_multipart_response(case_id: str, label_file: LabelFile) -> Response:
    """Return the parts `params` and `image`. The client parses its raw socket, so it cannot be chunked."""
    boundary = secrets.token_hex(16)
    parameters = json.dumps({"label_names": label_file.label_names})
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="params"\r\n'
        f"Content-Type: application/json\r\n\r\n{parameters}\r\n"
        f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="{case_id}-label.nrrd"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    )
    body = head.encode() + label_file.content + f"\r\n--{boundary}--\r\n".encode()
    return Response(body, media_type=f"multipart/form-data; boundary={boundary}")
