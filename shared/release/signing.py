"""Ed25519 keys, and signatures over the exact bytes of a manifest."""

import json
from base64 import b64decode, b64encode

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import ValidationError

from shared.core.errors import InvalidInputError, format_validation_errors
from shared.release.manifest import FORMAT_VERSION, Manifest


def generate_signing_key() -> bytes:
    """Return a new raw 32-byte Ed25519 private key."""
    return Ed25519PrivateKey.generate().private_bytes_raw()


def derive_public_key(signing_key: bytes) -> str:
    """Return the base64-encoded public key of `signing_key`."""
    public_key = Ed25519PrivateKey.from_private_bytes(signing_key).public_key()
    return b64encode(public_key.public_bytes_raw()).decode()


def sign_manifest(manifest: bytes, signing_key: bytes) -> bytes:
    """Return the detached signature of the `manifest` bytes."""
    return Ed25519PrivateKey.from_private_bytes(signing_key).sign(manifest)


def parse_verified_manifest(manifest: bytes, signature: bytes, public_key: str) -> Manifest:
    """Verify `signature` against the base64 `public_key`, and only then parse `manifest`."""
    try:
        Ed25519PublicKey.from_public_bytes(b64decode(public_key)).verify(signature, manifest)
    except InvalidSignature:
        raise InvalidInputError(
            "The release's signature does not match the key in the invitation: it was changed, or another "
            "key signed it. If the source has a new key, ask for a new invitation."
        ) from None
    try:
        return Manifest.model_validate_json(manifest)
    except ValidationError as error:
        if any(field_error["loc"] == ("format_version",) for field_error in error.errors()):
            format_version = json.loads(manifest).get("format_version")
            raise InvalidInputError(
                f"The release has format version {format_version}, and this program reads "
                f"versions 1 to {FORMAT_VERSION}. Upgrade sfada."
            ) from None
        raise InvalidInputError(
            f"The release's manifest is not valid: {format_validation_errors(error.errors())}"
        ) from None
