"""The JSON of MONAI Label's protocol. Unknown request fields are ignored, since plugins send many."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from shared.core.errors import InvalidInputError, format_validation_errors

STRATEGY = "worklist"
DRAFT_MODEL, CLICK_MODEL = "draft", "clicks"
# The plugin submits the name of the selected model, which is its only way to express an approval.
APPROVAL_MODEL = "accept-unchanged"
# A segment that frames each requested slice. It is removed from a submission.
FRAME_SEGMENT = "slices to review"
MAX_POINT_COUNT = 1000

VoxelIndex = Annotated[int, Field(ge=-100_000, le=100_000)]
Points = Annotated[list[tuple[VoxelIndex, VoxelIndex, VoxelIndex]], Field(max_length=MAX_POINT_COUNT)]


class ClickParameters(BaseModel):
    """All current points of one segment, as (I, J, K)."""

    label: str
    foreground: Points = []
    background: Points = []
    slice: int | None = None  # the only K index that the plugin replaces
    roi: list[VoxelIndex] | None = Field(None, min_length=6, max_length=6)  # the ranges of I, J and K


class SegmentInfo(BaseModel):
    name: str
    idx: int  # the voxel value


class SubmissionParameters(BaseModel):
    label_info: list[SegmentInfo] = Field([], max_length=1000)
    model: str | None = None


def parse_parameters[Model: BaseModel](model_class: type[Model], text: str) -> Model:
    """Parse the JSON form field `params`, or raise `InvalidInputError`."""
    try:
        return model_class.model_validate_json(text)
    except ValidationError as error:
        raise InvalidInputError(f"params: {format_validation_errors(error.errors())}") from None


def describe_models(label_names: list[str]) -> dict[str, Any]:
    """Return the `models` of the server's description. The plugin runs the first one on each new sample."""
    models = {
        DRAFT_MODEL: ("segmentation", 3, "Load the model's draft. This replaces your edits."),
        APPROVAL_MODEL: ("segmentation", 3, "Select this before Submit if the framed slices need no change."),
        # With dimension 2, the plugin replaces only the clicked slice, so brush work on others is kept.
        CLICK_MODEL: ("deepgrow", 2, "Correct the draft of a framed slice with points and a box."),
    }
    return {
        name: {"type": kind, "labels": label_names, "dimension": dimension, "description": text, "config": {}}
        for name, (kind, dimension, text) in models.items()
    }
