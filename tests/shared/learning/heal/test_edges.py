import numpy as np

from shared.learning.heal.edges import compute_edge_agreement, detect_edges, select_sample_by_edges


def create_disc(radius):
    y, x = np.indices((32, 32))
    return np.stack([np.hypot(y - 16, x - 15) < radius, np.zeros((32, 32), bool)]).astype(np.uint8)


def test_sample_with_highest_edge_agreement_is_selected():
    samples = [create_disc(radius)[:, None].astype(np.float32) for radius in (0, 4, 8, 12)]
    assert select_sample_by_edges(samples, create_disc(8)) is samples[2]
    assert [compute_edge_agreement(sample[:, 0], detect_edges(create_disc(8))) for sample in samples] == [
        0,
        0,
        1,
        0,
    ]


def test_empty_mask_selects_first_sample():
    samples = [create_disc(radius)[:, None].astype(np.float32) for radius in (4, 8)]
    assert select_sample_by_edges(samples, create_disc(0)) is samples[0]
