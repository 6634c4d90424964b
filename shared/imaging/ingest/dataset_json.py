"""Parse dataset.json, in sfada's schema and in those of nnU-Net v1 and v2."""

from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shared.core.channel_names import normalise_channel_names
from shared.core.errors import InvalidInputError
from shared.core.json_input import parse_json
from shared.imaging.model.labels import Label, normalise_name
from shared.imaging.model.limits import MAX_HEADER_BYTES, MAX_STRUCTURES, check_limit

_MODALITIES = {"ct": "CT", "mr": "MR", "mri": "MR", "pt": "PT", "pet": "PT"}
# nnU-Net's channel names also select its normalisation schemes.
_NORMALISATION_SCHEMES = frozenset({"zscore", "nonorm", "rescaleto01", "rgbto01"})


def _parse_case_name(item: Any) -> Any:
    """Return the file name in an nnU-Net v1 case entry, which is a path or `{"image": path}`."""
    path = item.get("image") if isinstance(item, dict) else item
    return PurePosixPath(path).name if isinstance(path, str) else path


CaseName = Annotated[str, BeforeValidator(_parse_case_name)]


class DatasetJson(BaseModel):
    """The validated content of dataset.json."""

    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    labels: dict[str, Annotated[int | list[int] | str, Field(union_mode="left_to_right")]] = {}
    aliases: dict[str, list[str]] = {}
    regions: dict[str, list[int] | int] = {}
    patients: dict[str, str] = {}
    train: list[CaseName] = []
    test: list[CaseName] = []
    sequence: str | None = None
    modality: dict[str, str] | str = Field({}, validation_alias=AliasChoices("channel_names", "modality"))

    @property
    def channels(self) -> list[str]:
        return [self.modality] if isinstance(self.modality, str) else list(self.modality.values())

    def get_channel_names(self) -> tuple[str, ...]:
        """Return the canonical channel names by index, or () unless there are several."""
        if isinstance(self.modality, str) or len(self.modality) < 2:
            return ()
        keys = [str(index) for index in range(len(self.modality))]
        if set(self.modality) != set(keys):
            raise InvalidInputError(f"dataset.json must number its channels from 0 to {keys[-1]}.")
        try:
            return normalise_channel_names(self.modality[key] for key in keys)
        except InvalidInputError as error:
            raise InvalidInputError(f"dataset.json: {error}") from None

    def get_modality_and_sequence(self) -> tuple[str | None, str | None]:
        """Return the modality and the sequence name of a single channel, each None if unspecified."""
        if self.get_channel_names():
            return None, None
        channel = self.channels[0] if self.channels else ""
        modality = _MODALITIES.get(normalise_name(channel))
        channel_sequence = None if modality or normalise_name(channel) in _NORMALISATION_SCHEMES else channel
        return modality, self.sequence or channel_sequence or None

    def get_labels_and_regions(self) -> tuple[list[Label], dict[str, list[int]]]:
        """Return the labels sorted by value, and the label values of each region."""
        entries: list[tuple[str, list[int]]] = []
        for name, value in self.labels.items():
            if not isinstance(value, str):
                entries.append((name, _ensure_list(value)))
            elif name.isdecimal():  # nnU-Net v1 maps value to name
                entries.append((value, [int(name)]))
            else:
                raise InvalidInputError(
                    f'dataset.json: the label "{name}" has the value "{value}", not a whole number.'
                )
        if any(normalise_name(name) == "ignore" for name, _ in entries):
            raise InvalidInputError(
                'dataset.json has an "ignore" label. Partly labelled volumes cannot be imported from a '
                "data directory: those voxels would be learnt as a structure."
            )
        if any(normalise_name(name) == "background" and values != [0] for name, values in entries):
            raise InvalidInputError('dataset.json: "background" must have the value 0.')
        entries = [(name, values) for name, values in entries if values != [0]]
        regions = {name: _ensure_list(values) for name, values in self.regions.items()}
        named_values = [(name, values[0]) for name, values in entries if len(values) == 1]
        if len(named_values) < len(entries):  # nnU-Net's regions: a label may be a list of values
            regions = dict(entries) | regions
            unnamed_values = {value for _, values in entries for value in values} - {
                value for _, value in named_values
            }
            named_values += [(f"label {value}", value) for value in unnamed_values - {0}]
        labels = [
            Label(name, value, tuple(self.aliases.get(name, ())))
            for name, value in sorted(named_values, key=lambda pair: pair[1])
        ]
        _validate_labels(labels, regions, self.aliases)
        return labels, regions


def _ensure_list(values: int | list[int]) -> list[int]:
    return [values] if isinstance(values, int) else values


def _validate_labels(
    labels: list[Label], regions: dict[str, list[int]], aliases: dict[str, list[str]]
) -> None:
    check_limit(len(labels), MAX_STRUCTURES, "labels")
    values = {label.value for label in labels}
    label_text = ", ".join(f"{label.name} = {label.value}" for label in labels)
    if len(values) < len(labels) or len({normalise_name(label.name) for label in labels}) < len(labels):
        raise InvalidInputError(f"dataset.json: two labels share a name or a value ({label_text}).")
    if any(not label.name or not 0 < label.value < 2**16 for label in labels):
        raise InvalidInputError(
            f"dataset.json: each label needs a name and a value from 1 to 65535 ({label_text})."
        )
    for name, members in regions.items():
        if not members or (labels and not values.issuperset(members)):
            raise InvalidInputError(
                f'dataset.json: the region "{name}" is {members}, but the labels are {label_text}.'
            )
    if unknown := set(aliases) - {label.name for label in labels}:
        raise InvalidInputError(
            f"dataset.json gives aliases for {', '.join(sorted(unknown))}, not among its labels."
        )


def _reject_conflicting_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged and merged[key] != value:
            raise InvalidInputError(f'dataset.json gives "{key}" twice, with different values.')
        merged[key] = value
    return merged


def read_dataset_json(path: Path) -> DatasetJson:
    """Read and validate the dataset.json at `path`. Top-level keys are case-insensitive."""
    check_limit(path.stat().st_size, MAX_HEADER_BYTES, "bytes of dataset.json")
    content = parse_json(path.read_bytes(), "dataset.json", _reject_conflicting_keys)
    if not isinstance(content, dict):
        raise InvalidInputError("dataset.json must hold one JSON object.")
    non_null_items = [(key, value) for key, value in content.items() if value is not None]
    try:
        return DatasetJson.model_validate(
            _reject_conflicting_keys([(key.strip().lower(), value) for key, value in non_null_items])
        )
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"][:2]))
        raise InvalidInputError(f'dataset.json: "{location}" is invalid. {first_error["msg"]}.') from None
