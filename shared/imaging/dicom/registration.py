"""Read a DICOM Spatial Registration (PS3.3 C.20.2)."""

import numpy as np
from pydicom.dataset import Dataset

from shared.imaging.dicom.tags import get_ascii, get_floats, get_items, get_text
from shared.imaging.model.contours import Registration

AUTOMATIC_CONTENT_LABEL = "SFADA_UNREVIEWED"
REGISTRATION_HINT = (
    "If they were drawn on the planning CT, export its rigid registration to this MRI "
    "(DICOM Spatial Registration, modality REG) together with the structure set."
)


def read_registration(dataset: Dataset) -> Registration:
    """Return the 4 x 4 matrix from each item's frame of reference to that of `dataset`."""
    matrices = {get_ascii(dataset, "FrameOfReferenceUID"): np.eye(4)}
    for item in get_items(dataset, "RegistrationSequence"):
        combined = np.eye(4)
        for step in get_items(item, "MatrixRegistrationSequence", "MatrixSequence"):
            combined = np.reshape(get_floats(step, "FrameOfReferenceTransformationMatrix"), (4, 4)) @ combined
        if not np.isfinite(combined).all() or abs(np.linalg.det(combined)) < 1e-6:
            raise ValueError("FrameOfReferenceTransformationMatrix is singular or not finite.")
        matrices[get_ascii(item, "FrameOfReferenceUID")] = combined
    matrices.pop("", None)
    is_automatic = get_ascii(dataset, "ContentLabel") == AUTOMATIC_CONTENT_LABEL
    return Registration(matrices, get_text(dataset, "PatientID") or None, is_automatic)
