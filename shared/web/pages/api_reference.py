"""The API reference page. It is rendered from the site's OpenAPI document, so it needs no script."""

from collections import defaultdict
from typing import Any

from fastapi import Request, Response

from shared.service.api.authorisation import VIEWER
from shared.web.rendering import render_template
from shared.web.routing import create_page_router

router = create_page_router()


@router.get("/api", openapi_extra=VIEWER)
def show_api_reference(request: Request) -> Response:
    document = request.app.openapi()
    operations_by_tag = defaultdict[str, list[tuple[str, str, Any]]](list)
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            operations_by_tag[operation.get("tags", ["site"])[0]].append((path, method, operation))
    return render_template(
        request,
        "api_reference.html",
        version=document["info"]["version"],
        operations_by_tag=operations_by_tag,
        schemas=document["components"]["schemas"],
    )
