"""Run the demo: two real sites, with scripted admins and a simulated clinician as HTTP clients."""

import json
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import numpy as np

from sfada.client.site import SiteClient
from sfada.client.source import SourceClient
from sfada.client.target import TargetClient
from sfada.console import output
from sfada.console.job_progress import run_job
from sfada.demo.inputs import DemoInputs, SiteData
from sfada.demo.report import write_report
from sfada.evaluation.label_summary import summarise_labels
from sfada.evaluation.scores import Evaluation, evaluate_paths, get_length_unit
from sfada.evaluation.scoring_options import DEFAULT_SCORING
from sfada.server.local_site import LocalSite
from shared.core.errors import InvalidInputError
from shared.core.filesystem import remove_directory
from shared.release.invitation import Invitation
from shared.service.schemas.accounts import IssuedPassword, NewAccount
from shared.service.schemas.cases import ImportReport, NewToken, Role
from shared.service.schemas.jobs import ImportDirectory
from source_site.schemas import NewPartner, TrainingResult
from target_site.schemas import (
    Adapt,
    ModelInfo,
    Predict,
    PredictionResult,
    Pull,
    PullResult,
    Select,
    SelectionResult,
)


def run_demo(inputs: DemoInputs, keep_serving: bool) -> None:
    """Run the workflow from training to scoring. With `keep_serving`, then block until interrupted."""
    start_time = time.monotonic()
    sites_directory = Path(tempfile.mkdtemp(prefix="sites-", dir=inputs.output_directory))
    with ExitStack() as stack:
        if not keep_serving:
            stack.callback(_remove_site_data, sites_directory)
        source, target = (
            stack.enter_context(
                LocalSite(kind, sites_directory / kind, {"import_root": site_data.import_root})
            )
            for kind, site_data in (("source", inputs.source), ("target", inputs.target))
        )
        demo = _DemoScenario(
            inputs,
            stack.enter_context(SourceClient(source.url, source.token)),
            stack.enter_context(TargetClient(target.url, target.token)),
        )
        pull_result = demo.pull_release(demo.train_and_publish())
        if not keep_serving:
            source.stop()
        selection = demo.select_slices()
        demo.annotate_queue()
        adapted = demo.adapt_model()
        if keep_serving and selection.slices < selection.pool_slices:
            run_job(demo.target, Select(share=inputs.select_request.share))
        demo.write_results(pull_result, selection, adapted, start_time)
        if keep_serving:
            _create_accounts(source, demo.source, {"admin": "admin"})
            _create_accounts(target, demo.target, {"admin": "admin", "clinician": "annotator"})
            print(f"\nThe sites' data is in {sites_directory}. Stop with Ctrl-C.", flush=True)
            signal.pause()


def _remove_site_data(sites_directory: Path) -> None:
    """Delete `sites_directory` but keep its logs, because a failed job's message refers to them."""
    for log in sites_directory.glob("*.log"):
        log.replace(sites_directory.parent / log.name)
    remove_directory(sites_directory)


def _create_accounts(site: LocalSite, admin: SiteClient, roles_by_name: dict[str, Role]) -> None:
    """Create the accounts, and print their passwords with the site's address and admin token."""
    print(f"\nThe {site.kind} site is at {site.url}")
    for name, role in roles_by_name.items():
        account = admin.send(IssuedPassword, "/accounts", NewAccount(name=name, role=role))
        print(f"  Sign in as {name}, with the password {account.password}")
    print(f"  For the command line: export SFADA_URL={site.url} SFADA_TOKEN={site.token}")


