"""PNG figures for reports and admin pages.

Each call creates its own figure and changes no global setting, so the functions are thread-safe. The colours
are from the Okabe-Ito colour-blind-safe palette, each paired with a line style or a marker.
"""

from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.typing import LineStyleType
from numpy.typing import ArrayLike, NDArray

YELLOW, VERMILION, SKY, GREEN, PURPLE, BLUE = "#f0e442", "#d55e00", "#56b4e9", "#009e73", "#cc79a7", "#0072b2"
TEXT_COLOUR, GREY = "#1c2733", "#b6c0ca"

CONTOUR_STYLES: list[tuple[str, LineStyleType]] = [
    (YELLOW, "-"),
    (VERMILION, (0, (2, 0.7))),
    (SKY, "--"),
    (GREEN, "-."),
    (PURPLE, "-"),
]
SELECTION_STYLES = {"source-like": (BLUE, "o"), "target-specific": (VERMILION, "^")}


def render_overlay_png(
    image_slice: NDArray[Any], contours: Mapping[str, NDArray[Any]], pixel_mm: tuple[float, float]
) -> bytes:
    """Render `image_slice` with the outline of each mask in `contours`.

    `image_slice` is (rows, columns), or (rows, columns, 3) uint8 colours. Masks are (rows, columns), and a
    mask's index in `contours` selects its style. `pixel_mm` is the (row, column) spacing.
    """
    height_mm, width_mm = np.multiply(image_slice.shape[:2], pixel_mm)
    figure = Figure(figsize=(4.8, 4.8), facecolor="black")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    image = np.nan_to_num(np.asarray(image_slice, np.float32), posinf=0, neginf=0)
    min_intensity, max_intensity = np.percentile(image, (0.5, 99.8))
    axes.imshow(
        image_slice if image.ndim == 3 else image,
        "gray",
        vmin=min_intensity,
        vmax=max_intensity,
        origin="upper",
        extent=(0, width_mm, height_mm, 0),
        interpolation="bicubic",
    )
    axes.set_autoscale_on(False)
    # Padding with background closes the outline of a mask that touches the image border.
    rows_mm, columns_mm = (
        (np.arange(count + 2) - 0.5) * step for count, step in zip(image.shape[:2], pixel_mm, strict=True)
    )
    legend_handles = []
    for (name, mask), (colour, dashes) in zip(contours.items(), cycle(CONTOUR_STYLES)):
        if mask.any():
            padded_mask = np.pad(mask != 0, 1).astype(np.float32)
            outline = axes.contour(
                columns_mm, rows_mm, padded_mask, [0.5], colors=colour, linestyles=[dashes], linewidths=1.9
            )
            outline.set_path_effects([withStroke(linewidth=2.9, foreground="black", alpha=0.6)])
        legend_handles.append(
            Line2D([], [], color=colour, linestyle=dashes, label=name if mask.any() else f"{name} (none)")
        )
    if legend_handles:
        legend = figure.legend(
            handles=legend_handles,
            loc="lower center",
            ncols=min(len(legend_handles), 3),
            labelcolor="white",
            facecolor="black",
            edgecolor="none",
            framealpha=0.6,
            columnspacing=1.2,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)  # do not parse "$" in a label name as mathtext
    return _encode_png(figure)


def render_embedding_png(points: ArrayLike, references: ArrayLike, reasons: Sequence[str | None]) -> bytes:
    """Render a scatter plot of slice embeddings `points` (n, 2) and `references` (K, 2).

    `reasons` has each slice's selection reason, or None if the slice was not selected.
    """
    slices, centres = np.reshape(points, (-1, 2)), np.reshape(references, (-1, 2))
    figure = Figure(figsize=(9, 5.4), facecolor="white", layout="constrained")
    axes = figure.add_subplot(xticks=[], yticks=[])
    axes.spines[:].set_color(GREY)

    def draw_points(name: str, positions: NDArray[Any], **style: Any) -> None:
        axes.scatter(positions[:, 0], positions[:, 1], label=f"{name} ({len(positions)})", **style)

    draw_points(
        "Not selected", slices[[reason is None for reason in reasons]], s=16, color=GREY, linewidths=0
    )
    for name in sorted(set(filter(None, reasons))):
        colour, marker = SELECTION_STYLES.get(name, (GREEN, "s"))
        selected_points = slices[[reason == name for reason in reasons]]
        draw_points(
            f"Selected: {name}",
            selected_points,
            s=64,
            color=colour,
            marker=marker,
            edgecolors="white",
            linewidths=0.7,
        )
    draw_points("Source references", centres, s=56, color=TEXT_COLOUR, marker="x", linewidths=1.6)
    figure.legend(
        loc="outside lower center", ncols=4, frameon=False, labelcolor=TEXT_COLOUR, handletextpad=0.2
    )
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    buffer = BytesIO()
    figure.savefig(buffer, format="png", dpi=140, metadata={"Software": None})
    return buffer.getvalue()
