"""A simulated clinician who corrects a draft with clicks, for training, studies and benchmarks."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import ndimage

from shared.learning.config.cases import Labels, Mask
from shared.learning.data.lesions import find_bounding_box
from shared.learning.prompting.prompts import Click

ClickFunction = Callable[[Labels, int, Sequence[Click]], Labels]  # maps (labels, label, clicks) to new labels


def choose_click(mask: Mask, truth: Mask, random: np.random.Generator | None = None) -> Click | None:
    """Return a click at the error pixel that is farthest from a correct one, or None if there is no error.

    That is the centre of the thickest missed or spurious region. `random` displaces the click within it.
    """
    rows, columns = find_bounding_box(mask != truth)
    if rows.start == rows.stop:
        return None
    # The missed and the spurious pixels are stacked, each with a border, so that one transform covers both.
    errors = np.zeros((2, rows.stop - rows.start + 2, columns.stop - columns.start + 2), dtype=bool)
    mask, truth = mask[rows, columns], truth[rows, columns]
    errors[:, 1:-1, 1:-1] = truth & ~mask, mask & ~truth
    score = ndimage.distance_transform_edt(np.concatenate(errors))
    if random:
        score *= random.uniform(random.uniform(0.3, 1), 1, score.shape)
    else:  # among equally deep pixels, the one with the most error around it is chosen
        score += 0.01 * ndimage.uniform_filter(score, 5) * (score > 0)
    error_index, row, column = np.unravel_index(score.argmax(), errors.shape)
    return Click(int(rows.start + row - 1), int(columns.start + column - 1), bool(error_index == 0))


def iter_corrections(
    apply_click: ClickFunction, draft: Labels, truth: Labels, click_count: int
) -> Iterator[Labels]:
    """Yield the 2D labels after each of `click_count` rounds of one click on each wrong label."""
    labels = draft
    clicks: dict[int, list[Click]] = {int(label): [] for label in np.union1d(draft, truth) if label}
    for _ in range(click_count):
        for label, label_clicks in clicks.items():
            if click := choose_click(labels == label, truth == label):
                label_clicks.append(click)
                labels = apply_click(labels, label, label_clicks)
        yield labels
