"""Request and response models for the jobs that both sites run."""

from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from shared.core.base_models import Line, Name, RequestModel, ResponseModel
from shared.core.patterns import DATE_RANGE, DICOM_UID
from shared.learning.config.options import RecipeName
from shared.service.schemas.cases import (
    ChannelNames,
    CommissioningOption,
    ContourSeriesUids,
    ImportOptions,
    Role,
    TaskReference,
)

JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
QueueName = Literal["training", "quick", "transfer"]


class JobRequest(RequestModel):
    """The parameters of a job. A subclass with a `handler` declares a job kind."""

    queue: ClassVar[QueueName]
    title: ClassVar[str]  # shown in the pages
    # "module:function" names, so that only a worker imports the handler and torch.
    handler: ClassVar[str]  # called with (site, attempt)
    validator: ClassVar[str | None] = None  # called with (site, request) before the job is queued
    # "module:class" names, because a result model may be defined after its request.
    result_model: ClassVar[str] = "shared.core.base_models:ResponseModel"
    failure_model: ClassVar[str | None] = None  # the result of a failed job, for a kind that stores one
    is_internal: ClassVar[bool] = False  # submitted only by the site itself
    role: ClassVar[Role] = "admin"  # needed to submit it at a target

    kind: str


class LearningRequest(JobRequest):
    queue = "training"
    recipe: RecipeName | None = Field(None, description="Default: fast")
    steps: int | None = Field(
        None, ge=1, le=1_000_000, description="Maximum steps per stage; overrides the recipe"
    )
    seed: int = Field(0, ge=0, lt=2**31)


class ImportDirectory(JobRequest, ImportOptions):
    queue = "transfer"
    title = "Import a directory"
    handler = "shared.service.imports.import_jobs:import_directory"
    result_model = "shared.service.schemas.cases:ImportReport"
    failure_model = "shared.service.schemas.cases:ImportFailure"
    validator = "shared.service.imports.import_jobs:validate_import_directory"
    role = "operator"

    kind: Literal["import"] = "import"
    folder: Line = Field(description="A server directory under the import root")


class SearchPacs(JobRequest):
    queue = "transfer"
    title = "Search the PACS"
    handler = "shared.service.imports.import_jobs:search_pacs"
    result_model = "shared.service.schemas.jobs:PacsSearchResult"
    validator = "shared.service.imports.import_jobs:validate_pacs_request"
    role = "operator"

    kind: Literal["pacs-search"] = "pacs-search"
    patient_id: Name | None = None
    study_date: str | None = Field(None, pattern=DATE_RANGE)
    description: Name | None = None
    modality: Name = "MR"


class SeriesInfo(ResponseModel):
    patient_id: str | None
    study_date: str | None
    modality: str | None
    description: str | None
    study_uid: str
    series_uid: str


class PacsSearchResult(ResponseModel):
    series: list[SeriesInfo]


class PacsSeriesId(RequestModel):
    study_uid: str = Field(pattern=DICOM_UID, max_length=64)
    series_uid: str = Field(pattern=DICOM_UID, max_length=64)


def _select_series_uids(value: Any) -> Any:
    """Reduce an entry of `PacsSearchResult.series` to its UIDs, so that no patient ID is stored again."""
    fields = dict(value) if isinstance(value, SeriesInfo) else value
    if isinstance(fields, dict) and fields.keys() == SeriesInfo.model_fields.keys():
        return {name: fields[name] for name in PacsSeriesId.model_fields}
    return value


PacsSeriesReference = Annotated[
    PacsSeriesId, BeforeValidator(_select_series_uids, json_schema_input_type=PacsSeriesId | SeriesInfo)
]


class ImportFromPacs(JobRequest):
    queue = "transfer"
    title = "Import from the PACS"
    role = "operator"
    handler = "shared.service.imports.import_jobs:import_from_pacs"
    result_model = "shared.service.schemas.cases:ImportReport"
    failure_model = "shared.service.schemas.cases:ImportFailure"
    validator = "shared.service.imports.import_jobs:validate_pacs_import"

    kind: Literal["pacs-import"] = "pacs-import"
    task: TaskReference = None
    series: list[PacsSeriesReference] = Field(min_length=1, max_length=10_000)
    description: Name | None = Field(
        None, description="Selects a volume, such as W, in a series with several"
    )
    sequence: Name | None = None
    channels: ChannelNames = Field([])
    contours: bool | None = None
    contour_series: ContourSeriesUids = Field([])
    commissioning: CommissioningOption = False


class JobInfo(ResponseModel):
    id: str
    kind: str
    author: str
    state: JobState
    stage: str
    progress: float
    loss: float | None
    seconds_left: float | None
    error: str | None
    created: datetime
    started: datetime | None
    finished: datetime | None

    @property
    def is_finished(self) -> bool:
        return self.state not in ("queued", "running")


class JobDetail(JobInfo):
    request: dict[str, Any]
    result: dict[str, Any] | None
    loss_curve: list[tuple[float, float]] = Field(description="Pairs of progress and loss")
