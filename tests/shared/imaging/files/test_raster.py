import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from shared.core.errors import InvalidInputError, TooLargeError
from shared.imaging.ingest.alignment import rasterise_contours
from shared.imaging.ingest.readers import read_contours, read_scan
from shared.imaging.model.grid import Grid
from shared.imaging.model.labels import Label
from shared.imaging.model.scan import Scan, load_scan, save_scan
from shared.imaging.writers import write_contours, write_image

POLYP = [Label("polyp", 1)]
TWO_LABELS = [Label("polyp", 1), Label("tool", 3)]
COLOURS = np.zeros((48, 64, 3), np.uint8)
COLOURS[:16, :32], COLOURS[16:, 32:], COLOURS[32:, :16] = (200, 40, 40), (40, 200, 40), (40, 40, 200)
MASK = np.zeros((48, 64), np.uint8)
MASK[5:25, 10:41] = 1
SCAN = Scan(np.zeros((1, 48, 64)), Grid.from_pixel_size(64, 48))


def save_image(image, path, orientation=None, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][ExifTags.Base.Orientation] = orientation
    image.save(path, **options)
    return path


def read_pixels(path):
    return np.moveaxis(read_scan(path).get_channel_stack()[:, 0], 0, -1)


def read_classes(path, labels=POLYP):
    return rasterise_contours(read_contours(path), SCAN, labels).classes[0]


def create_palette_image(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def paint_mask(foreground, background):
    return np.array([background, foreground], np.uint8)[MASK]


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "png"), ("RGB", "jpg"), ("RGB", "tif"), ("RGBA", "png"), ("CMYK", "jpg"), ("CMYK", "tif")],
)
def test_image_is_read_as_red_green_and_blue(tmp_path, mode, suffix):
    path = save_image(Image.fromarray(COLOURS).convert(mode), tmp_path / f"image.{suffix}")
    assert np.abs(read_pixels(path) - COLOURS.astype(int)).mean() < 4
    save_scan(read_scan(path), tmp_path / "stored")
    stored = load_scan(tmp_path / "stored")
    assert stored.channel_names == ("red", "green", "blue") and stored.grid == SCAN.grid


def test_palette_image_is_read_as_colours_and_transparency_as_black(tmp_path):
    image = create_palette_image(MASK, [(9, 9, 250), (250, 120, 0)])
    pixels = read_pixels(save_image(image, tmp_path / "image.png", transparency=0))
    assert np.array_equal(pixels, paint_mask((250, 120, 0), (0, 0, 0)))


@pytest.mark.parametrize(("dtype", "suffix"), [("u1", "png"), ("<u2", "png"), (">u2", "tif"), ("<i4", "tif")])
def test_greyscale_image_keeps_its_values_through_export(tmp_path, dtype, suffix):
    grey = (np.arange(48 * 64).reshape(48, 64) * 20).astype(dtype)
    path = save_image(grey, tmp_path / f"image.{suffix}")
    (exported := tmp_path / "exported").write_bytes(write_image(read_scan(path), "case-1"))
    for file in path, exported:
        assert np.array_equal(read_pixels(file), np.stack([grey] * 3, axis=-1))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(2, COLOURS[:, ::-1]), (3, np.rot90(COLOURS, 2)), (6, np.rot90(COLOURS))]
)
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation, stored):
    path = save_image(stored.copy(), tmp_path / f"image.{suffix}", orientation)
    assert np.abs(read_pixels(path) - COLOURS.astype(int)).mean() < 4
    assert "EXIF" in read_scan(path).notes[0]


