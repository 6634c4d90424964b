"""Request and response models specific to the source site."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from shared.core.base_models import Id, Line, Name, RequestModel, ResponseModel
from shared.learning.config.plan import Architecture
from shared.release.invitation import Invitation
from shared.release.manifest import Manifest
from shared.service.schemas.cases import DEFAULT_TOKEN_DAYS, RejectedCase
from shared.service.schemas.job_kinds import build_request_union, collect_job_classes
from shared.service.schemas.jobs import (
    JobRequest,
    LearningRequest,
)


class TrainRequest(LearningRequest):
    title = "Train"
    handler = "source_site.jobs.train:run_train_job"
    result_model = "source_site.schemas:TrainingResult"
    validator = "source_site.jobs.validation:validate_train"

    kind: Literal["train"] = "train"
    name: Name | None = Field(None, description="The release's name. Default: the previous release's")
    description: Line | None = Field(None, description="What partners should know about the release")
    publisher: Name | None = Field(None, description="The institution. Default: the previous release's")
    network: Architecture | None = Field(None, description="Default: resnet18 for colour images, else light")


class TrainGeneratorRequest(LearningRequest):
    """A job that creates a release from an earlier one's model and references, plus a HEAL generator."""

    title = "Train a generator"
    handler = "source_site.jobs.train_generator:run_train_generator_job"
    result_model = "source_site.schemas:TrainingResult"
    validator = "source_site.jobs.validation:validate_train_generator"

    kind: Literal["train-generator"] = "train-generator"
    release: Id


JOB_CLASSES = collect_job_classes(__name__)
if TYPE_CHECKING:
    SourceJob = JobRequest
else:
    SourceJob = build_request_union(JOB_CLASSES)


class TrainingResult(ResponseModel):
    release_id: str
    left_out: list[RejectedCase]


class ReleaseInfo(ResponseModel):
    id: str
    created: datetime
    state: Literal["draft", "published", "withdrawn"]
    manifest: Manifest


class PublishRequest(RequestModel):
    distinct_patients: bool = Field(
        False,
        description="Confirm that each of the release's cases with no stated patient is a different person",
    )
    override: bool = Field(False, description="Publish despite the objections in the release's checks")


class PatientAssignments(RequestModel):
    patients: dict[Id, Name] = Field(min_length=1, max_length=100_000, description="Patient ID by case ID")


class UnassignedCase(ResponseModel):
    id: str
    name: str


class PublicationChecks(ResponseModel):
    errors: list[str] = Field(description="Why the release can never be published")
    objections: list[str] = Field(description="Why publishing it needs `override`")
    unassigned_cases: list[UnassignedCase] = Field(description="Its cases with no stated patient")


class ReleaseContents(ReleaseInfo):
    """Everything that publishing discloses: the manifest, its signature, and the listed arrays."""

    arrays: dict[str, dict[str, list[int]]] = Field(description="By file, the name and shape of each array")
    checks: PublicationChecks = Field(description="Not sent to partners")


class NewPartner(RequestModel):
    name: Name
    days: int = Field(DEFAULT_TOKEN_DAYS, ge=1, le=3650)


class PartnerInfo(ResponseModel):
    id: str
    name: str
    created: datetime
    expires: datetime
    revoked: bool

    @property
    def is_expired(self) -> bool:
        return self.expires <= datetime.now(UTC)


class InvitedPartner(PartnerInfo):
    invitation: Invitation = Field(description="Returned only in this response")


class ReopenRequest(RequestModel):
    partners: list[Id] = Field(max_length=1000, description="Any other partner is revoked")
    releases: list[Id] = Field(max_length=1000, description="Any other published release is withdrawn")


class DownloadInfo(ResponseModel):
    time: datetime
    partner: str
    release_id: str
    file: str
