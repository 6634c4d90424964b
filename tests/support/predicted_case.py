"""A DICOM case with a stored prediction, and the structure sets that come back for it."""

import io

import numpy as np
import pydicom

from shared.core.identifiers import generate_id
from shared.imaging.ingest.discovery import discover_cases
from shared.imaging.model.labels import Label
from shared.learning.config.plan import Plan
from shared.release.bundle import create_bundle
from shared.service.cases.labels import store_labels
from shared.service.imports.importer import import_candidates
from shared.service.integrity import store_file
from shared.service.schemas.cases import ImportOptions
from shared.service.storage import masks
from shared.service.storage.tables import FIRST_TASK_ID
from target_site.tables import ModelRow, Prediction, Release
from tests.shared.release.test_bundle import SIGNING_KEY, create_description
from tests.support.imaging import builders

LABELS = [Label("GTVp", 1), Label("GTVn", 2)]


def make_predicted_classes() -> np.ndarray:
    """Return a primary and two nodes, as (z, y, x) on the MR of `builders.make_planning_pair`."""
    classes = np.zeros((14, 40, 40), np.uint8)
    classes[4:10, 14:26, 14:26] = 1
    classes[4:8, 4:11, 4:11] = classes[7:10, 30:36, 29:35] = 2
    return classes


def import_series(site, series, directory) -> str:
    """Import `series` from `directory`, and return the case's ID."""
    with discover_cases(series.write(directory)) as discovery:
        return import_candidates(site, "admin", discovery, ImportOptions()).cases[0].id


def store_prediction(site, case_id, classes) -> Prediction:
    """Store `classes` as the prediction of a new model of GTVp and GTVn, for an axial case."""
    labels = [{"name": "GTVp", "value": 1}, {"name": "GTVn", "value": 2}]
    description = create_description(id=generate_id("release"), plan=Plan(classes=3), labels=labels)
    manifest = create_bundle(
        description, {"w": np.ones(1)}, {"foreground": np.ones((3, 256))}, SIGNING_KEY
    ).manifest
    with site.db.write() as session:
        store_labels(session, FIRST_TASK_ID, LABELS)
        release = Release(id=description.id, manifest=manifest, task_id=FIRST_TASK_ID)
        model = ModelRow(id=generate_id("model"), release=release, kind="source")
        row = Prediction(id=generate_id("prediction"), case_id=case_id, model=model, volumes_ml={})
        store_file(site, session, site.get_contour_path(case_id, row.id), masks.encode_stack(classes))
        session.add(row)
    return row


def approve_rtstruct(content: bytes, review_date="20250101") -> pydicom.Dataset:
    """Return the encoded structure set as a planning system returns it after approval."""
    dataset = pydicom.dcmread(io.BytesIO(content))
    dataset.update(
        builders.make_dataset(ApprovalStatus="APPROVED", ReviewDate=review_date, ReviewTime="120000")
    )
    return dataset
