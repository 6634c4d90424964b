"""Write the contours of an MR series as an RT Structure Set on the planning CT."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shared.core.errors import InvalidInputError
from shared.imaging.dicom.writers.derived import get_frame_of_reference, require_dicom_source
from shared.imaging.dicom.writers.node_splitting import split_node_labels
from shared.imaging.dicom.writers.registration_writer import write_registration
from shared.imaging.ingest.alignment import find_registration_matrix
from shared.imaging.model.contours import Registration
from shared.imaging.model.export_metadata import DEFAULT_METADATA, ExportMetadata
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan
from shared.imaging.planning.link import LinkMethod, PlanningLink
from shared.imaging.planning.resampling import find_outside_voxels, resample_labels
from shared.imaging.planning.rigid_registration import register_rigidly
from shared.imaging.writers import write_contours

_METHOD_DESCRIPTIONS: dict[LinkMethod, str] = {
    "same_frame": "the shared frame of reference",
    "study": "the study's registration",
    "automatic": "an automatic registration. REVIEW THE REGISTRATION BEFORE USE",
}


@dataclass(frozen=True, eq=False)
class PlanningExport:
    """The encoded DICOM objects for the planning system, and the link that positioned the contours."""

    rtstruct: bytes
    spatial_registration: bytes | None  # only for an automatic registration
    link: PlanningLink


def export_on_planning_ct(
    classes: NDArray[np.uint8],
    mr: Scan,
    ct: Scan,
    labels: Sequence[Label],
    case_id: str,
    registrations: Sequence[Registration] = (),
    automatic: bool = True,
    metadata: ExportMetadata = DEFAULT_METADATA,
    split_nodes: bool = False,
) -> PlanningExport:
    """Encode `classes`, which is (z, y, x) on the grid of `mr`, as an RTSTRUCT on the slices of `ct`.

    The other arguments are those of `write_contours`, and the output is deterministic. Raise
    `InvalidInputError` if the scans cannot be linked, or if the CT cannot hold the whole contour.
    """
    if metadata.is_partial:
        raise InvalidInputError(
            "The annotation is partial, and its unreviewed slices would look empty on the planning CT. "
            "Review every slice first."
        )
    link = create_planning_link(mr, ct, registrations)
    for value, label in enumerate(labels, start=1):
        if outside_count := len(find_outside_voxels(classes == value, mr.grid, ct.grid, link.mr_to_ct)):
            raise InvalidInputError(
                f'{outside_count * mr.grid.voxel_ml:.3g} ml of "{label.name}" lies outside the planning CT, '
                "so the contour would be clipped. Use the contour on the MR, or a CT that covers it."
            )
    note = f"Transferred from MR series {mr.series_uid} by {_METHOD_DESCRIPTIONS[link.method]}."
    metadata = replace(metadata, reviewed=None, transfer_note=note)
    if split_nodes:  # before resampling, which can join adjacent nodes
        classes, labels, metadata = split_node_labels(classes, labels, metadata)
    ct_classes = resample_labels(classes, mr.grid, ct.grid, link.mr_to_ct)
    return PlanningExport(
        write_contours(ct_classes, ct, labels, "rtstruct", case_id, automatic=automatic, metadata=metadata),
        write_registration(ct, mr, link.mr_to_ct, metadata) if link.method == "automatic" else None,
        link,
    )


def create_planning_link(mr: Scan, ct: Scan, registrations: Sequence[Registration] = ()) -> PlanningLink:
    """Link `mr` to `ct` by their shared frame of reference, else by `registrations`, else automatically."""
    if ct.modality != "CT":
        raise InvalidInputError(f"The planning series has modality {ct.modality}, and CT was expected.")
    _require_same_patient(mr, ct)
    ct_frame = get_frame_of_reference(ct)
    # An earlier automatic registration is still unreviewed, so it must not pass as the study's.
    study_registrations = [item for item in registrations if not item.is_automatic]
    method: LinkMethod
    if mr.frame_of_reference == ct_frame:
        method, mr_to_ct = "same_frame", np.eye(4)
    elif (ct_to_mr := find_registration_matrix(ct_frame, mr, study_registrations)) is not None:
        method, mr_to_ct = "study", np.linalg.inv(ct_to_mr).astype(np.float64)
    else:
        method, mr_to_ct = "automatic", register_rigidly(mr, ct)
    return PlanningLink(method, mr_to_ct, ct.grid, ct.series_uid or "", ct_frame)


def _require_same_patient(mr: Scan, ct: Scan) -> None:
    mr_attributes, ct_attributes = require_dicom_source(mr).attributes, require_dicom_source(ct).attributes
    if not mr.patient_id or not ct.patient_id:
        raise InvalidInputError("The MR or the planning CT has no PatientID, so they cannot be paired.")
    for keyword in ("PatientID", "IssuerOfPatientID", "PatientBirthDate"):
        if len({mr_attributes.get(keyword), ct_attributes.get(keyword)} - {None}) > 1:
            raise InvalidInputError(
                f"The MR and the planning CT belong to different patients: their {keyword} differs."
            )
