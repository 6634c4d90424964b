"""Split each lymph node label into one label per node, so that an export has one ROI for each."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shared.imaging.model.export_metadata import ExportMetadata
from shared.imaging.model.labels import Label
from shared.imaging.model.structure_names import NODE_NAMES, find_standard_name
from shared.learning.data.lesions import count_voxels, label_components

MAX_NODE_COUNT = 29  # per label; an import reads a higher number in a structure's name as a dose
_MAX_LABEL_COUNT = 255
_NODE_TERM = re.compile(r"(?<![a-z])(?:(?:lymph)?nodes?|ln)(?![a-z])|淋巴结", re.IGNORECASE)


def split_node_labels(
    classes: NDArray[np.uint8], labels: Sequence[Label], metadata: ExportMetadata
) -> tuple[NDArray[np.uint8], list[Label], ExportMetadata]:
    """Return the arguments with one label per 26-connected node: GTVn1, GTVn2 and so on, largest first.

    `classes` has the value i + 1 for `labels[i]`. Nodes beyond `MAX_NODE_COUNT` share the last label.
    """
    split_classes = np.zeros_like(classes)
    split_labels: list[Label] = []
    label_indices: list[int] = []
    for index, label in enumerate(labels):
        mask, first_value = classes == index + 1, len(split_labels) + 1
        max_count = min(MAX_NODE_COUNT, _MAX_LABEL_COUNT - len(split_labels) - len(labels[index + 1 :]))
        if _is_splittable(label, labels) and mask.any():
            components, count = label_components(mask)
            ranks = np.argsort(np.argsort(-count_voxels(components, count, mask), kind="stable"))
            split_classes[mask] = first_value + np.minimum(ranks[components[mask]], max_count - 1)
            names = [f"{label.name}{number + 1}" for number in range(min(count, max_count))]
        else:
            split_classes[mask], names = first_value, [label.name]
        split_labels += [Label(name, value) for value, name in enumerate(names, first_value)]
        label_indices += [index] * len(names)
    if metadata.reviewed is not None:
        metadata = replace(metadata, reviewed=metadata.reviewed[:, label_indices])
    return split_classes, split_labels, metadata


def _is_splittable(label: Label, labels: Sequence[Label]) -> bool:
    """Return whether `label` denotes nodes, and a number after its name would match no other label."""
    is_node_label = any(
        find_standard_name(name, NODE_NAMES) or _NODE_TERM.search(name)
        for name in (label.name, *label.aliases)
    )
    numbered_names = [f"{label.name}{number + 1}" for number in range(MAX_NODE_COUNT)]
    has_collision = any(other.has_name(name) for other in labels if other != label for name in numbered_names)
    return is_node_label and not label.name[-1].isdigit() and not has_collision
