"""The 2D images of a data directory: whether they are its cases, and which are frames of one video."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from shared.core.errors import InvalidInputError
from shared.imaging.files.file_index import FileIndex
from shared.imaging.files.format_detection import VOLUME_FORMATS, detect_format

RASTER_SUFFIX = re.compile(r"\.(png|jpe?g|tiff?)$", re.IGNORECASE)
_FRAME_NAME = re.compile(r"(.+?)[-_. ]+frame[-_. ]?\d+", re.IGNORECASE)


def has_raster_files(file_index: FileIndex) -> bool:
    return any(RASTER_SUFFIX.search(name.name) for name in file_index.files)


def drop_incidental_rasters(
    file_index: FileIndex, image_directories: Collection[str], label_directories: Collection[str]
) -> FileIndex:
    """Return `file_index` without its 2D files if it has 3D images, beside which they are only previews."""
    if not has_raster_files(file_index):
        return file_index
    other_files = {
        name: path for name, path in file_index.files.items() if not RASTER_SUFFIX.search(name.name)
    }
    top_names = {name.parts[0].lower() for name in file_index.files}
    is_paired_layout = not (
        top_names.isdisjoint(image_directories) or top_names.isdisjoint(label_directories)
    )
    has_3d_images = any(
        detect_format(path) in (*VOLUME_FORMATS, "DICOM")
        or (name.suffix.lower() == ".zip" and name.parts[0].lower() in image_directories)
        for name, path in other_files.items()
        if not is_paired_layout or name.parts[0].lower() in image_directories
    )
    return FileIndex(other_files, file_index.problems) if has_3d_images else file_index


def flatten_frame_directories(
    file_index: FileIndex, image_directories: Collection[str]
) -> tuple[FileIndex, dict[Path, str]]:
    """Rename images/VIDEO/FRAME.jpg and its mask to VIDEO_FRAME. Also return VIDEO by image path."""
    frame_names = {
        name
        for name in file_index.files
        if len(name.parts) > 2
        and name.parts[0].lower() in image_directories
        and RASTER_SUFFIX.search(name.name)
    }
    frame_directories = {name.parts[1:-1] for name in frame_names}
    flattened, videos = FileIndex(problems=file_index.problems), {}
    for name, path in file_index.files.items():
        new_name = name
        if name.parts[1:-1] in frame_directories:
            new_name = PurePosixPath(name.parts[0], "_".join(name.parts[1:]))
        if new_name in flattened.files:
            raise InvalidInputError(f"Two files would both be the case {new_name.name}. Rename one of them.")
        flattened.files[new_name] = path
        if name in frame_names:
            videos[path] = name.parts[1]
    return flattened, videos


def parse_video_name(case_name: str) -> str | None:
    """Return VIDEO if `case_name` has the form VIDEO_frame12, or else None."""
    match = _FRAME_NAME.fullmatch(case_name)
    return match[1] if match else None
