"""A thresholding model, phantoms with a lesion at a known position, and DICOM peers for routing tests."""

import io
import threading
from contextlib import contextmanager
from typing import get_args

import numpy as np
from pydicom import dcmread, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt
from pynetdicom.sop_class import Verification

from shared.core.identifiers import generate_id
from shared.imaging.model.grid import apply_affine
from shared.imaging.pacs.dimse import configure_socket
from shared.learning.config.options import Projection
from shared.learning.config.plan import Plan
from shared.learning.networks.registry import initialise_model
from shared.release.bundle import create_bundle
from shared.service.storage.tables import FIRST_TASK_ID
from target_site.registry.models import activate_model
from target_site.routing.listener import create_receiver
from target_site.tables import ModelRow, Release
from tests.shared.release.test_bundle import SIGNING_KEY, create_description
from tests.support.imaging import builders, head_phantom

SENDER = "SCANNER"
LESION_VALUE = 3000
LESION_INDEX = (60, 50, 11)  # (x, y, z) on the head phantom's MR grid
LESION_CENTRE_ON_CT = apply_affine(head_phantom.MR_TO_CT @ head_phantom.MR_GRID.affine, LESION_INDEX)
SMALL_GRID = builders.make_grid((32, 32, 8), (1.8, 1.8, 4.0), (-28, -28, -14))


def install_threshold_model(site, channel_names=()):
    """Activate a U-Net that thresholds the first channel at 3.5 times median tissue, and return its ID."""
    plan = Plan(
        classes=2, architecture="light", intensity="tissue", pixel_mm=1.8, channel_names=channel_names
    )
    weights = initialise_model(plan, 0).weights
    for name, value in weights.items():
        if value.ndim == 4 or name.endswith("bias"):
            value[...] = 0
    for layer in "encoder.0.0", "encoder.0.2", "decoder.3.merge":
        weights[f"{layer}.0.weight"][0, 0, 1, 1] = 1
    weights["head.weight"][1, 0], weights["head.bias"][1] = 20, -70
    acquisition = {"plane": "axial", "channel_names": channel_names}
    description = create_description(id=generate_id("release"), plan=plan, acquisition=acquisition)
    references = {projection: np.ones((1, 256), np.float32) for projection in get_args(Projection)}
    bundle = create_bundle(description, weights, references, SIGNING_KEY)
    bundle.save(site.get_release_directory(description.id))
    with site.db.write() as session:
        release = Release(id=description.id, manifest=bundle.manifest, task_id=FIRST_TASK_ID)
        session.add(model := ModelRow(id=generate_id("model"), release=release, kind="source"))
    return activate_model(site, "admin", model.id, override=True).id


def make_head_pair(seed=0, **attributes):
    """Return the head phantom's MR with a spherical lesion, and its CT. `seed` changes the MR's digest."""
    grid = head_phantom.MR_GRID
    voxels = head_phantom.render_mr()
    offsets = head_phantom.locate_voxels(grid) - apply_affine(grid.affine, LESION_INDEX)
    voxels[np.linalg.norm(offsets, axis=-1) < 11] = LESION_VALUE
    voxels[0, 0, 0] = seed
    ct_attributes = {"Modality": "CT", "SeriesDescription": "Planning CT"} | attributes
    return (
        builders.make_series(grid, voxels, **attributes),
        builders.make_series(head_phantom.CT_GRID, head_phantom.render_ct(), **ct_attributes),
    )


def make_small_mr(seed=0, **attributes):
    """Return an 8-slice MR series with a box lesion centred at (-0.1, -0.1, 0) mm."""
    voxels = np.zeros(SMALL_GRID.shape)
    voxels[:, 4:28, 4:28] = np.random.default_rng(seed).normal(400, 10, (8, 24, 24))
    voxels[3:5, 13:19, 13:19] = LESION_VALUE
    return builders.make_series(SMALL_GRID, voxels, **attributes)


def make_small_ct(**attributes):
    """Return a CT that covers `SMALL_GRID`, with too little structure for an automatic registration."""
    grid = builders.make_grid((40, 40, 20), (2.0, 2.0, 2.0), (-39, -39, -19))
    return builders.make_series(grid, **{"Modality": "CT", "SeriesDescription": "Planning CT"} | attributes)


def compute_contour_centroid(rtstruct):
    """Return the LPS centroid of a structure set's axial polygons, by the shoelace formula."""
    moment, total_area = np.zeros(3), 0
    for roi in rtstruct.ROIContourSequence:
        for contour in roi.get("ContourSequence", ()):
            points = np.reshape(contour.ContourData, (-1, 3)).astype(float)
            next_points = np.roll(points, -1, axis=0)
            areas = (points[:, 0] * next_points[:, 1] - next_points[:, 0] * points[:, 1]) / 2
            areas *= np.sign(areas.sum())
            moment += areas @ ((points + next_points) * (1 / 3, 1 / 3, 1 / 2))
            total_area += areas.sum()
    return moment / total_area


def get_referenced_series_uid(rtstruct):
    study = rtstruct.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence[0]
    return study.RTReferencedSeriesSequence[0].SeriesInstanceUID


@contextmanager
def start_listener(site):
    """Run the site's listener in a thread of this process, and yield its port."""
    server = create_receiver(site).create_server("127.0.0.1", 0)
    server.ae._servers.append(server)  # `shutdown` removes it
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server.server_address[1]
    finally:
        server.shutdown()


def open_association(port, calling_ae_title=SENDER, called_ae_title="SFADA", **options):
    entity = AE(calling_ae_title)
    for sop_class in (
        Verification,
        uid.MRImageStorage,
        uid.CTImageStorage,
        uid.RTStructureSetStorage,
        uid.SpatialRegistrationStorage,
    ):
        entity.add_requested_context(sop_class, uid.ExplicitVRLittleEndian)
    handlers = [(evt.EVT_CONN_OPEN, lambda event: configure_socket(event.assoc.dul.socket.socket, 60))]
    return entity.associate("127.0.0.1", port, ae_title=called_ae_title, evt_handlers=handlers, **options)


def store_datasets(association, datasets):
    """Send `datasets` by C-STORE, and return their statuses."""
    statuses = []
    for dataset in datasets:
        dataset.ensure_file_meta()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        statuses.append(association.send_c_store(dataset).get("Status"))
    return statuses


class RecordingDestination:
    """A C-STORE provider on loopback that records every request, including repeated ones."""

    def __init__(self, ssl_context=None):
        self.datasets, self.status = [], 0
        entity = AE("PLANNING")
        entity.require_called_aet = True
        entity.add_supported_context(Verification)
        for context in AllStoragePresentationContexts:
            if context.abstract_syntax in (
                uid.RTStructureSetStorage,
                uid.SpatialRegistrationStorage,
                uid.SegmentationStorage,
            ):
                entity.add_supported_context(context.abstract_syntax)
        handlers = [(evt.EVT_C_STORE, self._record_request)]
        self._server = entity.make_server(("127.0.0.1", 0), evt_handlers=handlers, ssl_context=ssl_context)
        entity._servers.append(self._server)
        self.port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def _record_request(self, event):
        if self.status == 0:
            self.datasets.append(dcmread(io.BytesIO(event.encoded_dataset())))
        return self.status

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
