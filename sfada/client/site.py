"""Client methods for the routes that both kinds of site provide."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sfada.client.connection import Connection, drop_none_values
from shared.core.errors import NotFoundError, SfadaError
from shared.core.identifiers import ID_PATTERN
from shared.release.manifest import LabelEntry
from shared.service.schemas.cases import (
    AnnotationInfo,
    AuditInfo,
    CaseGroup,
    CaseInfo,
    DeletedPatient,
    ImportOptions,
    ImportReport,
    IssuedToken,
    NewToken,
    PatientName,
    TokenInfo,
)
from shared.service.schemas.jobs import JobDetail, JobInfo, JobRequest

LONG_POLL_SECONDS = 1


class JobFailedError(SfadaError):
    """A job failed or was cancelled."""

    status, code = 422, "job_failed"


class SiteClient(Connection):
    def upload_cases(
        self,
        image: Path,
        label: Path | None = None,
        name: str | None = None,
        options: ImportOptions | None = None,
    ) -> ImportReport:
        """Import an image or a zip archive, with the optional contour file `label`."""
        fields = options.model_dump(exclude_defaults=True) if options else {}
        return self.send_files(ImportReport, "/cases", {"image": image, "label": label}, name=name, **fields)

    def list_cases(self, task: str | None = None) -> Iterator[CaseInfo]:
        """Yield the cases of `task`, or of every task."""
        return self.iter_items(CaseInfo, "/cases", task=task)

    def resolve_case_ids(self, names_or_ids: Sequence[str]) -> list[str]:
        """Replace each case name with its ID. Raise `NotFoundError` for an unknown name."""
        names = {name for name in names_or_ids if not re.match(ID_PATTERN, name)}
        # Resolved on the client: a name may identify a patient, so it must not appear in a URL.
        ids_by_name = {case.name: case.id for case in self.list_cases()} if names else {}
        if unknown_names := names - set(ids_by_name):
            raise NotFoundError(f"The site has no case named {min(unknown_names)}.")
        return [ids_by_name.get(name, name) for name in names_or_ids]

    def list_case_groups(self) -> Iterator[CaseGroup]:
        """Yield the groups of cases that are excluded because of an acquisition mismatch."""
        return self.iter_items(CaseGroup, "/case-groups")

    def confirm_cases(self, case_ids: Sequence[str], whole_group: bool = False) -> None:
        """Allow models to use the cases despite an acquisition mismatch."""
        self.request("POST", "/case-confirmations", json={"cases": case_ids, "whole_group": whole_group})

    def download_image(self, case_id: str, output_directory: Path) -> Path:
        return self.download_file(f"/cases/{case_id}/image", output_directory)

    def add_annotation(
        self, case_id: str, contour: Path, slices: Sequence[int] = (), accept: bool = False
    ) -> AnnotationInfo:
        """Add `contour` as an annotation of `slices`, or of the whole case if `slices` is empty."""
        path = f"/cases/{case_id}/annotations"
        return self.send_files(AnnotationInfo, path, {"contour": contour}, slices=list(slices), accept=accept)

    def list_annotations(self, case_id: str) -> list[AnnotationInfo]:
        return [AnnotationInfo(**row) for row in self.request("GET", f"/cases/{case_id}/annotations").json()]

    def download_annotation(
        self, annotation_id: str, output_directory: Path, file_format: str = "auto", split_nodes: bool = False
    ) -> Path:
        return self.download_file(
            f"/annotations/{annotation_id}/contour",
            output_directory,
            format=file_format,
            split_nodes=split_nodes,
        )

    def delete_case(self, case_id: str) -> DeletedPatient:
        """Delete one case. The result lists the models that were trained on it."""
        return self.send(DeletedPatient, f"/cases/{case_id}", method="DELETE")

    def delete_patient(self, patient: str) -> DeletedPatient:
        return self.send(DeletedPatient, "/patient-deletions", PatientName(patient=patient))

    def list_labels(self, task: str | None = None) -> list[LabelEntry]:
        """Return the labels of `task`, or of the site's only task."""
        response = self.request("GET", "/labels", params=drop_none_values({"task": task}))
        return [LabelEntry(**row) for row in response.json()]

    def set_labels(self, labels: Sequence[LabelEntry], task: str | None = None) -> None:
        """Replace the task's complete label list."""
        self.request(
            "PUT",
            "/labels",
            json=[label.model_dump() for label in labels],
            params=drop_none_values({"task": task}),
        )

    def run_job(self, request: JobRequest) -> Any:
        """Start a job, wait for it, and return its result as an instance of `request.result_model`."""
        job = self.wait_for_job(self.start_job(request).id)
        return resolve_name(request.result_model).model_validate(job.result)

    def start_job(self, request: JobRequest) -> JobDetail:
        """Queue a job, and return without waiting for it."""
        return self.send(JobDetail, "/jobs", request)

    def get_job(self, job_id: str) -> JobDetail:
        return self.get(JobDetail, f"/jobs/{job_id}")

    def list_jobs(self) -> Iterator[JobInfo]:
        return self.iter_items(JobInfo, "/jobs")

    def cancel_job(self, job_id: str) -> JobDetail:
        return self.send(JobDetail, f"/jobs/{job_id}/cancel")

    def wait_for_job(
        self, job_id: str, progress_callback: Callable[[JobDetail], None] = lambda _: None
    ) -> JobDetail:
        """Poll until the job finishes. Raise `JobFailedError` unless it succeeded."""
        while not (job := self.get(JobDetail, f"/jobs/{job_id}?wait={LONG_POLL_SECONDS}")).is_finished:
            progress_callback(job)
        progress_callback(job)
        if job.state != "succeeded":
            raise JobFailedError(job.error or f"The {job.kind} job was {job.state}.")
        return job

    def issue_token(self, request: NewToken) -> IssuedToken:
        return self.send(IssuedToken, "/tokens", request)

    def list_tokens(self) -> Iterator[TokenInfo]:
        return self.iter_items(TokenInfo, "/tokens")

    def revoke_token(self, token_id: str) -> TokenInfo:
        return self.send(TokenInfo, f"/tokens/{token_id}/revoke")

    def rotate_token(self, token_id: str) -> IssuedToken:
        """Revoke a token, and return its replacement."""
        return self.send(IssuedToken, f"/tokens/{token_id}/rotate")

    def list_audit_entries(self, subject: str | None = None, **filters: str | None) -> Iterator[AuditInfo]:
        """List audit entries, newest first. `filters` are `actor`, `since` and `until`."""
        return self.iter_items(AuditInfo, "/audit", subject=subject, **filters)
