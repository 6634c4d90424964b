"""Settings of the DICOM listener, its spool and outgoing associations."""

from pathlib import Path
from typing import Self

from pydantic import Field, field_validator, model_validator

from shared.core.patterns import AE_TITLE
from shared.net.dicom_senders import parse_senders
from shared.service.settings import Settings


class DicomSettings(Settings):
    """The listener is disabled unless `dicom_senders` is set."""

    dicom_senders: str = ""
    dicom_ae_title: str = Field("SFADA", pattern=AE_TITLE)
    dicom_host: str = "127.0.0.1"
    dicom_port: int = Field(11112, ge=1, le=65535)
    dicom_tls_certificate: Path | None = None
    dicom_tls_key: Path | None = None
    dicom_client_ca_file: Path | None = None
    dicom_destination_ca_file: Path | None = None
    dicom_timeout_seconds: float = Field(30, gt=0, le=3600)

    dicom_quiet_seconds: float = Field(30, ge=0, le=86_400)
    dicom_interrupted_seconds: float = Field(600, gt=0, le=86_400)
    dicom_retention_days: float = Field(14, gt=0, le=3650)
    dicom_spool_max_gib: float = Field(100, gt=0)

    @field_validator("dicom_senders")
    @classmethod
    def _validate_senders(cls, text: str) -> str:
        return text if parse_senders(text) else ""

    @model_validator(mode="after")
    def _validate_dicom_tls(self) -> Self:
        if bool(self.dicom_tls_certificate) != bool(self.dicom_tls_key):
            raise ValueError("SFADA_DICOM_TLS_CERTIFICATE and SFADA_DICOM_TLS_KEY must be set together")
        if self.dicom_client_ca_file and not self.dicom_tls_certificate:
            raise ValueError("SFADA_DICOM_CLIENT_CA_FILE requires SFADA_DICOM_TLS_CERTIFICATE")
        return self