class _DemoScenario:
    """The demo's steps, with the durations and notes that they record for the report."""

    def __init__(self, inputs: DemoInputs, source: SourceClient, target: TargetClient) -> None:
        self.inputs, self.source, self.target = inputs, source, target
        self.seconds: dict[str, float] = {}
        self.notes: list[str] = []

    def train_and_publish(self) -> Invitation:
        output.print_status("Source admin: import, train, publish, invite")
        self._import_cases(
            self.source, self.inputs.source, "train" if self.inputs.source.dataset.train else None
        )
        with self._record_duration("train"):
            training = TrainingResult(**run_job(self.source, self.inputs.train_request))
        for case in training.left_out:
            self._add_note(f"The source excluded {case.name}: {case.cause}")
        for objection in self.source.get_release(training.release_id).checks.objections:
            self._add_note(f"The release was published with an override. {objection}")
        # Overriding is safe here, because only the demo's own target pulls the release.
        self.source.publish_release(training.release_id, distinct_patients=True, override=True)
        return self.source.invite_partner(NewPartner(name="Demo target")).invitation

    def pull_release(self, invitation: Invitation) -> PullResult:
        output.print_status("Target admin: connect, pull, import, select")
        self.target.connect_source(invitation)
        return PullResult(**run_job(self.target, Pull()))

    def select_slices(self) -> SelectionResult:
        self._import_at_target("train")
        with self._record_duration("select"):
            selection = SelectionResult(**run_job(self.target, self.inputs.select_request))
        for note in selection.channel_notes:
            self._add_note(note)
        return selection

    def annotate_queue(self) -> None:
        """Submit each case's label file. The site stores only the requested slices."""
        output.print_status("Simulated clinician: annotate the queue from the label files")
        labels = {case.name: case.label for case in self.inputs.target.dataset.cases if case.label}
        token = self.target.issue_token(NewToken(name="simulated clinician", role="annotator"))
        with TargetClient(self.target.url, token.secret) as clinician:
            for item in list(clinician.list_queue_items()):
                clinician.claim_item(item.id)
                clinician.submit_contour(item.id, labels[item.case_name])

    def adapt_model(self) -> ModelInfo:
        output.print_status("Target admin: adapt, activate, contour the test cases")
        with self._record_duration("adapt"):
            model = ModelInfo(
                **run_job(
                    self.target,
                    Adapt(seed=self.inputs.train_request.seed, steps=self.inputs.train_request.steps),
                )
            )
        if model.objection:
            self._add_note(
                f"The site would not activate the adapted model without an override. {model.objection}"
            )
        else:
            self.target.activate_model(model.id)
        return model

    def write_results(
        self, pull_result: PullResult, selection: SelectionResult, adapted: ModelInfo, start_time: float
    ) -> None:
        # Import the test cases last, so that they cannot influence selection or adaptation.
        cases = self._import_at_target("test")
        if missing := set(self.inputs.target.dataset.test) - set(cases.values()):
            raise InvalidInputError(
                f"The test case {min(missing)} failed to import or is a duplicate, so it has no score."
            )
        source_scores, adapted_scores = (
            self._score_model("source", pull_result.model_id, cases),
            self._score_model("adapted", adapted.id, cases),
        )
        self.seconds["total"] = round(time.monotonic() - start_time, 1)
        label_summaries = {
            "source": summarise_labels(source_scores.cases),
            "adapted": summarise_labels(adapted_scores.cases),
        }
        manifest = next(self.target.list_releases()).manifest
        summary = {
            "dice": {"source": source_scores.mean.dice, "adapted": adapted_scores.mean.dice},
            "lesions": {
                model: [totals.model_dump() for totals in rows] for model, rows in label_summaries.items()
            },
            "scoring": asdict(DEFAULT_SCORING),
            "annotated_slices": sum(case.reviewed_slices for case in self.target.list_cases()),
            "pool_slices": selection.pool_slices,
            "min_patients_per_reference": manifest.min_patients_per_reference,
            "seconds": self.seconds,
            "verdict": adapted.verdict,
            "synthetic": self.inputs.is_synthetic,
        }
        output_directory = self.inputs.output_directory
        embedding = self.target.get_embedding(selection.round_id)
        (output_directory / "report.json").write_text(json.dumps(summary, indent=2))
        points, references = np.array(embedding.points), np.array(embedding.references)
        write_report(
            output_directory,
            summary,
            self.inputs.target.dataset,
            source_scores,
            adapted_scores,
            points,
            references,
            embedding.reasons,
            self.inputs.is_synthetic,
            self.notes,
        )
        print(DEFAULT_SCORING.describe_thresholds(get_length_unit(source_scores.cases)))
        for model, rows in label_summaries.items():
            for totals in rows:
                print(output.sanitise_text(f"{totals.label}, {model} model: {totals.describe_detection()}."))
        case_kind = "phantoms (synthetic)" if self.inputs.is_synthetic else "cases"
        print(
            f"Mean Dice on {len(cases)} test {case_kind}: "
            f"{source_scores.mean.dice:.3f} before and {adapted_scores.mean.dice:.3f} after adapting on "
            f"{summary['annotated_slices']} of {selection.pool_slices} slices."
        )
        print(f"Report: {output_directory / 'report.html'}")

    def _score_model(self, model_name: str, model_id: str, cases: dict[str, str]) -> Evaluation:
        prediction_directory = self.inputs.output_directory / "predictions" / model_name
        prediction_result = PredictionResult(
            **run_job(self.target, Predict(cases=list(cases), model=model_id))
        )
        for case_id, prediction_id in prediction_result.predictions.items():
            self.target.download_prediction(prediction_id, prediction_directory, stem=cases[case_id])
        return evaluate_paths(prediction_directory, self.inputs.target.directory, only=set(cases.values()))

    def _import_at_target(self, split: Literal["train", "test"]) -> dict[str, str]:
        cases = self._import_cases(self.target, self.inputs.target, split)
        if excluded_cases := [case for case in self.target.list_cases() if case.left_out]:
            self.target.confirm_cases([case.id for case in excluded_cases])
            self._add_note(
                f"The admin confirmed {len(excluded_cases)} {split} cases. "
                f"The first: {excluded_cases[0].left_out}"
            )
        return cases

    def _import_cases(
        self, client: SiteClient, site_data: SiteData, split: Literal["train", "test"] | None
    ) -> dict[str, str]:
        request = ImportDirectory(
            folder=str(site_data.directory), split=split, channels=list(site_data.channel_names)
        )
        import_report = ImportReport(**run_job(client, request))
        for failure in import_report.refused:
            self._add_note(f"Failed to import {failure.name}: {failure.cause}")
        return {case.id: case.name for case in import_report.cases}

    def _add_note(self, note: str) -> None:
        output.print_status(note)
        self.notes.append(note)

    @contextmanager
    def _record_duration(self, step: str) -> Iterator[None]:
        start_time = time.monotonic()
        yield
        self.seconds[step] = round(time.monotonic() - start_time, 1)
