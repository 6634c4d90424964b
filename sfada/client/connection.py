"""HTTP transport to one site: responses are parsed into models, and error responses raise `SiteError`."""

import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, Self

import httpx
from pydantic import BaseModel

from shared.core.base_models import Page
from shared.core.errors import InvalidInputError, SfadaError, get_error_type
from shared.net.transport import create_client_ssl_context


class SiteError(SfadaError):
    """An error response from a site, or a failure to reach it.

    Each instance also has the type that its `code` names, such as `NotFoundError`.
    """


def create_site_error(status: int, detail: str, code: str | None = None) -> SiteError:
    """Restore the exception that a problem response describes."""
    error_type: type = get_error_type(status, code)
    error = _derive_site_error_type(error_type)(detail)
    error.status, error.code = status, code or error.code
    return error


@cache
def _derive_site_error_type(error_type: type[SfadaError]) -> type[SiteError]:
    return type(error_type.__name__, (SiteError, error_type), {"__module__": __name__})


class Connection:
    """An authenticated HTTP session with the `/v1` API of the site at `url`."""

    def __init__(self, url: str, token: str, ca_file: Path | None = None) -> None:
        try:
            scheme = httpx.URL(url).scheme
        except httpx.InvalidURL:
            scheme = ""
        if scheme not in ("http", "https"):
            raise InvalidInputError(f"Expected a site address such as http://127.0.0.1:8100, got {url}.")
        if not (token.isascii() and token.isprintable() and token.strip()):
            raise InvalidInputError(
                "The token is malformed. Use the token that `init` printed or an admin issued."
            )
        uses_tls = scheme == "https"
        self.url = url
        self.http = httpx.Client(
            base_url=url.rstrip("/") + "/v1",
            headers={"Authorization": f"Bearer {token.strip()}"},
            # For plain HTTP, skip loading the CA bundle, which doubles a command's run time.
            verify=create_client_ssl_context(ca_file=ca_file)
            if uses_tls
            else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            trust_env=uses_tls,
            # No read timeout: the response to an upload arrives after all its cases are imported.
            timeout=httpx.Timeout(None, connect=10),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    def request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        """Send a request to `path` under `/v1`. Raise `SiteError` unless the response is successful."""
        try:
            response = self.http.request(method, path, **arguments)
        except httpx.TransportError as error:
            raise create_site_error(
                503, f"Cannot connect to {self.url} ({error}). Is `serve` running?"
            ) from None
        if not response.is_success:
            is_problem = response.headers.get("content-type") == "application/problem+json"
            problem = (
                response.json() if is_problem else {"detail": f"{self.url} answered {response.status_code}."}
            )
            raise create_site_error(response.status_code, problem["detail"], problem.get("code"))
        return response

    def get[ResponseT: BaseModel](self, response_model: type[ResponseT], path: str) -> ResponseT:
        """GET `path`, and parse the response as `response_model`."""
        return response_model.model_validate_json(self.request("GET", path).content)

    def send[ResponseT: BaseModel](
        self,
        response_model: type[ResponseT],
        path: str,
        body: BaseModel | None = None,
        method: str = "POST",
        **parameters: object,
    ) -> ResponseT:
        """Send `body` as JSON with the query `parameters`, and parse the response as `response_model`."""
        content = body.model_dump(mode="json") if body else None
        return response_model.model_validate_json(
            self.request(method, path, json=content, params=drop_none_values(parameters)).content
        )

    def send_files[ResponseT: BaseModel](
        self, response_model: type[ResponseT], path: str, files: Mapping[str, Path | None], **fields: object
    ) -> ResponseT:
        """POST a multipart form, omitting files and fields that are None."""
        with ExitStack() as stack:
            open_files = {
                key: (file.name, stack.enter_context(file.open("rb"))) for key, file in files.items() if file
            }
            return response_model.model_validate_json(
                self.request("POST", path, files=open_files, data=drop_none_values(fields)).content
            )

    def iter_items[ResponseT: BaseModel](
        self, response_model: type[ResponseT], path: str, **filters: object
    ) -> Iterator[ResponseT]:
        """Yield every item of a paginated collection. Filters that are None are omitted."""
        offset: int | None = 0
        while offset is not None:
            response = self.request(
                "GET", path, params={**drop_none_values(filters), "offset": offset, "limit": 1000}
            )
            page = Page[Any].model_validate_json(response.content)
            yield from map(response_model.model_validate, page.items)
            offset = page.next_offset

    def download_file(
        self, path: str, output_directory: Path, stem: str | None = None, **parameters: str | bool
    ) -> Path:
        """Save the response in `output_directory`, and return the file's path.

        The file name is the server's, which contains the case ID, unless `stem` is given.
        """
        response = self.request("GET", path, params=parameters)
        server_file_name = response.headers["content-disposition"].split('"')[1]
        file = output_directory / (
            f"{stem}.{server_file_name.partition('.')[2]}" if stem else server_file_name
        ).replace("/", "_")
        output_directory.mkdir(parents=True, exist_ok=True)
        # Never overwrite: an existing draft file may contain manual corrections.
        if file.exists() and file.read_bytes() != response.content:
            raise InvalidInputError(f"{file} exists and differs. Move it, or choose another directory.")
        file.write_bytes(response.content)
        return file


def drop_none_values(values: Mapping[str, object]) -> dict[str, Any]:
    """Return `values` without the entries that are None, which a query string or a form cannot express."""
    return {name: value for name, value in values.items() if value is not None}
