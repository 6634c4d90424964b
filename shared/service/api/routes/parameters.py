"""Parameter types that routes share."""

from typing import Annotated, Any

from fastapi import Header, Path, Query

from shared.core.base_models import Paging
from shared.core.identifiers import ID_PATTERN
from shared.core.patterns import IDEMPOTENCY_KEY
from shared.imaging.model.formats import ContourFormat
from shared.service.schemas.cases import TaskFilter, TaskReference

PathId = Annotated[str, Path(pattern=ID_PATTERN)]
PagingQuery = Annotated[Paging, Query()]
TaskFilterQuery = Annotated[TaskFilter, Query()]
TaskQuery = Annotated[TaskReference, Query()]
FormatQuery = Annotated[ContourFormat, Query(alias="format")]
SplitNodesQuery = Annotated[bool, Query(description="One structure for each node, in rtstruct and seg")]
IdempotencyKey = Annotated[str | None, Header(pattern=IDEMPOTENCY_KEY)]

FILE_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}
