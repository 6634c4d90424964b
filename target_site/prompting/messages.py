"""The bodies of the prompt routes, and the messages between the API and the inference process."""

from typing import Annotated, Literal

from pydantic import Field

from shared.core.base_models import Id, Problem, RequestModel, ResponseModel, SliceIndex

MAX_CLICK_COUNT = 100  # for one label on one slice
MAX_CLASS_VALUE = 255

PixelIndex = Annotated[int, Field(ge=0, le=100_000)]
Runs = Annotated[
    list[int], Field(min_length=2, description="A slice in row-major order: value, count, value, count, ...")
]


class Pixel(RequestModel):
    row: PixelIndex
    column: PixelIndex


class ClickPoint(Pixel):
    is_positive: bool = Field(description="True for a click inside the structure, false for one outside")


class LabelPrompt(RequestModel):
    slice_index: SliceIndex
    label: int = Field(ge=1, le=MAX_CLASS_VALUE, description="The class value of the structure to change")


class SlicePrompt(LabelPrompt):
    runs: Runs = Field(description="The slice's current class values, run-length encoded")
    protected_runs: Runs | None = Field(None, description="The mask of the pixels that must not change")


class ClickPrompt(SlicePrompt):
    """A click, with the earlier clicks of its label on its slice."""

    kind: Literal["click"] = "click"
    clicks: list[ClickPoint] = Field(
        min_length=1, max_length=MAX_CLICK_COUNT, description="Oldest first. Only the last one is applied"
    )


class BoxPrompt(SlicePrompt):
    """A box around a lesion. Its bounds are inclusive."""

    kind: Literal["box"] = "box"
    top: PixelIndex
    left: PixelIndex
    bottom: PixelIndex
    right: PixelIndex


class PropagationPrompt(LabelPrompt):
    """A request to carry a lesion from `slice_index` through its other slices."""

    kind: Literal["propagation"] = "propagation"
    slices: dict[SliceIndex, Runs] = Field(description="The current class values of each non-empty slice")
    seed: Pixel | None = Field(None, description="A pixel of the lesion, if the slice has several lesions")
    fixed_slices: list[SliceIndex] = Field([], description="The indices of the slices that must not change")


type Prompt = ClickPrompt | BoxPrompt | PropagationPrompt


class PromptResult(ResponseModel):
    """The proposed class values. Nothing is stored."""

    model_id: str
    slices: dict[int, list[int]] = Field(description="The runs of each proposed slice, by slice index")


class InferenceRequest(RequestModel):
    case_id: Id
    model_id: Id
    prompt: Annotated[Prompt, Field(discriminator="kind")] | None  # None only loads the model and the image


class InferenceResponse(ResponseModel):
    outcome: PromptResult | Problem
