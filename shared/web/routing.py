"""Routers for pages. They use the API's authorisation, and render errors as HTML."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError

from shared.core.errors import (
    InvalidInputError,
    NotFoundError,
    SfadaError,
    UnauthenticatedError,
    format_validation_errors,
)
from shared.service.api.authorisation import AuthorisedRoute
from shared.service.schemas.cases import TaskReference
from shared.web.rendering import is_htmx_request, redirect_to, render_template

PAGE_NOT_FOUND_MESSAGE = "There is no page at this address."


class PageRoute(AuthorisedRoute):
    """A route that redirects unauthenticated requests to the sign-in page and renders errors as HTML."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        authorised_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                return await authorised_handler(request)
            except UnauthenticatedError:
                is_page = request.method == "GET" and not is_htmx_request(request)
                return redirect_to(
                    request, "/sign-in?" + urlencode({"next": request.url.path if is_page else "/"})
                )
            except (RequestValidationError, ValidationError) as error:
                if any(detail["loc"][:1] == ("path",) for detail in error.errors()):
                    return _render_error(request, NotFoundError(PAGE_NOT_FOUND_MESSAGE))
                return _render_error(request, InvalidInputError(format_validation_errors(error.errors())))
            except SfadaError as error:
                return _render_error(request, error)

        return handle_request


def create_page_router() -> APIRouter:
    """Create a router for HTML pages, which is excluded from the OpenAPI schema."""
    return APIRouter(route_class=PageRoute, include_in_schema=False)


def create_data_router() -> APIRouter:
    """Create a router for requests from page scripts, whose errors are problem documents."""
    return APIRouter(route_class=AuthorisedRoute, include_in_schema=False)


def _render_error(request: Request, error: SfadaError) -> Response:
    if is_htmx_request(request):  # pages.js displays the problem's detail, and the form keeps its input
        raise error
    return render_template(request, "error.html", error.status, message=str(error))


async def _parse_form_fields(request: Request) -> dict[str, Any]:
    form = await request.form()
    non_blank_fields = {name: value for name, value in form.items() if getattr(value, "filename", value)}
    return {
        name.removesuffix("[]"): form.getlist(name) if name.endswith("[]") else value
        for name, value in non_blank_fields.items()
    }


# The non-blank form fields, to be validated by a request schema. A field named `name[]` becomes a list.
FormFields = Annotated[dict[str, Any], Depends(_parse_form_fields)]
FormTask = Annotated[TaskReference, Form()]
