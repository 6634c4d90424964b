"""Regular expressions that validate input, and the error message for each."""

from shared.core.identifiers import ID_PATTERN

ONE_LINE = r"^[^\x00-\x1f\x7f]*$"
DATE_RANGE = r"^([0-9]{8}|([0-9]{8})?-([0-9]{8})?)$"
DICOM_UID = r"^[0-9]+(\.[0-9]+)+$"
IDEMPOTENCY_KEY = r"^[\x21-\x7e]{1,200}$"
AE_TITLE = r"^[!-\[\]-~]([ -\[\]-~]{0,14}[!-\[\]-~])?$"
HOST_NAME = r"^[A-Za-z0-9_.:-]{1,253}$"
SLUG = r"^[a-z0-9][a-z0-9_-]{0,39}$"

_DESCRIPTIONS = {
    AE_TITLE: "must be 1 to 16 printable ASCII characters, without a backslash or surrounding spaces",
    HOST_NAME: "must be a host name or an IP address",
    SLUG: "must be 1 to 40 lower-case letters, digits, hyphens or underscores",
    ID_PATTERN: "must be an ID such as case-0123456789ab",
    ONE_LINE: "must be one line of text without control characters",
    DATE_RANGE: "must be a date such as 20250131, or a range such as 20250101-20251231",
    DICOM_UID: "must be a DICOM UID, which is numbers separated by dots",
    IDEMPOTENCY_KEY: "must be 1 to 200 printable ASCII characters without spaces",
}


def describe_pattern(pattern: str) -> str:
    """Return the error message for a value that does not match `pattern`."""
    return _DESCRIPTIONS.get(pattern, "has an invalid format")
