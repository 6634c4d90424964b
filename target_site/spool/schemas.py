"""Request and response models of DICOM routing."""

from datetime import datetime
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, StringConstraints, model_validator

from shared.core.base_models import Id, Line, Name, Paging, RequestModel, ResponseModel
from shared.core.patterns import AE_TITLE, HOST_NAME, SLUG

Slug = Annotated[str, StringConstraints(pattern=SLUG)]
AeTitle = Annotated[str, StringConstraints(pattern=AE_TITLE)]
DestinationNames = Annotated[list[Slug], Field(min_length=1, max_length=20)]

DestinationProtocol = Literal["c-store", "dicomweb", "pacs"]
SeriesState = Literal["receiving", "incomplete", "complete"]
RunState = Literal["pending", "running", "waiting", "failed", "done"]
DeliveryState = Literal["pending", "sent", "cancelled"]

_FIELDS_BY_PROTOCOL = {
    "c-store": (("host", "port", "ae_title"), ("tls",)),
    "dicomweb": (("url",), ("username", "password", "token")),
    "pacs": ((), ()),
}


class DestinationAddress(ResponseModel):
    protocol: DestinationProtocol = Field(description="pacs is the DICOMweb server of SFADA_PACS_URL")
    host: str | None = Field(None, pattern=HOST_NAME)
    port: int | None = Field(None, ge=1, le=65535)
    ae_title: AeTitle | None = None
    tls: bool = False
    url: Line | None = Field(None, description="The DICOMweb base URL")
    username: Name | None = None


class Destination(DestinationAddress, RequestModel):
    """A system that receives contours. Responses omit `password` and `token`."""

    password: str | None = Field(None, max_length=2000, repr=False)
    token: str | None = Field(None, pattern=r"^[!-~]+$", max_length=8000, repr=False)

    @model_validator(mode="after")
    def _validate_protocol_fields(self) -> Self:
        required_fields, optional_fields = _FIELDS_BY_PROTOCOL[self.protocol]
        given_fields = {name for name, value in self if value and name != "protocol"}
        if missing_fields := [name for name in required_fields if name not in given_fields]:
            raise ValueError(f"the protocol {self.protocol} requires {', '.join(missing_fields)}")
        if extra_fields := sorted(given_fields - {*required_fields, *optional_fields}):
            raise ValueError(f"the protocol {self.protocol} does not use {', '.join(extra_fields)}")
        if self.url:
            parts = urlsplit(self.url)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
                raise ValueError("url must be an http:// or https:// address without a user name")
        return self


class DestinationInfo(DestinationAddress):
    name: str


class OutputOptions(RequestModel):
    """The DICOM objects that are generated from a contour, and their destinations."""

    destinations: DestinationNames
    format: Literal["rtstruct", "seg"] = "rtstruct"
    planning_ct: bool = Field(False, description="Put the contours on the planning CT, not on the image")
    ct_description: Name = Field("*", description="The SeriesDescription pattern of the planning CT")
    max_ct_days: int = Field(30, ge=0, le=36_500, description="The most days between the CT and the image")
    require_registration: bool = Field(
        False, description="Require a received REG object instead of registering the image to the CT"
    )
    split_nodes: bool = Field(False, description="Write each lymph node as its own ROI")

    @model_validator(mode="after")
    def _validate_format(self) -> Self:
        if self.planning_ct and self.format != "rtstruct":
            raise ValueError("planning_ct requires the format rtstruct")
        return self


class Rule(OutputOptions):
    """Selects received series for a task's active model. Patterns ignore case and may use * and ?."""

    task: Name | None = Field(None, description="The task's name or ID. Default: the only task")
    sender: AeTitle | None = Field(None, description="The calling AE title. Default: any")
    modality: Literal["MR", "CT", "PT"] = "MR"
    descriptions: list[Name] = Field(
        ["*"],
        min_length=1,
        max_length=8,
        description="A SeriesDescription pattern for each sequence of the case",
    )
    volume: Name | None = Field(None, description="Selects a volume, such as W, in a series with several")
    add_to_pool: bool = Field(False, description="Let selection and adaptation use the cases unannotated")
    enabled: bool = True


class RuleInfo(Rule):
    name: str


class DeliveryFilter(Paging):
    state: DeliveryState | None = None
    case: Id | None = None


class DeliveryInfo(ResponseModel):
    id: str
    created: datetime
    case_id: str
    case_name: str
    contour_id: str = Field(description="The prediction or annotation")
    rule: str | None = Field(description="Null if it was sent on request")
    destination: str
    modality: str
    instance_uid: str
    state: DeliveryState
    attempt_count: int
    next_attempt: datetime | None
    sent: datetime | None
    error: str | None


class RunInfo(ResponseModel):
    """The processing of one series by one rule."""

    id: str
    rule: str | None = Field(description="Null for a returned structure set")
    state: RunState
    detail: str | None
    case_id: str | None
    job_id: str | None
    deliveries: list[DeliveryInfo]


class SeriesFilter(Paging):
    unfinished: bool = Field(False, description="Only series that are incomplete or have an unfinished run")


class ReceivedSeriesInfo(ResponseModel):
    id: str
    last_received: datetime
    sender: str
    patient: str
    study_date: str | None
    series_uid: str
    modality: str
    description: str
    instance_count: int
    state: SeriesState
    detail: str | None
    runs: list[RunInfo]


class RouteResult(ResponseModel):
    state: RunState | None = Field(description="Null if the run was deleted or superseded")


class SendResult(ResponseModel):
    delivery_ids: list[str]


class DestinationCheckResult(ResponseModel):
    destination: str
