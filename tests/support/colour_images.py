"""Generated 2D colour data sets: a yellow ellipse on a red, noisy background."""

import json

import numpy as np
from PIL import ExifTags, Image

WIDTH, HEIGHT = 56, 40


def write_colour_dataset(directory, train_count, test_count=0, seed=0, frames_per_video=1):
    """Write JPEG images, stored rotated with an EXIF orientation, and their upright PNG masks."""
    random, (rows, columns) = np.random.default_rng(seed), np.indices((HEIGHT, WIDTH))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for subdirectory in "images", "labels":
        (directory / subdirectory).mkdir(parents=True)
    names = [
        f"video{index // frames_per_video}_frame{index % frames_per_video}"
        for index in range(train_count + test_count)
    ]
    for name in names:
        row, column = random.uniform((9, 12), (HEIGHT - 9, WIDTH - 12))
        mask = np.hypot((rows - row) / 7, (columns - column) / 10) < 1
        pixels = np.array([(150, 50, 50), (220, 190, 60)])[mask.astype(int)]
        pixels = (pixels + random.integers(-20, 20, pixels.shape)).astype(np.uint8)
        Image.fromarray(np.rot90(pixels)).save(directory / "images" / f"{name}.jpg", exif=exif, quality=95)
        Image.fromarray(mask.astype(np.uint8)).save(directory / "labels" / f"{name}.png")
    content = {
        "labels": {"background": 0, "polyp": 1},
        "train": names[:train_count],
        "test": names[train_count:],
    }
    (directory / "dataset.json").write_text(json.dumps(content))
    return directory


def read_png(path):
    with Image.open(path, formats=["PNG"]) as image:
        return np.asarray(image)
