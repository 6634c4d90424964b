"""Registration of the page routers, static files and security headers on a site's application."""

from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, FastAPI
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shared.service.api.memory_limits import VOLUME_SLOT
from shared.web.error_pages import install_error_pages
from shared.web.pages import access, api_reference, cases, jobs, labels, sign_in, viewer
from shared.web.rendering import STATIC_DIRECTORY, MenuEntry, create_template_environment

SECURITY_HEADERS = {
    # NiiVue embeds its font as a data: URL.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
ADMIN_MENU = (
    MenuEntry("Labels", "/labels", "admin"),
    MenuEntry("Jobs", "/jobs", "admin"),
    MenuEntry("Accounts", "/accounts", "admin"),
    MenuEntry("Audit", "/audit", "admin"),
    MenuEntry("API", "/api", "admin"),
)


def add_pages(
    app: FastAPI, routers: Sequence[APIRouter], template_directory: Path, menu: Sequence[MenuEntry]
) -> FastAPI:
    """Add the site's and the shared pages to `app`. The site's routers and templates take precedence."""
    app.state.templates = create_template_environment(
        template_directory, app.state.site, [*menu, *ADMIN_MENU]
    )
    for router in (
        *routers,
        sign_in.router,
        access.router,
        cases.router,
        jobs.router,
        labels.router,
        api_reference.router,
    ):
        app.include_router(router)
    app.include_router(viewer.router, dependencies=[VOLUME_SLOT])
    app.include_router(viewer.data_router, dependencies=[VOLUME_SLOT])
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    install_error_pages(app)
    app.add_middleware(SecurityHeadersMiddleware)
    return app


class SecurityHeadersMiddleware:
    """Adds `SECURITY_HEADERS` to each response, and disables caching of everything except static files."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update({**SECURITY_HEADERS, "Cache-Control": cache_control})
            await send(message)

        await self.app(scope, receive, send_with_headers)
