"""Time a 512 x 512 x 40 MR phantom from the end of its transfer until a C-STORE destination has its RTSTRUCT.

The quiet period is 0, so the time covers scheduling, import, prediction, export and delivery. The second row
puts the contours on a 512 x 512 x 120 CT through a received REG object. The baseline is the 5 s target.
"""

import socket
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from benchmarks.contouring import PIXEL_MM
from benchmarks.support.prepared_site import start_target_with_model
from benchmarks.support.timing import create_cost_row
from sfada.demo.phantoms import write_phantoms
from sfada.server.local_site import find_free_port
from shared.imaging.ingest.readers import read_scan
from shared.imaging.model.scan import Scan
from target_site.spool.schemas import Destination, Rule
from tests.support.dicom_routing import SENDER, RecordingDestination, open_association, store_datasets
from tests.support.imaging.builders import make_grid, make_registration, make_series
from tests.support.running_site import RunningSite
from tests.support.system.processes import wait_until

SIZE, SLICE_COUNT, CT_SLICE_COUNT = 512, 40, 120
REPEAT_COUNT = 3
TARGET_SECONDS = 5.0


def run_benchmark() -> Iterator[dict]:
    with start_target_with_model(PIXEL_MM) as (target, directory), RecordingDestination() as destination:
        port = _start_listener(target)
        address = {"host": "127.0.0.1", "port": destination.port, "ae_title": "PLANNING"}
        target.admin.set_destination("planning", Destination(protocol="c-store", **address))
        write_phantoms(directory / "phantoms", "target", REPEAT_COUNT + 1, 0, 1, SIZE, SLICE_COUNT)
        scans = [read_scan(path) for path in sorted((directory / "phantoms" / "images").iterdir())]
        for name, planning_ct in ("routing", False), ("routing-planning-ct", True):
            target.admin.set_rule("head", Rule(destinations=["planning"], planning_ct=planning_ct))
            durations = []
            for scan in scans:
                durations.append(_measure_delivery(port, destination, _build_datasets(scan, planning_ct)))
                wait_until(lambda: not list(target.admin.list_deliveries("pending")))
                target.admin.delete_patient("BENCH")
            # The first repeat is a warm-up.
            row_name = f"{name}-{SIZE}x{SIZE}x{SLICE_COUNT}"
            yield create_cost_row(row_name, statistics.median(durations[1:]), TARGET_SECONDS)


def _start_listener(target: RunningSite) -> int:
    """Start the site's listener process, and return its port."""
    port = find_free_port()
    target.site.environment |= {
        "SFADA_DICOM_SENDERS": f"{SENDER}@127.0.0.1",
        "SFADA_DICOM_PORT": str(port),
        "SFADA_DICOM_QUIET_SECONDS": "0",
    }
    target.site.spawn_command("listener")

    def is_listening() -> bool:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True
        return False

    wait_until(is_listening)
    return port


def _build_datasets(scan: Scan, with_ct: bool) -> list:
    mr = make_series(scan.grid, scan.voxels, PatientID="BENCH")
    if not with_ct:
        return mr.slices
    size = np.array([SIZE, SIZE, CT_SLICE_COUNT])
    extent_mm = np.array([500, 500, 300])
    grid = make_grid(size.tolist(), extent_mm / size, scan.grid.corners.mean(axis=0) - extent_mm / 2)
    ct = make_series(grid, Modality="CT", PatientID="BENCH")
    return [*ct.slices, make_registration(ct, mr, np.eye(4)), *mr.slices]


def _measure_delivery(port: int, destination: RecordingDestination, datasets: list) -> float:
    destination.datasets.clear()
    association = open_association(port)
    if set(statuses := store_datasets(association, datasets)) != {0}:
        raise RuntimeError(f"The listener returned failure statuses: {statuses}")
    start_time = time.perf_counter()
    association.release()
    wait_until(lambda: destination.datasets, 60)
    return time.perf_counter() - start_time