@pytest.mark.parametrize("side", [5000, 10_000, 50_000])
def test_oversized_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(save_image(MASK, path := tmp_path / "image.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(TooLargeError, match="16,777,216"):
        read_scan(path)


def test_truncated_and_multi_page_files_are_refused(tmp_path):
    path = save_image(COLOURS, tmp_path / "image.jpg")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InvalidInputError, match="JPEG file is damaged"):
        read_scan(path)
    pages = save_image(COLOURS, tmp_path / "pages.tif", save_all=True, append_images=[Image.fromarray(MASK)])
    with pytest.raises(InvalidInputError, match="several pages"):
        read_scan(pages)


MASK_FORMS = {
    "0-1.png": MASK,
    "0-255.png": MASK * 255,
    "1-bit.png": MASK.astype(bool),
    "16-bit.png": MASK.astype(np.uint16) * 65535,
    "float.tif": MASK.astype(np.float32),
    "palette.png": create_palette_image(MASK, [(0, 0, 0), (128, 0, 0)]),
    "white-first.png": create_palette_image(1 - MASK, [(255, 255, 255), (0, 0, 0)]),
    "red-first.png": create_palette_image(1 - MASK, [(255, 0, 0), (0, 0, 0)]),
    "rgb-ones.png": paint_mask((1, 1, 1), (0, 0, 0)),
    "white.png": paint_mask((255, 255, 255), (0, 0, 0)),
    "green.png": paint_mask((0, 128, 0), (0, 0, 0)),
    "white.jpg": paint_mask((255, 255, 255), (0, 0, 0)),
    "alpha-only.png": paint_mask((0, 0, 0, 255), (0, 0, 0, 0)),
    "overlay.png": paint_mask((255, 0, 0, 100), (255, 255, 255, 0)),
}


@pytest.mark.parametrize("name", MASK_FORMS)
def test_binary_mask_is_read_in_each_form(tmp_path, name):
    assert np.array_equal(read_classes(save_image(MASK_FORMS[name], tmp_path / name)), MASK)


def test_anti_aliased_mask_is_cut_at_half_intensity(tmp_path):
    large = Image.new("L", (256, 192))
    ImageDraw.Draw(large).ellipse((40, 30, 200, 150), fill=255)
    grey = np.asarray(large.resize((64, 48)))
    assert np.array_equal(read_classes(save_image(grey, tmp_path / "mask.png")), grey > 127)


@pytest.mark.parametrize(
    ("name", "pixels", "message"),
    [
        ("two.png", COLOURS, "4 colours .*#28c828"),
        ("no-black.png", paint_mask((253, 231, 36), (68, 1, 84)), "2 colours"),
        ("levels.png", np.maximum(MASK * 255, np.eye(48, 64, dtype=np.uint8) * 2), "values 2, 255"),
        ("values.jpg", MASK * 100, "JPEG compression changes label values"),
        ("small.png", MASK[::2, ::2], "32 x 24 pixels, and its image has 64 x 48"),
        ("rotated.png", MASK.T, "EXIF orientation"),
    ],
)
def test_ambiguous_mask_is_refused_with_its_cause(tmp_path, name, pixels, message):
    with pytest.raises(InvalidInputError, match=message):
        read_classes(save_image(pixels.copy(), tmp_path / name))


def test_2d_mask_is_refused_for_a_volume(tmp_path):
    volume = Scan(np.zeros((3, 48, 64)), Grid.from_affine((64, 48, 3), np.eye(4)))
    with pytest.raises(InvalidInputError, match="no position in a volume"):
        rasterise_contours(read_contours(save_image(MASK, tmp_path / "mask.png")), volume, POLYP)
    with pytest.raises(InvalidInputError, match="png is for 2D images"):
        write_contours(np.zeros((3, 48, 64), np.uint8), volume, POLYP, "png", "case-1")


@pytest.mark.parametrize(("labels", "values"), [(POLYP, [0, 255]), (TWO_LABELS, [0, 1, 3])])
def test_exported_mask_has_label_values_and_is_recognised(tmp_path, labels, values):
    classes = MASK.copy()
    classes[40:, :5] = len(labels)
    (path := tmp_path / "mask.png").write_bytes(write_contours(classes[None], SCAN, labels, "auto", "case-1"))
    with Image.open(path) as image:
        assert np.array_equal(image, np.array(values)[classes])
    contours = read_contours(path)
    assert (contours.case_id, contours.automatic) == ("case-1", True)
    assert np.array_equal(read_classes(path, labels), classes)
