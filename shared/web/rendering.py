"""Template rendering, redirects and formatting filters. Autoescaping is on for every template."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from shared.service.api.authorisation import has_role
from shared.service.schemas.cases import Role
from shared.service.site import Site
from shared.web.task_selection import load_task_names

STATIC_DIRECTORY = Path(__file__).parent / "static"
VENDOR_LIBRARIES = {"htmx": "vendor/htmx.min.js", "NiiVue": "vendor/niivue.umd.js"}


@dataclass(frozen=True)
class MenuEntry:
    """A navigation link, shown to users with at least `role`."""

    title: str
    path: str
    role: Role = "viewer"


def create_template_environment(
    site_template_directory: Path, site: Site, menu: Sequence[MenuEntry]
) -> Environment:
    """Create the Jinja environment. Templates in `site_template_directory` override the shared ones."""
    environment = Environment(
        loader=FileSystemLoader([site_template_directory, Path(__file__).parent / "templates"]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_count": format_count,
        "format_duration": format_duration,
        "format_study_date": format_study_date,
    }
    environment.globals |= {
        "site_kind": site.kind,
        "job_titles": {kind: job_class.title for kind, job_class in site.job_classes.items()},
        "has_import_root": site.settings.import_root is not None,
        "has_pacs": site.settings.pacs_url is not None,
        "load_task_names": partial(load_task_names, site),
        "menu": menu,
        "missing_libraries": [
            name for name, path in VENDOR_LIBRARIES.items() if not (STATIC_DIRECTORY / path).exists()
        ],
    }
    return environment


def render_template(request: Request, template_name: str, status: int = 200, /, **context: Any) -> Response:
    """Render `template_name` with `context`, plus the variables `actor`, `has_role` and `path`."""
    actor = getattr(request.state, "actor", None)
    html = request.app.state.templates.get_template(template_name).render(
        actor=actor,
        has_role=lambda role: bool(actor and has_role(actor, role)),
        path=request.url.path,
        **context,
    )
    return HTMLResponse(html, status)


def is_htmx_request(request: Request) -> bool:
    return "hx-request" in request.headers


def redirect_to(request: Request, path: str) -> Response:
    """Return a redirect to `path`: an HX-Redirect header for htmx, or else a 303 response."""
    return (
        Response(headers={"HX-Redirect": path}) if is_htmx_request(request) else RedirectResponse(path, 303)
    )


def redirect_to_task(request: Request, path: str, task: str | None) -> Response:
    """Return a redirect to the page at `path`, for `task` if it is given."""
    return redirect_to(request, f"{path}?{urlencode({'task': task})}" if task else path)


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the singular or plural: "1 case", "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in seconds, minutes or hours, depending on its magnitude."""
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


def format_study_date(date: str | None) -> str:
    """Convert a DICOM date (YYYYMMDD) to ISO format. Return "not stated" if `date` is missing."""
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", date) if date else "not stated"
