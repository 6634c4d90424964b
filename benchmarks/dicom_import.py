"""Import a generated 200-slice DICOM series over REST, against SimpleITK reading it and writing it out.

sfada is timed from the request until the case is flushed to disk. SimpleITK writes uncompressed NIfTI, its
fastest format, without flushing; its upload time includes extracting the zip. Each repeat uses a new image.
"""

import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import SimpleITK

from benchmarks.support.timing import create_cost_row
from shared.service.schemas.cases import ImportReport
from shared.service.schemas.jobs import ImportDirectory
from tests.support.imaging.builders import make_grid, make_scan, make_series, zip_directory
from tests.support.running_site import RunningSite, start_site

REPEAT_COUNT = 5
GRID = make_grid((512, 512, 200), (0.5, 0.5, 1.0))


def _convert_with_simpleitk(series: Path, scratch_directory: Path) -> None:
    if series.is_file():
        shutil.unpack_archive(series, scratch_directory)
        series = scratch_directory / series.stem
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames(reader.GetGDCMSeriesFileNames(str(series)))
    SimpleITK.WriteImage(reader.Execute(), scratch_directory / "image.nii")


def _import_with_sfada(series: Path, site: RunningSite) -> None:
    if series.is_file():
        report = site.admin.upload_cases(series)
    else:
        report = ImportReport(**site.run_job(ImportDirectory(folder=series.name)))
    if [case.new for case in report.cases] != [True]:
        raise RuntimeError(f"Expected exactly one new case in the import report: {report}")


def _measure_import(name: str, site: RunningSite, zipped: bool) -> dict:
    durations = defaultdict(list)
    for repeat in range(REPEAT_COUNT + 1):
        voxels = make_scan(GRID, seed=2 * repeat + zipped).voxels
        directory = make_series(GRID, voxels, PatientID="BENCH").write(site.root / "series")
        series = zip_directory(directory, site.root / "series.zip") if zipped else directory
        with tempfile.TemporaryDirectory(dir=site.root) as scratch_directory:
            for function, argument in (
                (_convert_with_simpleitk, Path(scratch_directory)),
                (_import_with_sfada, site),
            ):
                os.sync()  # exclude earlier writes from this measurement's flush
                start_time = time.perf_counter()
                function(series, argument)
                durations[function].append(time.perf_counter() - start_time)
        site.admin.delete_patient("BENCH")
    # The first repeat is a warm-up.
    sfada_seconds, baseline_seconds = (
        statistics.median(durations[function][1:])
        for function in (_import_with_sfada, _convert_with_simpleitk)
    )
    return create_cost_row(name, sfada_seconds, baseline_seconds)


def run_benchmark() -> list[dict]:
    with tempfile.TemporaryDirectory() as directory, start_site("target", Path(directory)) as site:
        return [
            _measure_import("dicom-import", site, zipped=False),
            _measure_import("dicom-upload", site, zipped=True),
        ]
