"""Repair of a case's stored image from a reimport of the same image."""

from dataclasses import replace

import numpy as np

from shared.imaging.model.grid import Grid
from shared.imaging.model.scan import Scan, save_scan
from shared.service import audit
from shared.service.integrity import find_corrupt_files, store_file
from shared.service.maintenance.stored_files import get_image_files
from shared.service.site import Site
from shared.service.storage.database import get_row
from shared.service.storage.tables import CaseRow


def reorient_scan(scan: Scan, grid: Grid) -> Scan:
    """Permute and flip `scan` onto `grid`, which covers the same voxels in any axis order."""
    source_axes = [scan.grid.patient_axes.index(patient_axis) for patient_axis in grid.patient_axes]
    flipped_axes = [
        axis for axis, source in enumerate(source_axes) if scan.grid.axes[:, source] @ grid.axes[:, axis] < 0
    ]
    voxels, *extra_channels = (
        np.flip(channel.T.transpose(source_axes), tuple(flipped_axes)).T for channel in scan.channels
    )
    # DICOM references are listed by slice index.
    keeps_slice_order = (
        source_axes[grid.slice_axis] == scan.grid.slice_axis and grid.slice_axis not in flipped_axes
    )
    return replace(
        scan,
        voxels=voxels,
        extra_channels=tuple(extra_channels),
        grid=grid,
        dicom=scan.dicom if keeps_slice_order else None,
    )


def repair_image(site: Site, actor: str, case_id: str, scan: Scan) -> bool:
    """Rewrite the case's corrupt image files from `scan`, and return whether there were any."""
    corrupt_paths = find_corrupt_files(site, get_image_files(site, case_id))
    if corrupt_paths:
        with site.create_scratch_directory() as scratch_directory:
            save_scan(scan, scratch_directory)
            with site.db.write() as session:
                audit.record_entry(session, actor, "repaired image", get_row(session, CaseRow, case_id).id)
                for path in corrupt_paths:
                    store_file(site, session, path, (scratch_directory / path.name).read_bytes())
    return bool(corrupt_paths)
