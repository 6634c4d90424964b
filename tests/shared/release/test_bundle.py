import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from shared.core.errors import SfadaError
from shared.learning.config.plan import Plan
from shared.release import signing
from shared.release.bundle import create_bundle, fetch_bundle, read_bundle_archive
from shared.release.manifest import FILE_NAMES, MANIFEST, SIGNATURE, WEIGHTS, ReleaseDescription

SIGNING_KEY = bytes(range(32))
PUBLIC_KEY = signing.derive_public_key(SIGNING_KEY)


def create_description(**changes):
    fields = {
        "id": "release-0123456789ab",
        "created": "2027-01-01",
        "plan": Plan(classes=2),
        "labels": [{"name": "GTV", "value": 1}],
        "acquisition": {"plane": "axial"},
        "recipe": "fast",
        "training_patients": 8,
        "validation_patients": 2,
        "validation_dice": {"GTV": 0.8},
        "patients_per_reference": {"foreground": [0, 5, 7]},
    }
    return ReleaseDescription(**fields | changes)


BUNDLE = create_bundle(
    create_description(),
    {"w": np.arange(6, dtype="f4")},
    {"foreground": np.ones((3, 256), "f4")},
    SIGNING_KEY,
)


def fetch_from_files(files, public_key=PUBLIC_KEY):
    return fetch_bundle(lambda name, size: files[name][:size], public_key)


def sign_modified_manifest(change):
    manifest = json.loads(BUNDLE.files[MANIFEST])
    change(manifest)
    manifest_json = json.dumps(manifest).encode()
    return {
        **BUNDLE.files,
        MANIFEST: manifest_json,
        SIGNATURE: signing.sign_manifest(manifest_json, SIGNING_KEY),
    }


def test_unmodified_release_is_accepted():
    assert fetch_from_files(BUNDLE.files).load_arrays(WEIGHTS)["w"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", FILE_NAMES)
@given(data=st.data())
def test_single_byte_corruption_is_rejected(name, data):
    content = bytearray(BUNDLE.files[name])
    content[data.draw(st.integers(0, len(content) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(SfadaError, match=r"signature|not the file"):
        fetch_from_files({**BUNDLE.files, name: bytes(content)})


@pytest.mark.parametrize(
    "change", [lambda content: content + b"\0", lambda content: content[:-1], lambda _: b""]
)
@pytest.mark.parametrize("name", FILE_NAMES)
def test_file_with_wrong_length_is_rejected(name, change):
    with pytest.raises(SfadaError, match=r"signature|not the file"):
        fetch_from_files({**BUNDLE.files, name: change(BUNDLE.files[name])})


def test_signature_from_other_key_is_rejected():
    with pytest.raises(SfadaError, match="another key"):
        fetch_from_files(BUNDLE.files, signing.derive_public_key(signing.generate_signing_key()))


def test_unknown_format_version_is_reported():
    with pytest.raises(SfadaError, match=r"format version 3.*Upgrade"):
        fetch_from_files(
            sign_modified_manifest(lambda manifest: manifest.update(format_version=3, new_field=1))
        )


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["plan"].update(classes=10**9),
        lambda manifest: manifest["plan"].update(crop=2**20),
        lambda manifest: manifest["plan"].update(pixel_mm=1e-6),
        lambda manifest: manifest["plan"].update(widths=[10**6] * 5),
        lambda manifest: manifest["files"][WEIGHTS].update(size=2**40),
        lambda manifest: manifest["files"].update({"../signing.key": manifest["files"][WEIGHTS]}),
    ],
)
def test_out_of_range_manifest_is_rejected_before_arrays_are_fetched(change):
    files = sign_modified_manifest(change)
    with pytest.raises(SfadaError, match="manifest is not valid"):
        fetch_from_files({name: files[name] for name in (MANIFEST, SIGNATURE)})


@pytest.mark.parametrize("counts", [[4, 9], [0], []])
def test_description_rejects_reference_below_minimum_patient_count(counts):
    with pytest.raises(ValidationError, match="fewer than 5 patients"):
        create_description(patients_per_reference={"foreground": counts})


def test_archive_reader_verifies_signature_and_detects_truncation(tmp_path):
    path = tmp_path / "release.zip"
    path.write_bytes(BUNDLE.to_archive())
    assert read_bundle_archive(path, PUBLIC_KEY) == BUNDLE
    with pytest.raises(SfadaError, match="another key"):
        read_bundle_archive(path, signing.derive_public_key(signing.generate_signing_key()))
    path.write_bytes(BUNDLE.to_archive()[:-200])
    with pytest.raises(SfadaError, match="missing or damaged"):
        read_bundle_archive(path, PUBLIC_KEY)


GENERATOR_ENTRY = {
    "plan": {"width": 32, "sampling_steps": 5, "samples": 4},
    "training_patients": 7,
    "held_out_patients": 3,
    "likeness": {"training": 0.2, "held_out": 0.2, "best_gap": 0},
}


@pytest.mark.parametrize(
    ("plan", "listed"), [({}, False), ({"width": 10**6}, True), ({"samples": 999}, True)]
)
def test_generator_entry_requires_listed_file_and_valid_plan(plan, listed):
    def add_generator(manifest):
        manifest["generator"] = GENERATOR_ENTRY | {"plan": GENERATOR_ENTRY["plan"] | plan}
        if listed:
            manifest["files"]["generator.safetensors"] = manifest["files"][WEIGHTS]

    with pytest.raises(SfadaError, match=next(iter(plan), "its files must be")):
        fetch_from_files(sign_modified_manifest(add_generator))


def test_format_1_manifest_without_format_2_fields_is_accepted():
    def convert_to_format_1(manifest):
        manifest.update(format_version=1, plan={"classes": 2}, acquisition={"plane": "axial"})
        del manifest["missing_channel_dice"]

    manifest = fetch_from_files(sign_modified_manifest(convert_to_format_1)).manifest
    assert (manifest.format_version, manifest.plan, manifest.missing_channel_dice) == (1, Plan(2), {})


def test_plan_and_acquisition_must_name_same_channels():
    with pytest.raises(ValidationError, match="channel_names"):
        create_description(plan=Plan(2, channel_names=("T1", "T2")))
