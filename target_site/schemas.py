"""The target site's request and response models."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from shared.core.base_models import Id, Line, RequestModel, ResponseModel
from shared.learning.config.options import (
    DEFAULT_TOLERANCE_MM,
    Adaptation,
    FlagCode,
    HealStep,
    LabelFreeMethod,
    Projection,
    Reason,
    SelectionMethod,
    Unit,
)
from shared.learning.evaluation.verdict import Verdict
from shared.release.manifest import Manifest
from shared.service.schemas.cases import ImportedCase, RejectedCase, TaskFilter, TaskReference
from shared.service.schemas.job_kinds import build_request_union, collect_job_classes
from shared.service.schemas.jobs import (
    JobRequest,
    LearningRequest,
)
from target_site.spool.schemas import OutputOptions, Slug

DEFAULT_SHARE = 0.2

ItemState = Literal["waiting", "claimed", "done", "skipped"]
Ids = Annotated[list[Id], Field(min_length=1, max_length=100_000)]


def _select_case_ids(value: Any) -> Any:
    """Replace each entry of an import's `cases` with its ID, so that no case name is stored again."""
    if not isinstance(value, list):
        return value
    entries = [dict(entry) if isinstance(entry, ImportedCase) else entry for entry in value]
    return [entry.get("id") if isinstance(entry, dict) else entry for entry in entries]


def _select_prediction_ids(value: Any) -> Any:
    """Replace a predict job's `predictions`, which is keyed by case ID, with its values."""
    return list(value.values()) if isinstance(value, dict) else value


# These also accept the field of the same name in the previous job's result.
CaseReferences = Annotated[
    Ids, BeforeValidator(_select_case_ids, json_schema_input_type=Ids | list[ImportedCase])
]
PredictionReferences = Annotated[
    Ids, BeforeValidator(_select_prediction_ids, json_schema_input_type=Ids | dict[Id, Id])
]


class Pull(JobRequest):
    """Download a release from a source's publisher."""

    queue = "transfer"
    title = "Pull a release"
    handler = "target_site.jobs.pull:run_pull_job"
    result_model = "target_site.schemas:PullResult"
    validator = "target_site.tasks.release_assignment:validate_pull"

    kind: Literal["pull"] = "pull"
    task: TaskReference = None
    release: Id | None = Field(None, description="Default: the newest that the source offers")
    source: Id | None = Field(
        None, description="Default: that of `release` if pulled, else that of `task`, else the latest source"
    )


class PullFile(JobRequest):
    """Register an uploaded release file."""

    queue = "transfer"
    title = "Load a release"
    handler = "target_site.jobs.pull:run_pull_file_job"
    result_model = "target_site.schemas:PullResult"
    is_internal = True

    kind: Literal["pull-file"] = "pull-file"
    task: TaskReference = None
    release: Id
    source: Id | None = None


