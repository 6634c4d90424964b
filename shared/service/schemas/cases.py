"""Request and response models for tokens, the audit log, cases, annotations and imports."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import Field

from shared.core.base_models import Id, Name, Paging, RequestModel, ResponseModel
from shared.release.manifest import Acquisition

Role = Literal["viewer", "annotator", "operator", "admin"]
Origin = Literal["import", "queue", "correction"]

TaskReference = Annotated[
    Name | None, Field(description="A task's name or ID. Optional unless the request is ambiguous without it")
]

DEFAULT_TOKEN_DAYS = 365


def includes_role(held_role: Role, required_role: Role) -> bool:
    """Return whether `held_role` permits what `required_role` does. Annotator and operator are disjoint."""
    return held_role == "admin" or required_role in ("viewer", held_role)


class Actor(ResponseModel):
    name: str
    role: Role


class NewToken(RequestModel):
    name: Name = Field(description="The actor name recorded in the audit log and in annotations")
    role: Role
    days: int = Field(DEFAULT_TOKEN_DAYS, ge=1, le=3650)


class TokenInfo(ResponseModel):
    id: str
    name: str
    role: Role
    created: datetime
    expires: datetime
    revoked: bool


class IssuedToken(TokenInfo):
    secret: str = Field(description="Returned only in this response")


class AuditFilter(Paging):
    subject: Id | None = Field(None, description="The ID of a case, release, model, job, account or token")
    actor: Name | None = Field(None, description="Text in the name of the person, program or partner")
    since: date | None = Field(None, description="The first day, in UTC")
    until: date | None = Field(None, description="The last day, in UTC")


class AuditInfo(ResponseModel):
    time: datetime
    actor: str
    action: str
    subject: str
    detail: str


class TaskFilter(Paging):
    task: Name | None = Field(None, description="A task's name or ID. Default: every task")


class CaseFilter(TaskFilter):
    patient: Name | None = Field(None, description="The exact patient ID")
    search: Name | None = Field(None, description="Text in the name, patient ID, description or sequence")
    annotated: bool | None = Field(None, description="Whether the case has an annotation in use")
    job: Id | None = Field(None, description="The import job that created the case")


class CaseInfo(ResponseModel):
    id: str
    task_id: str
    name: str
    patient: str
    created: datetime
    size: tuple[int, int, int]
    spacing: tuple[float, float, float]
    has_spacing: bool = Field(
        True, description="False for a 2D image: `spacing` is 1 pixel, and `plane` is nominal"
    )
    plane: str
    slice_axis: int = Field(description="0, 1 or 2: the file's axis along which slices are numbered from 0")
    slices: int
    modality: str | None
    sequence: str | None
    contrast: str | None = Field(description="For T1: enhanced or unenhanced")
    channel_names: tuple[str, ...] = Field((), description="Reference first. Empty: one channel")
    body_part: str | None
    scanner: str | None = Field(description="Manufacturer, model, field strength and station, from DICOM")
    protocol: str | None = Field(description="Acquisition technique and receive coil, from DICOM")
    description: str | None
    study_date: str | None
    is_dicom: bool
    reviewed_slices: int
    commissioning: bool = Field(False, description="Whether the patient is in the commissioning set")
    left_out: str | None = Field(description="Why models exclude this case until an admin confirms it")


class CaseGroup(ResponseModel):
    """The unconfirmed cases of one acquisition."""

    task_id: str
    acquisition: Acquisition
    mismatch: str
    case_count: int
    example_case_id: str = Field(description="Confirm this case with `whole_group` to confirm the group")


class CaseIds(RequestModel):
    cases: list[Id] = Field(min_length=1, max_length=100_000)
    whole_group: bool = Field(
        False, description="Include every case that has the same acquisition as one of them"
    )


class PatientName(RequestModel):
    patient: Name


class DeletedPatient(ResponseModel):
    cases: list[str]
    models: list[str] = Field(description="Models that were trained on this patient; they are not deleted")


class AnnotationInfo(ResponseModel):
    id: str
    case_id: str
    version: int
    created: datetime
    author: str
    origin: Origin
    reviewed: dict[str, list[int]]
    drawn: dict[str, list[int]]
    in_use: bool
    notes: list[str]


ContourSeriesUids = Annotated[
    list[Name],
    Field(
        description="Series Instance UIDs of the RTSTRUCT or SEG series to use. Default: any that is paired"
    ),
]


ChannelNames = Annotated[
    list[Name],
    Field(
        description="The sequences to combine into one case per study, reference first, such as T1c, T1 and "
        "T2. Default: the model's"
    ),
]

CommissioningOption = Annotated[
    bool,
    Field(description="At a target: add the patients to the commissioning set, by default with contours"),
]


class ImportOptions(RequestModel):
    task: TaskReference = None
    patient: Name | None = Field(None, description="For a single case whose file names no patient")
    sequence: Name | None = Field(None, description="Such as T1 or T1c. Default: derived from the DICOM tags")
    channels: ChannelNames = Field([])
    series: list[Name] = Field([], description="Series Instance UIDs to import from a DICOM export")
    description: Name | None = Field(
        None, description="Import the series whose description contains this text"
    )
    split: Literal["train", "test"] | None = Field(None, description="Import only this split of dataset.json")
    contours: bool | None = Field(
        None,
        description="Also import the images' contours. Default: true at a source, false at a target",
    )
    contour_series: ContourSeriesUids = Field([])
    commissioning: CommissioningOption = False


class ImportedCase(ResponseModel):
    id: str
    name: str
    new: bool
    annotated: bool
    notes: list[str]


class RejectedCase(ResponseModel):
    name: str
    cause: str


class SeriesChoice(ResponseModel):
    series_uid: str = Field(description="The value for `series` or `contour_series`")
    patient: str | None
    name: str
    description: str
    selected: bool = Field(False, description="Whether it is its patient's only series")


class ImportChoices(ResponseModel):
    """The series and structure names that an admin can select to complete an import."""

    series: list[SeriesChoice] = Field([])
    contour_series: list[SeriesChoice] = Field([])
    structures: list[str] = Field([], description="Structure names that match no label")

    @property
    def is_empty(self) -> bool:
        return not (self.series or self.contour_series or self.structures)


class ImportFailure(ResponseModel):
    """The result of an import that failed because it needs a choice."""

    choices: ImportChoices


class ImportReport(ResponseModel):
    cases: list[ImportedCase]
    refused: list[RejectedCase]
    notes: list[str] = Field([], description="Notes on the files that were skipped")
    with_contours: bool = Field(True, description="False if contour files were not read")
    choices: ImportChoices = Field(default_factory=ImportChoices)

    @property
    def case_ids(self) -> list[str]:
        """The IDs of the imported cases."""
        return [case.id for case in self.cases]
