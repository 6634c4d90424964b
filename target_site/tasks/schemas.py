"""Request and response models for tasks."""

from datetime import datetime

from pydantic import Field

from shared.core.base_models import Name, RequestModel, ResponseModel


class TaskName(RequestModel):
    name: Name = Field(description="Such as nasopharynx. It appears in URLs, so it must not name a patient")


class TaskInfo(ResponseModel):
    id: str
    created: datetime
    name: str
    labels: list[str]
    case_count: int
    release_id: str | None = Field(description="The most recently pulled release that is not withdrawn")
    active_model_id: str | None
