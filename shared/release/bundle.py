"""Creating, verifying and archiving the files of a release."""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from shared.core.errors import InvalidInputError
from shared.core.filesystem import atomic_directory
from shared.release import signing
from shared.release.manifest import (
    CLICK_WEIGHTS,
    FORMAT_VERSION,
    GENERATOR,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    REFERENCES,
    SIGNATURE,
    WEIGHTS,
    FileDigest,
    Manifest,
    ReleaseDescription,
)

Arrays = dict[str, NDArray[Any]]
# Takes a file name and a byte limit, and returns at most that many bytes of the file.
FetchFile = Callable[[str, int], bytes]


@dataclass(frozen=True)
class Bundle:
    """A release's parsed manifest, and the content of all its files by name."""

    manifest: Manifest
    files: Mapping[str, bytes]

    def load_arrays(self, name: str) -> Arrays:
        """Deserialise the safetensors file `name`."""
        try:
            return safetensors.numpy.load(self.files[name])
        except SafetensorError, KeyError:
            raise InvalidInputError(f"The release's {name} cannot be read as NumPy safetensors.") from None

    def save(self, directory: Path) -> None:
        """Write the files to `directory`, replacing it atomically."""
        with atomic_directory(directory) as partial:
            for name, content in self.files.items():
                (partial / name).write_bytes(content)

    def to_archive(self) -> bytes:
        """Return the files as an uncompressed zip archive."""
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in self.files.items():
                archive.writestr(zipfile.ZipInfo(name), content)
        return buffer.getvalue()


def create_bundle(
    description: ReleaseDescription,
    weights: Arrays,
    references: Arrays,
    signing_key: bytes,
    generator: Arrays | None = None,
    click_weights: Arrays | None = None,
) -> Bundle:
    """Serialise the arrays, and sign a manifest that lists their digests with `signing_key`."""
    arrays_by_file = {
        WEIGHTS: weights,
        REFERENCES: references,
        GENERATOR: generator,
        CLICK_WEIGHTS: click_weights,
    }
    files = {
        name: safetensors.numpy.save(arrays) for name, arrays in arrays_by_file.items() if arrays is not None
    }
    digests = {name: _compute_digest(content) for name, content in files.items()}
    manifest = Manifest.model_validate(
        {**dict(description), "format_version": FORMAT_VERSION, "files": digests}
    )
    manifest_json = manifest.model_dump_json(indent=1).encode()
    return Bundle(
        manifest,
        {MANIFEST: manifest_json, SIGNATURE: signing.sign_manifest(manifest_json, signing_key), **files},
    )


def fetch_bundle(fetch_file: FetchFile, public_key: str) -> Bundle:
    """Fetch a release, verifying the manifest's signature first and then each file's digest.

    Every transport loads releases through this function.
    """
    files = {name: fetch_file(name, MAX_MANIFEST_BYTES) for name in (MANIFEST, SIGNATURE)}
    manifest = signing.parse_verified_manifest(files[MANIFEST], files[SIGNATURE], public_key)
    for name, expected in manifest.files.items():
        files[name] = content = fetch_file(name, expected.size + 1)
        if len(content) != expected.size or _compute_digest(content) != expected:
            raise InvalidInputError(f"The release's {name} is not the file that the source signed.")
    return Bundle(manifest, files)


def read_bundle_directory(directory: Path, public_key: str) -> Bundle:
    """Read and verify the release in `directory`."""
    return fetch_bundle(lambda name, _: (directory / name).read_bytes(), public_key)


def read_bundle_archive(path: Path, public_key: str) -> Bundle:
    """Read and verify the release in the zip archive at `path`."""

    def fetch_file(name: str, size: int) -> bytes:
        try:
            with zipfile.ZipFile(path) as archive, archive.open(name) as member:
                return member.read(size)
        except zipfile.BadZipFile, zlib.error, KeyError, EOFError, NotImplementedError, RuntimeError:
            raise InvalidInputError(
                f"The release file is incomplete: its {name} is missing or damaged."
            ) from None

    return fetch_bundle(fetch_file, public_key)


def _compute_digest(content: bytes) -> FileDigest:
    return FileDigest(sha256=hashlib.sha256(content).hexdigest(), size=len(content))
