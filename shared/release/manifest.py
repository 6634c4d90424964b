"""The schema of a release's manifest, in every format version. It contains no patient-level data.

Format 2 extends format 1. Each field that it adds has a default that describes a format 1 release, so one
schema reads both. A target rejects unknown fields, so any further field needs a new `FORMAT_VERSION`.
"""

from datetime import date
from typing import Annotated, Final, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from shared.core.acquisition_terms import BodyPart, Contrast
from shared.core.base_models import Id, Line, Name, RequestModel, ResponseModel
from shared.core.channel_names import MAX_CHANNELS
from shared.learning.config.options import Projection, RecipeName
from shared.learning.config.plan import Plan
from shared.learning.heal.plan import GeneratorPlan, MemorisationScores

FORMAT_VERSION: Final = 2
MANIFEST: Final = "manifest.json"
SIGNATURE: Final = "manifest.sig"
WEIGHTS: Final = "weights.safetensors"
REFERENCES: Final = "references.safetensors"
FILE_NAMES: Final = (MANIFEST, SIGNATURE, WEIGHTS, REFERENCES)
GENERATOR: Final = "generator.safetensors"
CLICK_WEIGHTS: Final = "clicks.safetensors"  # added in format 2
OPTIONAL_FILE_NAMES: Final = (GENERATOR, CLICK_WEIGHTS)

MAX_MANIFEST_BYTES = 2**20
MAX_FILE_BYTES = 256 * 2**20
MIN_PATIENTS_PER_REFERENCE = 5

ArrayFileName = Literal[
    "weights.safetensors", "references.safetensors", "generator.safetensors", "clicks.safetensors"
]
Plane = Literal["axial", "coronal", "sagittal"]


class LabelEntry(RequestModel):
    name: Name
    value: int = Field(ge=1, le=65535, description="Its value in label-map files")
    aliases: tuple[Name, ...] = Field((), max_length=100)


class Acquisition(RequestModel):
    """The acquisition type that a model expects. A field is None if most cases do not specify it."""

    plane: Plane
    modality: Name | None = None
    sequence: Name | None = None
    contrast: Contrast | None = None
    body_part: BodyPart | None = None
    channel_names: tuple[Name, ...] = Field(
        (), max_length=MAX_CHANNELS, description="The image's channels, reference first. Empty: one channel"
    )

    def format_summary(self) -> str:
        """Return the known attributes as a comma-separated list."""
        sequences = [" + ".join(self.channel_names)] if self.channel_names else [self.sequence, self.contrast]
        return ", ".join(filter(None, [self.plane, self.modality, *sequences, self.body_part]))


class FileDigest(RequestModel):
    sha256: Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
    size: int = Field(ge=1, le=MAX_FILE_BYTES)


class GeneratorEntry(RequestModel):
    """The plan of HEAL's generator, and its memorisation test scores."""

    plan: GeneratorPlan
    training_patients: int
    held_out_patients: int
    likeness: MemorisationScores

    @property
    def objection(self) -> str | None:
        """The reason that publication is blocked, or None if the generator passed the test."""
        if not self.likeness.is_memorised:
            return None
        return (
            f"The generator has memorised patients, so this release cannot be published. "
            f"{self.likeness.format_summary()} Train one on more patients, or for fewer steps."
        )


class ReleaseDescription(RequestModel):
    """The manifest fields that training determines."""

    id: Id
    created: date
    plan: Plan
    labels: list[LabelEntry] = Field(min_length=1)
    acquisition: Acquisition
    recipe: RecipeName
    training_patients: int
    validation_patients: int
    validation_dice: dict[Name, float | None]
    patients_per_reference: dict[Projection, list[int]] = Field(
        description="0 marks the all-zero reference, which is a constant"
    )
    generator: GeneratorEntry | None = Field(None, description="Only where the source's admin asked for one")
    # Added in format 2.
    name: Name | None = None
    description: Line | None = None
    publisher: Name | None = Field(None, description="The institution, as it names itself")
    missing_channel_dice: dict[Name, Annotated[float, Field(ge=0, le=1)]] = Field(
        {}, description="Mean validation Dice without each channel"
    )

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.plan.classes != len(self.labels) + 1:
            raise ValueError("the network's classes do not match the labels")
        plan_names, acquisition_names = set(self.plan.channel_names), set(self.acquisition.channel_names)
        if max(len(plan_names), len(acquisition_names)) > 1 and plan_names != acquisition_names:
            raise ValueError("plan.channel_names does not match acquisition.channel_names")
        if self.min_patients_per_reference < MIN_PATIENTS_PER_REFERENCE:
            raise ValueError(f"a reference draws on fewer than {MIN_PATIENTS_PER_REFERENCE} patients")
        return self

    @property
    def title(self) -> str:
        """The release's name or else its labels, followed by its publisher if it states one."""
        name = self.name or ", ".join(label.name for label in self.labels)
        return f"{name} by {self.publisher}" if self.publisher else name

    @property
    def min_patients_per_reference(self) -> int:
        counts = self.patients_per_reference.values()
        return min((patients for row in counts for patients in row if patients), default=0)


class Manifest(ReleaseDescription):
    format_version: Literal[1, 2]
    files: dict[ArrayFileName, FileDigest]

    @model_validator(mode="after")
    def _validate_file_list(self) -> Self:
        expected = {WEIGHTS, REFERENCES, *([GENERATOR] if self.generator else [])}
        if set(self.files) - {CLICK_WEIGHTS} != expected:
            raise ValueError(f"its files must be {', '.join(sorted(expected))}")
        return self

    @property
    def has_click_model(self) -> bool:
        return CLICK_WEIGHTS in self.files


class ReleaseListing(ResponseModel):
    """An entry of the publisher's release list, which is ordered newest first."""

    id: Id
    withdrawn: bool
