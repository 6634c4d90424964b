"""Pages for signing in, signing out and changing a password."""

import re
from typing import Annotated

from fastapi import Form, Query, Request, Response

from shared.core.base_models import Paging
from shared.core.errors import InvalidInputError
from shared.service.api.authorisation import (
    ANONYMOUS,
    VIEWER,
    ActorName,
    AnySite,
    get_client_address,
    get_cookie_name,
)
from shared.service.auth import accounts, sessions
from shared.web.rendering import redirect_to, render_template
from shared.web.routing import create_page_router

LOCAL_PATH_PATTERN = re.compile(r"(/[a-z0-9-]+)+")
FormText = Annotated[str, Form()]

router = create_page_router()


@router.get("/sign-in", openapi_extra=ANONYMOUS)
def show_sign_in_form(
    request: Request, site: AnySite, then: Annotated[str, Query(alias="next")] = "/"
) -> Response:
    has_no_accounts = not accounts.list_accounts(site, Paging(limit=1)).total
    return render_template(request, "sign_in.html", has_no_accounts=has_no_accounts, next_path=then)


@router.post("/sign-in", openapi_extra=ANONYMOUS)
def sign_in(
    request: Request, site: AnySite, name: FormText, password: FormText, then: FormText = "/"
) -> Response:
    secret = sessions.create_session(site, name, password, get_client_address(request))
    response = redirect_to(request, then if LOCAL_PATH_PATTERN.fullmatch(then) else "/")
    # Behind a TLS-terminating proxy, only the Origin header shows that the browser uses HTTPS.
    is_tls = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    response.set_cookie(get_cookie_name(request), secret, httponly=True, samesite="lax", secure=is_tls)
    return response


@router.post("/sign-out", openapi_extra=VIEWER)
def sign_out(request: Request, site: AnySite) -> Response:
    sessions.delete_session(site, request.cookies.get(get_cookie_name(request), ""))
    response = redirect_to(request, "/sign-in")
    response.delete_cookie(get_cookie_name(request))
    return response


@router.get("/password", openapi_extra=VIEWER)
def show_password_form(request: Request) -> Response:
    return render_template(request, "password.html", min_password_length=sessions.MIN_PASSWORD_LENGTH)


@router.post("/password", openapi_extra=VIEWER)
def change_password(
    request: Request, site: AnySite, actor: ActorName, old: FormText, new: FormText, again: FormText
) -> Response:
    if new != again:
        raise InvalidInputError("The two new passwords differ.")
    sessions.change_password(site, actor, old, new, get_client_address(request))
    return sign_in(request, site, actor, new)
