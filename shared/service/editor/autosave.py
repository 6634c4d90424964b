"""Storage of unsubmitted editor state, one row per author and view.

A view ID (column `sheet_id`) identifies the case, prediction or queue item that is open in the editor."""

from collections.abc import Collection, Sequence
from typing import Annotated

from pydantic import Field, model_validator
from sqlalchemy import select
from sqlalchemy.orm import Session

from shared.core.base_models import Name, RequestModel, SliceIndex
from shared.core.errors import ConflictError, InvalidInputError
from shared.imaging.model.labels import Label
from shared.learning.config.cases import Labels, Mask
from shared.service.cases.labels import find_label_index
from shared.service.editor import rle
from shared.service.schemas.cases import AnnotationInfo
from shared.service.storage.tables import CaseRow, SavedWork

STALE_REVISION_MESSAGE = "These edits were changed or submitted from another window. Reload the page."
LABELS_CHANGED_MESSAGE = "The site's structures have changed. Reload, and check your slices against them."
LABELS_CONVERTED_MESSAGE = (
    "The site's structures have changed since you drew this. Check your slices against them."
)


class SavedClick(RequestModel):
    """A click that the editor displays, and sends as context with later clicks on its slice."""

    row: int = Field(ge=0, le=100_000)
    column: int = Field(ge=0, le=100_000)
    label: int = Field(ge=1, le=255, description="The class value")
    is_positive: bool


class SliceState(RequestModel):
    """The edit state of one slice. Runs are in the format of `rle.encode_slice`."""

    runs: list[int] | None = Field(None, min_length=2)  # None if the slice was only viewed
    unknown_runs: list[int] | None = Field(None, min_length=2, description="The mask of unknown voxels")
    uploaded_runs: list[int] | None = Field(
        None, min_length=2, description="The slice as uploaded, before manual edits"
    )
    uploaded_labels: list[list[Name]] = Field(default_factory=list, description="The labels of each upload")
    manual_runs: list[int] | None = Field(
        None, min_length=2, description="The mask of the pixels that were drawn or erased, which clicks keep"
    )
    clicks: list[SavedClick] = Field(default_factory=list, max_length=100)
    click_count: int = Field(0, ge=0, le=10**5, description="Clicks and boxes, including those undone")
    is_proposal: bool = Field(False, description="Whether `runs` was propagated from another slice")
    reviewed: bool = False
    seconds: float = Field(0, ge=0, le=10**6)
    over_version: int = Field(0, ge=0, description="The case's latest version when editing began")

    @model_validator(mode="after")
    def _require_runs_if_reviewed(self) -> SliceState:
        if self.reviewed and self.runs is None:
            raise ValueError("runs is required if reviewed is true")
        return self


class EditorState(RequestModel):
    """One author's unsubmitted edits on one view."""

    author: Name
    window: Name = Field(description="The ID of the browser window that sent this state")
    revision: Annotated[int, Field(ge=0, lt=2**31)] = Field(
        description="The revision that this state is based on"
    )
    labels: list[Name] = Field(description="The label names of class values 1, 2, ...")
    slices: dict[SliceIndex, SliceState]

    def uses_labels(self, labels: Sequence[Label]) -> bool:
        """Return whether the class values refer to `labels`. A site's labels can change between saves."""
        return self.labels == [label.name for label in labels]

    def convert_labels(self, labels: Sequence[Label]) -> EditorState:
        """Return a copy with class values remapped to `labels`. A new label clears every `reviewed` flag."""
        label_indices = [find_label_index(name, labels) for name in self.labels]
        classes = [0, *(0 if label_index is None else label_index + 1 for label_index in label_indices)]
        has_new_label = not set(range(len(labels))) <= set(label_indices)
        slices = {
            index: state.model_copy(
                update={
                    "runs": state.runs and rle.remap_classes(state.runs, classes),
                    "uploaded_runs": state.uploaded_runs and rle.remap_classes(state.uploaded_runs, classes),
                    "clicks": [],
                    "reviewed": state.reviewed and not has_new_label,
                }
            )
            for index, state in self.slices.items()
        }
        return self.model_copy(update={"labels": [label.name for label in labels], "slices": slices})

    def apply_edits(self, classes: Labels) -> Labels:
        """Return a copy of the stack `classes` with the edited slices replaced."""
        edited = classes.copy()
        for index, (slice_runs, _) in self.edits.items():
            edited[index] = rle.decode_slice(slice_runs, classes.shape[1:])
        return edited

    def apply_unknown_edits(self, unknown: Mask) -> Mask:
        """Return a copy of the stack `unknown` with the masks of the edited slices replaced."""
        edited = unknown.copy()
        for index in self.edits:
            runs = self.slices[index].unknown_runs
            edited[index] = rle.decode_slice(runs, unknown.shape[1:]) if runs else False
        return edited

    @property
    def edits(self) -> dict[int, tuple[list[int], bool]]:
        """The runs and the reviewed flag of each slice that was changed or accepted."""
        return {index: (state.runs, state.reviewed) for index, state in self.slices.items() if state.runs}