class Select(JobRequest):
    """Select slices for annotation and add them to the queue."""

    queue = "training"
    title = "Select slices"
    handler = "target_site.jobs.select:run_select_job"
    result_model = "target_site.schemas:SelectionResult"
    validator = "target_site.registry.job_validation:validate_select"

    kind: Literal["select"] = "select"
    task: TaskReference = None
    share: float | None = Field(
        None, gt=0, le=1, description=f"Fraction of the unreviewed, unqueued slices. Default: {DEFAULT_SHARE}"
    )
    slices: int | None = Field(
        None, ge=1, le=10**8, description="Number of slices; an alternative to `share`"
    )
    method: SelectionMethod = "default"
    projection: Projection | None = None
    unit: Unit = "slice"
    release: Id | None = Field(None, description="Default: the task's most recently pulled release")
    seed: int = Field(0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _validate_single_budget(self) -> Self:
        if self.share is not None and self.slices is not None:
            raise ValueError("give the budget as a share or as a count of slices, not both")
        return self


class DraftQueue(JobRequest):
    """Generate the missing drafts of all open queue items."""

    queue = "training"
    title = "Generate the worklist's drafts"
    handler = "target_site.jobs.draft:run_draft_queue_job"
    result_model = "target_site.schemas:DraftResult"
    is_internal = True

    kind: Literal["draft"] = "draft"


class DraftItem(JobRequest):
    """Generate the draft of one queue item on demand."""

    queue = "quick"
    title = "Generate a draft"
    handler = "target_site.jobs.draft:run_draft_item_job"
    result_model = "target_site.schemas:DraftResult"
    is_internal = True

    kind: Literal["draft-item"] = "draft-item"
    item: Id


class Adapt(LearningRequest):
    """Fine-tune a release's source model on the site's annotations."""

    title = "Adapt"
    handler = "target_site.jobs.adapt:run_adapt_job"
    result_model = "target_site.schemas:ModelJobResult"
    validator = "target_site.registry.job_validation:validate_adapt"

    kind: Literal["adapt"] = "adapt"
    task: TaskReference = None
    method: Adaptation = "default"
    release: Id | None = Field(None, description="Default: the task's most recently pulled release")


class AdaptLabelFree(LearningRequest):
    """Adapt a release's source model to the site's images without annotations."""

    title = "Adapt without annotations"
    handler = "target_site.jobs.label_free:run_label_free_job"
    result_model = "target_site.schemas:ModelJobResult"
    validator = "target_site.registry.job_validation:validate_label_free"

    kind: Literal["label-free"] = "label-free"
    task: TaskReference = None
    method: LabelFreeMethod = "default"
    without: list[HealStep] = Field([], max_length=4, description="HEAL steps to disable")
    release: Id | None = Field(None, description="Default: the task's most recently pulled release")

    @model_validator(mode="after")
    def _validate_disabled_steps(self) -> Self:
        if self.without and self.method != "heal":
            raise ValueError("only the method heal has steps to switch off")
        return self

    @property
    def heal_steps(self) -> list[HealStep]:
        """The enabled HEAL steps. Empty unless `method` is heal."""
        return [step for step in get_args(HealStep) if self.method == "heal" and step not in self.without]


class Compare(JobRequest):
    """Score a model against its source model and the active model on the current hold-out patients."""

    queue = "training"
    title = "Compare models"
    handler = "target_site.jobs.compare:run_compare_job"
    result_model = "target_site.schemas:ModelJobResult"
    validator = "target_site.registry.job_validation:validate_compare"

    kind: Literal["compare"] = "compare"
    model: Id
    baseline: Id | None = Field(None, description="ID of an additional baseline model")


class Evaluate(JobRequest):
    """Score models on the commissioning set, for a report."""

    queue = "training"
    title = "Evaluate models"
    handler = "target_site.jobs.evaluate:run_evaluate_job"
    result_model = "target_site.schemas:EvaluationResult"
    validator = "target_site.quality.evaluations:validate_evaluate"

    kind: Literal["evaluate"] = "evaluate"
    task: TaskReference = None
    models: list[Id] = Field(
        [], max_length=8, description="The first is the baseline. Default: the task's active model"
    )
    tolerance_mm: float = Field(
        DEFAULT_TOLERANCE_MM, ge=0, le=100, description="For surface Dice and added path length"
    )


class Predict(JobRequest):
    """Contour cases with a model."""

    queue = "quick"
    title = "Contour cases"
    handler = "target_site.jobs.predict:run_predict_job"
    result_model = "target_site.schemas:PredictionResult"
    validator = "target_site.registry.job_validation:validate_predict"
    role = "operator"

    kind: Literal["predict"] = "predict"
    task: TaskReference = None
    cases: CaseReferences | None = Field(None, description="Default: every case of the task")
    model: Id | None = Field(None, description="Default: the task's active model")
    override: bool = Field(False, description="Allow a model whose release is withdrawn")


class StoreInPacs(JobRequest):
    """Send predictions to the PACS."""

    queue = "transfer"
    title = "Store in the PACS"
    handler = "target_site.jobs.predict:run_pacs_store_job"
    result_model = "target_site.schemas:PacsStoreResult"
    validator = "target_site.registry.job_validation:validate_pacs_store"
    role = "operator"

    kind: Literal["pacs-store"] = "pacs-store"
    predictions: PredictionReferences
    format: Literal["rtstruct", "seg"] = "rtstruct"
    split_nodes: bool = Field(False, description="One structure for each node: GTVn1, GTVn2 and so on")
    override: bool = Field(False, description="Allow a model whose release is withdrawn")


class RouteSeries(JobRequest):
    """Apply a routing rule to a received series, or import a returned structure set."""

    queue = "quick"
    title = "Route a received series"
    handler = "target_site.jobs.route:run_route_job"
    result_model = "target_site.spool.schemas:RouteResult"
    is_internal = True

    kind: Literal["route"] = "route"
    run: Id


class SendContour(JobRequest, OutputOptions):
    """Queue a prediction or an annotation for delivery to DICOM destinations."""

    queue = "quick"
    title = "Send a contour"
    handler = "target_site.routing.outputs:run_send_job"
    result_model = "target_site.spool.schemas:SendResult"
    validator = "target_site.routing.deliveries:validate_send"
    role = "operator"

    kind: Literal["send"] = "send"
    contour: Id = Field(description="A prediction, or an annotation with the versions before it")
    ct: Id | None = Field(None, description="The planning CT's received series. Implies `planning_ct`")


class CheckDestination(JobRequest):
    """Connect to a DICOM destination, by C-ECHO or a DICOMweb search."""

    queue = "transfer"
    title = "Check a destination"
    handler = "target_site.routing.destinations:run_destination_check_job"
    result_model = "target_site.spool.schemas:DestinationCheckResult"
    validator = "target_site.routing.destinations:validate_destination_check"
    role = "operator"

    kind: Literal["check-destination"] = "check-destination"
    destination: Slug


JOB_CLASSES = collect_job_classes(__name__)
if TYPE_CHECKING:
    TargetJob = JobRequest
else:
    TargetJob = build_request_union(JOB_CLASSES)


class ChannelNotes(ResponseModel):
    channel_notes: list[str] = Field([], description="What it costs to lack some of the model's sequences")


class PullResult(ChannelNotes):
    task_id: str
    release_id: str
    model_id: str


class SelectionResult(ChannelNotes):
    round_id: str
    slices: int
    cases: int
    pool_slices: int
    left_out: list[RejectedCase]


class DraftResult(ResponseModel):
    drafts: int
    left: int = Field(description="Number of drafts deferred to a later job")


class PredictionResult(ChannelNotes):
    predictions: dict[str, str] = Field(description="Prediction IDs, by case ID")
    left_out: list[RejectedCase]

    @property
    def prediction_ids(self) -> list[str]:
        """The IDs of the predictions."""
        return list(self.predictions.values())


class EvaluationResult(ResponseModel):
    evaluation_id: str
    left_out: list[RejectedCase]


class PacsStoreResult(ResponseModel):
    stored: list[str]
    refused: list[RejectedCase]


class SourceInfo(ResponseModel):
    id: str
    url: str
    public_key: str


class ReleaseInfo(ResponseModel):
    id: str
    created: datetime
    task_id: str
    source_id: str
    withdrawn: bool
    manifest: Manifest


class RoundInfo(ResponseModel):
    id: str
    created: datetime
    release_id: str
    method: SelectionMethod
    projection: Projection | None
    unit: Unit
    slices: int
    cases: int
    pool_slices: int


class Embedding(ResponseModel):
    """A 2D embedding of the pool's slices. `reasons` is null for each point that was not selected."""

    points: list[tuple[float, float]]
    reasons: list[Reason | None]
    references: list[tuple[float, float]]


class QueueFilter(TaskFilter):
    state: ItemState | None = Field(None, description="Default: waiting and claimed")


class RequestedSlice(ResponseModel):
    index: int = Field(description="Zero-based, along the case's slice axis")
    reason: Reason


class ItemInfo(ResponseModel):
    id: str
    task_id: str
    round_id: str
    case_id: str
    case_name: str
    patient: str
    study_date: str | None
    state: ItemState
    slices: list[RequestedSlice]
    draft_model_id: str
    claimed_by: str | None
    claimed_until: datetime | None
    skip_reason: str | None


class ItemDetail(ItemInfo):
    labels: dict[str, int] = Field(description="Each label's value in a label-map file")
    directions: list[str] = Field(description="Each requested slice's position, as contouring tools show it")


class Skip(RequestModel):
    reason: Line


class SkipResult(ResponseModel):
    replacement_job_id: str | None = Field(description="Null if no replacement slice is available")


class PatientDice(ResponseModel):
    patient: str
    case_id: str
    dice: float
    baseline_dice: float


class LabelComparison(ResponseModel):
    label: str
    dice: float
    baseline_dice: float
    lesion_count: int = Field(description="Lesions of at least 0.1 ml on the reviewed slices")
    detected_lesion_count: int
    baseline_detected_lesion_count: int


class ComparisonInfo(ResponseModel):
    created: datetime
    baseline_id: str
    baseline_kind: str
    commissioning: bool = Field(False, description="Whether the patients are of the commissioning set")
    cross_validated: bool = Field(
        False, description="Whether `dice` is of short runs that each left out some of the training patients"
    )
    dice: float
    baseline_dice: float
    patients: list[PatientDice]
    labels: list[LabelComparison]
    verdict: Verdict
    objection: str | None

    @property
    def cohort_name(self) -> str:
        """The kind of patients, for use before the word "patients"."""
        if self.commissioning:
            return "commissioning"
        return "cross-validated" if self.cross_validated else "hold-out"


class ModelInfo(ResponseModel):
    id: str
    created: datetime
    kind: Literal["source", "adapted", "label-free"]
    task_id: str
    release_id: str
    release_withdrawn: bool
    blocked: bool = Field(
        description="Its release is withdrawn, and it was not activated with an override since"
    )
    active: bool
    settings: dict[str, Any]
    annotated_slices: int
    verdict: Verdict
    objection: str | None = Field(description="Why activation needs an override")
    comparisons: list[ComparisonInfo]


class ModelJobResult(ModelInfo):
    left_out: list[RejectedCase] = Field([], description="Cases that the job skipped for a damaged file")


class ModelDetail(ModelInfo):
    annotation_versions: dict[str, list[int]] = Field(description="Training annotation versions, by case ID")


class ModelProvenance(ResponseModel):
    """A model as it was when an evaluation scored it."""

    id: str
    kind: str
    created: datetime
    weights_sha256: str
    settings: dict[str, Any]
    training_case_count: int
    annotated_slices: int
    postprocessing_version: int
    source_id: str
    release_withdrawn: bool
    manifest: Manifest


class Activate(RequestModel):
    override: bool = Field(False, description="Activate a model that is worse or unchecked")


class PredictionFilter(TaskFilter):
    case: Id | None = None
    model: Id | None = None
    flagged: bool | None = Field(None, description="Whether the prediction has a quality flag")


class QualityFlag(ResponseModel):
    """A reason to check a prediction with extra care."""

    code: FlagCode
    label: str | None = Field(None, description="Null if the flag concerns the whole image")
    message: str


class PredictionInfo(ChannelNotes):
    id: str
    created: datetime
    task_id: str
    case_id: str
    case_name: str
    model_id: str
    release_withdrawn: bool
    volumes_ml: dict[str, float] = Field(description="By label. Empty for a 2D image")
    candidate_count: int | None = Field(description="Null if an earlier version stored the prediction")
    flags: list[QualityFlag] | None = Field(
        None, description="Null if an earlier version stored the prediction"
    )
    outdated: bool = Field(description="Stored by a version whose post-processing deleted lesions")


class CandidateInfo(ResponseModel):
    """A connected component that post-processing removed from a prediction or a draft."""

    label: str
    volume_ml: float | None = Field(description="Null for a 2D image, whose `centre_mm` is in pixels")
    slices: list[int] = Field(description="Zero-based, along the case's slice axis")
    centre_mm: tuple[float, float, float] = Field(description="The centroid, in LPS millimetres")
