"""The target site's web application."""

from pathlib import Path

from fastapi import FastAPI

from shared.service.api import app
from shared.web.app import add_pages
from shared.web.pages import editor as shared_editor
from shared.web.rendering import MenuEntry
from target_site.annotation.editor import create_editor
from target_site.monai_label import routes as monai_label
from target_site.pages import commissioning as commissioning_pages
from target_site.pages import deletion as deletion_pages
from target_site.pages import editor, overview, worklist
from target_site.pages import models as model_pages
from target_site.pages import routing as routing_pages
from target_site.pages import tasks as task_pages
from target_site.pages import trend as trend_pages
from target_site.routes import (
    commissioning,
    deletion,
    effort,
    models,
    prompts,
    queue,
    releases,
    routing,
    tasks,
    trend,
)
from target_site.site import TargetSite

TEMPLATES = Path(__file__).parent / "pages" / "templates"
MENU = (
    MenuEntry("Overview", "/", "admin"),
    MenuEntry("Worklist", "/worklist"),
    MenuEntry("Cases", "/cases"),
    MenuEntry("Predictions", "/predictions"),
    MenuEntry("Routing", "/routing"),
    MenuEntry("Models", "/models"),
    MenuEntry("Trend", "/trend"),
    MenuEntry("Tasks", "/tasks", "admin"),
    MenuEntry("Commissioning", "/commissioning"),
    MenuEntry("Selection", "/rounds", "admin"),
    MenuEntry("Effort", "/effort", "admin"),
)


def create_app(site: TargetSite) -> FastAPI:
    """Create the application with the target site's API routes and pages."""
    api = app.create_app(
        site,
        [
            tasks.router,
            releases.router,
            queue.router,
            prompts.router,
            monai_label.router,
            effort.router,
            trend.router,
            models.router,
            commissioning.router,
            deletion.router,
            routing.router,
        ],
    )
    pages = [
        overview.router,
        task_pages.router,
        worklist.router,
        editor.router,
        shared_editor.data_router,
        model_pages.router,
        trend_pages.router,
        commissioning_pages.router,
        deletion_pages.router,
        routing_pages.router,
    ]
    api.state.monai_label = monai_label.PluginState()
    api.state.create_editor = create_editor
    return add_pages(api, pages, TEMPLATES, MENU)