class SubmissionResult(AnnotationInfo):
    """The annotation version in use or, if every slice conflicted, the unused version."""

    conflicting_slices: list[int] = Field(default_factory=list)


def load_editor_state(session: Session, view_id: str, author: str) -> EditorState | None:
    """Return `author`'s saved state for `view_id`. After a submission it has a revision but no slices."""
    row = session.get(SavedWork, (view_id, author))
    return EditorState.model_validate(row) if row else None


def find_edited_view_ids(session: Session, author: str) -> set[str]:
    """Return the IDs of the views on which `author` has unsubmitted edits."""
    return set(session.scalars(select(SavedWork.sheet_id).filter_by(author=author, has_edits=True)))


def find_other_authors(session: Session, actor: str, case_ids: Collection[str]) -> dict[str, list[str]]:
    """Map each case ID to the authors, other than `actor`, who have unsubmitted edits on the case."""
    query = select(SavedWork.case_id, SavedWork.author).distinct().order_by(SavedWork.author)
    query = query.where(SavedWork.has_edits, SavedWork.author != actor, SavedWork.case_id.in_(case_ids))
    authors: dict[str, list[str]] = {}
    for case_id, author in session.execute(query):
        authors.setdefault(case_id, []).append(author)
    return authors


def save_editor_state(
    session: Session, view_id: str, case: CaseRow, labels: Sequence[Label], state: EditorState
) -> int:
    """Store `state` and return its new revision. Raise `ConflictError` if its base revision is stale."""
    _validate_editor_state(state, case, labels)
    row = session.get(SavedWork, (view_id, state.author))
    if row is None and not state.revision:
        row = SavedWork(case_id=case.id, sheet_id=view_id, **state.model_dump() | {"slices": {}})
        session.add(row)
    # The window that wrote the row can have an older revision only because a response was lost.
    elif row is None or not (row.window == state.window or row.revision == state.revision):
        raise ConflictError(STALE_REVISION_MESSAGE)
    # Saving only `seconds` keeps the revision, so it cannot invalidate another window's unsent edits.
    if state.edits != EditorState.model_validate(row).edits:
        row.window, row.revision = state.window, row.revision + 1
    row.labels, row.has_edits = state.labels, bool(state.edits)
    row.slices = state.model_dump(mode="json")["slices"]
    return row.revision


def find_submission(session: Session, view_id: str, author: str, revision: int) -> SubmissionResult | None:
    """Return the stored result if `revision` is the last submitted revision, or else None."""
    row = session.get(SavedWork, (view_id, author))
    if row and row.last_submission and row.last_submission["revision"] == revision:
        return SubmissionResult.model_validate(row.last_submission["result"])
    return None


def require_revision(session: Session, view_id: str, author: str, revision: int) -> EditorState:
    """Return the saved state, or raise `ConflictError` if its revision is not `revision`."""
    state = load_editor_state(session, view_id, author)
    if state is None or state.revision != revision:
        raise ConflictError(STALE_REVISION_MESSAGE)
    return state


def mark_submitted(session: Session, view_id: str, author: str, result: SubmissionResult) -> None:
    """Clear the saved slices and increment the revision, which invalidates every open window."""
    row = session.get_one(SavedWork, (view_id, author))
    row.last_submission = {"revision": row.revision, "result": result.model_dump(mode="json")}
    row.window, row.revision, row.slices, row.has_edits = "submitted", row.revision + 1, {}, False


def _validate_editor_state(state: EditorState, case: CaseRow, labels: Sequence[Label]) -> None:
    if any(find_label_index(name, labels) is None for name in state.labels):
        raise ConflictError(LABELS_CHANGED_MESSAGE)
    slice_count, *shape = case.grid.stack_shape
    for index, slice_state in state.slices.items():
        if index >= slice_count:
            raise InvalidInputError(
                f"The case has slices 0 to {slice_count - 1}, so it has no slice {index}."
            )
        for slice_runs in filter(None, (slice_state.runs, slice_state.uploaded_runs)):
            rle.validate_runs(slice_runs, shape, len(state.labels))
        for mask_runs in filter(None, (slice_state.unknown_runs, slice_state.manual_runs)):
            rle.validate_runs(mask_runs, shape, label_count=1)
