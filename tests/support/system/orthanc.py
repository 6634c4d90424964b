"""Run an Orthanc server with the DICOMweb plugin on loopback, as a context manager."""

import json
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

USERNAME, PASSWORD = "sfada", "test-password"
_PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


@dataclass(frozen=True)
class Orthanc:
    url: str  # the DICOMweb base URL
    rest: httpx.Client  # Orthanc's REST API, for setup and assertions that bypass the DICOMweb client
    process: subprocess.Popen

    def upload_files(self, *paths: Path) -> None:
        """Upload the DICOM files at `paths`, including those in directories."""
        for path in paths:
            for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
                if file.is_file():
                    self.rest.post("/instances", content=file.read_bytes()).raise_for_status()

    def download_files(self, modality: str) -> list[bytes]:
        response = self.rest.post("/tools/find", json={"Level": "Instance", "Query": {"Modality": modality}})
        return [self.rest.get(f"/instances/{instance}/file").content for instance in response.json()]


@contextmanager
def start_orthanc(directory: Path, dicom_port: int | None = None) -> Iterator[Orthanc]:
    """Start Orthanc on the storage in `directory`. With `dicom_port`, it accepts C-STORE as ORTHANC."""
    executable = shutil.which("Orthanc") or shutil.which("Orthanc", path="/usr/sbin")
    if executable is None:
        raise RuntimeError("Install Debian's orthanc and orthanc-dicomweb packages.")
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    directory.mkdir(parents=True, exist_ok=True)
    settings = {
        "StorageDirectory": str(directory),
        "IndexDirectory": str(directory),
        "HttpPort": port,
        "HttpThreadsCount": 4,
        "DicomServerEnabled": dicom_port is not None,
        "DicomPort": dicom_port or 4242,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {USERNAME: PASSWORD},
        "SyncStorageArea": False,
        "MaximumStorageCacheSize": 0,  # so that a test can corrupt a stored file
        "Plugins": [_PLUGIN],
        "DicomWeb": {"Enable": True, "Root": "/dicom-web/"},
    }
    (directory / "orthanc.json").write_text(json.dumps(settings))
    base_url = f"http://127.0.0.1:{port}"
    with (
        (directory / "orthanc.log").open("wb") as log,
        subprocess.Popen([executable, directory / "orthanc.json"], stdout=log, stderr=log) as process,
        httpx.Client(base_url=base_url, auth=(USERNAME, PASSWORD), trust_env=False, timeout=30) as rest,
    ):
        try:
            _wait_until_ready(rest, process, directory / "orthanc.log")
            yield Orthanc(f"{base_url}/dicom-web", rest, process)
        finally:
            process.kill()


def _wait_until_ready(rest: httpx.Client, process: subprocess.Popen, log: Path) -> None:
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            rest.get("/plugins/dicom-web").raise_for_status()
            return
        except httpx.TransportError:
            time.sleep(0.05)
    raise RuntimeError(f"Orthanc did not start:\n{log.read_text()}")
