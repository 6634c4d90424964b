"""Client for the target site's REST API."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlencode

from sfada.client.routing import RoutingClient
from sfada.client.site import SiteClient
from shared.core.errors import NotFoundError
from shared.release.invitation import Invitation
from shared.service.schemas.cases import AnnotationInfo
from shared.service.schemas.jobs import JobDetail
from target_site.quality.schemas import (
    CommissioningCase,
    CommissioningCases,
    CommissioningChange,
    EvaluationDetail,
    EvaluationInfo,
)
from target_site.schemas import (
    Activate,
    CandidateInfo,
    Embedding,
    ItemDetail,
    ItemInfo,
    ItemState,
    ModelDetail,
    ModelInfo,
    PredictionInfo,
    ReleaseInfo,
    Skip,
    SkipResult,
    SourceInfo,
)
from target_site.tasks.schemas import TaskInfo, TaskName


class TargetClient(SiteClient, RoutingClient):
    def list_tasks(self) -> Iterator[TaskInfo]:
        """Yield the tasks, oldest first."""
        return self.iter_items(TaskInfo, "/tasks")

    def find_task(self, task: str) -> TaskInfo:
        """Return the task whose ID or case-insensitive name is `task`, or raise `NotFoundError`."""
        for info in self.list_tasks():
            if task.casefold() in (info.id, info.name.casefold()):
                return info
        raise NotFoundError(f"The site has no task '{task}'.")

    def create_task(self, name: str) -> TaskInfo:
        """Add a task, which has its own labels, cases, queue, hold-out set and active model."""
        return self.send(TaskInfo, "/tasks", TaskName(name=name))

    def rename_task(self, task_id: str, name: str) -> TaskInfo:
        """Change a task's name."""
        return self.send(TaskInfo, f"/tasks/{task_id}", TaskName(name=name), "PATCH")

    def delete_task(self, task_id: str) -> None:
        """Delete a task that has no cases and no releases."""
        self.request("DELETE", f"/tasks/{task_id}")

    def connect_source(self, invitation: Invitation) -> SourceInfo:
        return self.send(SourceInfo, "/source", invitation, "PUT")

    def list_sources(self) -> Iterator[SourceInfo]:
        return self.iter_items(SourceInfo, "/sources")

    def list_releases(self, task: str | None = None) -> Iterator[ReleaseInfo]:
        return self.iter_items(ReleaseInfo, "/releases", task=task)

    def upload_release(self, file: Path, task: str | None = None) -> JobDetail:
        """Start the job that verifies a release file and adds it to `task`."""
        query = f"?{urlencode({'task': task})}" if task else ""
        return self.send_files(JobDetail, f"/releases{query}", {"release": file})

    def list_queue_items(self, state: ItemState | None = None, task: str | None = None) -> Iterator[ItemInfo]:
        return self.iter_items(ItemInfo, "/queue", state=state, task=task)

    def get_embedding(self, round_id: str) -> Embedding:
        return self.get(Embedding, f"/rounds/{round_id}/embedding")

    def claim_item(self, item_id: str | None = None, task: str | None = None) -> ItemDetail:
        """Claim the queue item `item_id`, or else the next waiting item of `task` or of any task."""
        if item_id:
            return self.send(ItemDetail, f"/queue/{item_id}/claim")
        return self.send(ItemDetail, "/claims", task=task)

    def take_over_item(self, item_id: str) -> ItemDetail:
        """Claim an item even if another annotator has saved edits on its case."""
        response = self.request("POST", f"/queue/{item_id}/claim", params={"take_over": True})
        return ItemDetail.model_validate_json(response.content)

    def reopen_item(self, item_id: str) -> ItemDetail:
        """Reopen and claim an item that is done or skipped."""
        return self.send(ItemDetail, f"/queue/{item_id}/reopen")

    def download_draft(self, item_id: str, output_directory: Path, file_format: str = "auto") -> Path:
        return self.download_file(f"/queue/{item_id}/draft", output_directory, format=file_format)

    def submit_contour(self, item_id: str, contour: Path, more_slices: Sequence[int] = ()) -> AnnotationInfo:
        """Submit `contour` for the item's requested slices and for `more_slices`."""
        path = f"/queue/{item_id}/contour"
        return self.send_files(AnnotationInfo, path, {"contour": contour}, slices=list(more_slices))

    def submit_no_tumour(self, item_id: str) -> AnnotationInfo:
        return self.send(AnnotationInfo, f"/queue/{item_id}/no-tumour")

    def skip_item(self, item_id: str, reason: str) -> SkipResult:
        return self.send(SkipResult, f"/queue/{item_id}/skip", Skip(reason=reason))

    def list_models(self, task: str | None = None) -> Iterator[ModelInfo]:
        return self.iter_items(ModelInfo, "/models", task=task)

    def get_model(self, model_id: str) -> ModelDetail:
        return self.get(ModelDetail, f"/models/{model_id}")

    def activate_model(self, model_id: str, override: bool = False) -> ModelInfo:
        return self.send(ModelInfo, f"/models/{model_id}/activate", Activate(override=override))

    def roll_back_model(self, task: str | None = None) -> ModelInfo:
        """Reactivate the task's previously active model."""
        return self.send(ModelInfo, "/rollbacks", task=task)

    def list_commissioning_cases(self, task: str | None = None) -> Iterator[CommissioningCase]:
        """Yield the cases of the patients who never train."""
        return self.iter_items(CommissioningCase, "/commissioning/cases", task=task)

    def add_commissioning_patients(self, case_ids: Sequence[str]) -> list[CommissioningCase]:
        """Add the cases' patients to the commissioning set, and describe the cases."""
        request = CommissioningChange(cases=list(case_ids))
        return self.send(CommissioningCases, "/commissioning/cases", request).cases

    def remove_commissioning_patients(self, case_ids: Sequence[str]) -> None:
        """Remove the cases' patients from the commissioning set."""
        self.request("POST", "/commissioning/removals", json={"cases": list(case_ids)})

    def list_evaluations(self, task: str | None = None) -> Iterator[EvaluationInfo]:
        """Yield the results of evaluate jobs, newest first."""
        return self.iter_items(EvaluationInfo, "/evaluations", task=task)

    def get_evaluation(self, evaluation_id: str) -> EvaluationDetail:
        """Return an evaluation's mean metrics and paired differences."""
        return self.get(EvaluationDetail, f"/evaluations/{evaluation_id}")

    def download_evaluation(self, evaluation_id: str, output_directory: Path) -> list[Path]:
        """Save an evaluation's HTML report and CSV file, and return their paths."""
        return [
            self.download_file(f"/evaluations/{evaluation_id}/{name}", output_directory)
            for name in ("report", "scores")
        ]

    def delete_evaluation(self, evaluation_id: str) -> None:
        """Delete an evaluation with its scores and overlays."""
        self.request("DELETE", f"/evaluations/{evaluation_id}")

    def list_predictions(
        self,
        case: str | None = None,
        model: str | None = None,
        task: str | None = None,
        flagged: bool | None = None,
    ) -> Iterator[PredictionInfo]:
        return self.iter_items(
            PredictionInfo, "/predictions", case=case, model=model, task=task, flagged=flagged
        )

    def list_candidates(self, contour_id: str) -> Iterator[CandidateInfo]:
        """Yield the candidates of a prediction, or of a queue item's draft, largest first."""
        collection = "queue" if contour_id.startswith("item-") else "predictions"
        return self.iter_items(CandidateInfo, f"/{collection}/{contour_id}/candidates")

    def download_prediction(
        self,
        prediction_id: str,
        output_directory: Path,
        file_format: str = "auto",
        stem: str | None = None,
        split_nodes: bool = False,
    ) -> Path:
        return self.download_file(
            f"/predictions/{prediction_id}/contour",
            output_directory,
            stem,
            format=file_format,
            split_nodes=split_nodes,
        )

    def delete_model(self, model_id: str, discard_edits: bool = False) -> None:
        """Delete an inactive model with its predictions and comparisons."""
        self.request("DELETE", f"/models/{model_id}", params={"discard_edits": discard_edits})

    def delete_prediction(self, prediction_id: str, discard_edits: bool = False) -> None:
        """Delete a prediction. Unsubmitted edits of it are an error unless `discard_edits` is set."""
        self.request("DELETE", f"/predictions/{prediction_id}", params={"discard_edits": discard_edits})
