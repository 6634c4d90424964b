"""Settings common to the source and target sites."""

import socket
from pathlib import Path
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator
from sqlalchemy import make_url

from shared.core.base_settings import CommonSettings
from shared.learning.config.options import DevicePreference
from shared.net.transport import validate_secure_url


class Settings(CommonSettings):
    database_url: SecretStr | None = None
    database_password: SecretStr | None = None
    import_root: Path | None = None

    host: str = "127.0.0.1"
    port: int = Field(ge=1, le=65535)
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    hostname: str | None = Field(None, pattern=r"^[\w:-]{1,63}(\.[\w-]{1,63})*$")
    metrics_token: SecretStr | None = Field(None, min_length=20)

    device: DevicePreference = "auto"
    worker_name: str = Field(default_factory=socket.gethostname, pattern=r"^[\w.-]+$")
    worker_timeout_seconds: float = Field(60, gt=0)

    encoder_directory: Path | None = None
    cache_max_gib: float = Field(20, ge=0)

    pacs_url: str | None = None
    pacs_username: str | None = None
    pacs_password: SecretStr | None = None
    pacs_token: SecretStr | None = None
    pacs_token_file: Path | None = None
    pacs_oauth_token_url: str | None = None
    pacs_oauth_client_id: str | None = None
    pacs_oauth_client_secret: SecretStr | None = None
    pacs_oauth_scope: str | None = None
    pacs_ca_file: Path | None = None
    pacs_timeout_seconds: float = Field(60, gt=0)

    @model_validator(mode="after")
    def _check_tls_pair(self) -> Self:
        if bool(self.tls_certificate) != bool(self.tls_key):
            raise ValueError("SFADA_TLS_CERTIFICATE and SFADA_TLS_KEY must be set together")
        return self

    @field_validator("pacs_oauth_token_url")
    @classmethod
    def _check_token_url(cls, url: str | None) -> str | None:
        if url is not None:
            validate_secure_url(url)
        return url

    @model_validator(mode="after")
    def _check_pacs_authentication(self) -> Self:
        oauth_values = (self.pacs_oauth_token_url, self.pacs_oauth_client_id, self.pacs_oauth_client_secret)
        if any(oauth_values) and not all(oauth_values):
            raise ValueError(
                "set all of SFADA_PACS_OAUTH_TOKEN_URL, SFADA_PACS_OAUTH_CLIENT_ID and "
                "SFADA_PACS_OAUTH_CLIENT_SECRET, or none"
            )
        if sum(map(bool, (self.pacs_token, self.pacs_token_file, self.pacs_oauth_token_url))) > 1:
            raise ValueError(
                "set only one of SFADA_PACS_TOKEN, SFADA_PACS_TOKEN_FILE and SFADA_PACS_OAUTH_TOKEN_URL"
            )
        return self

    @property
    def api_certificate(self) -> Path | None:
        """The configured certificate, else the self-signed one for `hostname`, else None."""
        generated = self.data / "tls" / "api.pem" if self.hostname and not self.behind_proxy else None
        return self.tls_certificate or generated

    @property
    def database(self) -> str:
        """The SQLAlchemy URL of the database, including its password."""
        if self.database_url is None:
            return f"sqlite:///{self.data / 'site.db'}"
        url = self.database_url.get_secret_value().replace("postgresql://", "postgresql+psycopg://", 1)
        if self.database_password and url.startswith("postgresql") and make_url(url).password is None:
            password = self.database_password.get_secret_value()
            return make_url(url).set(password=password).render_as_string(hide_password=False)
        return url
