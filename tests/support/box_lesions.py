"""DICOM cases with a box lesion, which the thresholding model contours exactly."""

import itertools

import numpy as np

from shared.imaging.ingest.discovery import discover_cases
from shared.service.imports.importer import import_candidates, require_cases
from shared.service.schemas.cases import ImportOptions
from tests.support.dicom_routing import LESION_VALUE, SMALL_GRID
from tests.support.imaging import builders

LESION_SLICES = range(2, 6)
_series_numbers = itertools.count()


def write_box_case(directory, patient, width=6, true_width=None, grid=SMALL_GRID, **attributes):
    """Write a series whose lesion is `width` columns by 6 rows, with an RTSTRUCT if `true_width` is given."""
    voxels = np.zeros(grid.shape)
    voxels[:, 2:30, 2:30] = np.random.default_rng(next(_series_numbers)).normal(400, 10, (8, 28, 28))
    voxels[LESION_SLICES, 13:19, 4 : 4 + width] = LESION_VALUE
    series = builders.make_series(grid, voxels, PatientID=patient, **attributes)
    series.write(directory)
    if true_width is not None:
        outlines = [
            builders.make_rectangle(grid, index, (4, 4 + true_width), (13, 19)) for index in LESION_SLICES
        ]
        builders.save_dataset(builders.make_rtstruct(series, {"GTV": outlines}), directory / "RS")
    return directory


def import_directory(site, directory, **options):
    """Import the only case of `directory`, with any contour, and return its ID."""
    with discover_cases(directory) as discovery:
        report = import_candidates(site, "admin", discovery, ImportOptions(**{"contours": True} | options))
    (case,) = require_cases(report).cases
    return case.id


def import_box_case(site, patient, width=6, true_width=None, commissioning=False, **attributes):
    """Write and import one case, and return its ID. The arguments are as in `write_box_case`."""
    directory = site.data.with_name(f"series-{next(_series_numbers)}")
    write_box_case(directory, patient, width, true_width, **attributes)
    return import_directory(site, directory, commissioning=commissioning)
