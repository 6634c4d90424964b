"""Derive the sequence, contrast, body part, scanner and protocol of a series from its DICOM tags."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from pydicom.dataset import Dataset

from shared.core.acquisition_terms import BodyPart, Contrast, SequenceName
from shared.core.errors import SfadaError
from shared.imaging.dicom.tags import get_ascii, get_float, get_functional_group, get_items, get_text


class AcquisitionTags(NamedTuple):
    """The classification of a series. A field is None if the tags are inconclusive."""

    sequence: SequenceName | None
    contrast: Contrast | None
    body_part: BodyPart | None
    scanner: str | None
    protocol: str | None


# Timing parameters do not identify these, so the description takes precedence. The first match applies.
_SPECIAL_SEQUENCE_PATTERNS: dict[SequenceName, str] = {
    "ADC": "e?adc",
    "DWI": "[es]?dwi|dti|diff|diffusion|tracew",
    "SWI": "swi|swip|swan",
    "MRA": "mra|tof|angio",
    "perfusion": "perf|perfusion|dsc|(?:3d)?p?c?asl",
}
_T1_PATTERN = "(?:[23]d|[es]|ce)?t1(?![0-9])[a-z0-9]*"
_WEIGHTING_PATTERNS: dict[SequenceName, str] = {
    "FLAIR": "(?<!t1 )(?<!t1w )(?:[23]d|[es]|t2w?)?flair|dark fluid",
    "STIR": "(?:t2w?)?stir",
    "T2*": r"t2w? ?(?:\*|star)",
    "T1": f"{_T1_PATTERN}|mp ?rage|f?spgr|bravo|vibe|lava|thrive",
    "T2": "(?:[23]d|[es])?t2(?![0-9])[a-z0-9]*",
    "PD": "pdw?",
}
_ACQUISITION_CONTRASTS: dict[str, SequenceName] = {
    "T1": "T1",
    "T2": "T2",
    "T2_STAR": "T2*",
    "PROTON_DENSITY": "PD",
    "FLUID_ATTENUATED": "FLAIR",
    "STIR": "STIR",
    "DIFFUSION": "DWI",
    "PERFUSION": "perfusion",
}
_UNENHANCED_PATTERN = (
    "(?:t1w?)?pre(?:contrast|gd|gad)?|native?|(?:non?|without|wo|w o) ?(?:contrast|gd|gad)|平扫"
)
_ENHANCED_PATTERN = (
    r"(?:t1w?)?post(?:contrast|gd|gad)?|gd|gad|gado[a-z]*|ce|km|contrast|"
    r"t1w?(?:c|ce|gd)|cet1w?|\+ c|c \+|增强"
)
_NO_AGENT_VALUES = {"", "0", "n", "no", "none", "na", "n/a", "-", "no contrast", "without contrast"}
# One region for brain, head and neck: scanners tag a nasopharyngeal protocol with any of them.
_BODY_PART_PATTERNS: dict[BodyPart, str] = {
    "head and neck": "brain|head|(?:head)?neck|skull|face|orbits?|(?:naso|oro|hypo)?pharynx|larynx|parotid",
    "spine": "(?:c|t|l|s|ct|tl|ls)?spine|lumbar",
    "chest": "chest|thorax|lung|heart|mediastinum",
    "breast": "breast",
    "abdomen": "abdomen|liver|kidney|pancreas",
    "pelvis": "pelvis|prostate|rectum|cervix|uterus|bladder",
    "extremity": "extremity|arm|forearm|leg|thigh|calf|knee|ankle|foot|hip|shoulder|elbow|wrist|hand|femur",
}


def derive_acquisition(header: Dataset, frame_index: int) -> AcquisitionTags:
    """Classify the image in `header`. `frame_index` selects the functional groups of an enhanced image."""
    per_frame = get_items(header, "PerFrameFunctionalGroupsSequence")
    frame = per_frame[frame_index] if per_frame else Dataset()
    description = _split_words(get_text(header, "SeriesDescription"))
    sequence = _derive_sequence(header, frame, description) if get_ascii(header, "Modality") == "MR" else None
    contrast = _derive_contrast(header, description) if sequence == "T1" else None
    return AcquisitionTags(
        sequence,
        contrast,
        _derive_body_part(header, frame, description),
        _describe_scanner(header),
        _describe_protocol(header, frame),
    )


def _describe_scanner(header: Dataset) -> str | None:
    """Return the manufacturer, model, field strength and station, such as "SIEMENS Skyra 3 T MR01"."""
    field_tesla = round(_get_float_or_zero(header, "MagneticFieldStrength"), 1)
    return _join_printable(
        get_text(header, "Manufacturer"),
        get_text(header, "ManufacturerModelName"),
        f"{field_tesla:g} T" if field_tesla else "",
        get_text(header, "StationName"),
    )


def _describe_protocol(header: Dataset, frame: Dataset) -> str | None:
    """Return the technique and receive coil, such as "2D SE HeadNeck_20". Timing varies between patients."""
    return _join_printable(
        get_ascii(header, "MRAcquisitionType"),
        get_ascii(header, "ScanningSequence").replace("\\", "/") or get_ascii(header, "EchoPulseSequence"),
        get_text(get_functional_group(header, frame, "MRReceiveCoilSequence"), "ReceiveCoilName"),
    )


def _join_printable(*values: str) -> str | None:
    """Join the non-empty `values`, each limited to the 64 printable characters of a Long String."""
    printable_values = ("".join(filter(str.isprintable, value[:64])) for value in values)
    return " ".join(filter(None, printable_values)) or None


def _derive_sequence(header: Dataset, frame: Dataset, description: str) -> SequenceName | None:
    image_type = _split_words(get_ascii(header, "ImageType"))
    if special_sequences := _find_terms(_SPECIAL_SEQUENCE_PATTERNS, f"{description} / {image_type}"):
        return special_sequences[0]
    if _get_float_or_zero(header, "DiffusionBValue"):
        return "DWI"
    named_sequences = _find_terms(_WEIGHTING_PATTERNS, description)
    described_sequence = (
        named_sequences[0] if named_sequences and named_sequences[:2] != ["T1", "T2"] else None
    )
    declared_sequence = _ACQUISITION_CONTRASTS.get(get_ascii(header, "AcquisitionContrast"))

    timing, echo, modifier = (
        get_functional_group(header, frame, keyword)
        for keyword in ("MRTimingAndRelatedParametersSequence", "MREchoSequence", "MRModifierSequence")
    )
    repetition_ms = _get_float_or_zero(timing, "RepetitionTime")
    echo_ms = _get_float_or_zero(echo, "EffectiveEchoTime") or _get_float_or_zero(header, "EchoTime")
    inversion_ms = _get_float_or_zero(modifier, "InversionTimes") or _get_float_or_zero(
        header, "InversionTime"
    )
    techniques = set(
        re.findall(
            "[A-Z]+", f"{get_ascii(header, 'ScanningSequence')} {get_ascii(header, 'EchoPulseSequence')}"
        )
    )
    if not (repetition_ms and echo_ms) or "EP" in techniques:
        return described_sequence or declared_sequence
    if techniques & {"GR", "GRADIENT"} or repetition_ms < 200:
        is_spoiled = "SP" in get_ascii(header, "SequenceVariant").split("\\")
        is_t1 = echo_ms <= 8 and (is_spoiled or inversion_ms > 0)
        return described_sequence or declared_sequence or ("T1" if is_t1 else None)
    return (
        _classify_spin_echo(repetition_ms, echo_ms, inversion_ms) or described_sequence or declared_sequence
    )


def _classify_spin_echo(repetition_ms: float, echo_ms: float, inversion_ms: float) -> SequenceName | None:
    """Classify a spin echo by its timing. Return None between the typical ranges at 1.5 and 3 T."""
    if repetition_ms < 1000:
        return "T1" if echo_ms <= 30 else None
    if inversion_ms >= 1500:
        return "FLAIR" if echo_ms >= 60 else None
    if inversion_ms >= 400:
        return "T1" if echo_ms <= 40 else None
    if inversion_ms >= 100:
        return "STIR"
    if echo_ms >= 60:
        return "T2"
    return "PD" if repetition_ms >= 1800 and echo_ms <= 45 else None


def _derive_contrast(header: Dataset, description: str) -> Contrast:
    # Some scanners copy the agent into every series of a study, so an explicit "pre" takes precedence.
    if _contains_word(_UNENHANCED_PATTERN, description):
        return "unenhanced"
    has_agent = get_ascii(header, "ContrastBolusAgent").casefold() not in _NO_AGENT_VALUES
    if (
        has_agent
        or get_items(header, "ContrastBolusAgentSequence")
        or _get_float_or_zero(header, "ContrastBolusVolume")
    ):
        return "enhanced"
    return "enhanced" if _contains_word(_ENHANCED_PATTERN, description) else "unenhanced"


def _derive_body_part(header: Dataset, frame: Dataset, description: str) -> BodyPart | None:
    regions = get_items(get_functional_group(header, frame, "FrameAnatomySequence"), "AnatomicRegionSequence")
    tag_values = [
        get_ascii(header, "BodyPartExamined"),
        *(get_ascii(region, "CodeMeaning") for region in regions),
    ]
    for words in (*map(_split_words, tag_values), description):
        if len(body_parts := _find_terms(_BODY_PART_PATTERNS, words)) == 1:
            return body_parts[0]
    return None


def _split_words(value: str) -> str:
    """Return the lower-case words of `value`, separated by single spaces. `+` and `*` count as words."""
    return " ".join(re.findall(r"[a-z0-9]+|[+*]|增强|平扫", value.casefold()))


def _contains_word(pattern: str, words: str) -> bool:
    return re.search(f"(?<![^ ])(?:{pattern})(?![^ ])", words) is not None


def _find_terms[Term](patterns: Mapping[Term, str], words: str) -> list[Term]:
    return [term for term, pattern in patterns.items() if _contains_word(pattern, words)]


def _get_float_or_zero(dataset: Dataset, keyword: str) -> float:
    """Return the tag's first value, or 0 if it is absent or malformed: no import depends on these tags."""
    try:
        if keyword in ("EffectiveEchoTime", "InversionTimes", "DiffusionBValue"):  # binary floats
            return float(np.ravel(dataset.get(keyword) or 0)[0])
        return get_float(dataset, keyword) or 0.0
    except SfadaError, ValueError:
        return 0.0
