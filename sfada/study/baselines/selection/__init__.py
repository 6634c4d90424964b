"""Baseline selectors, which choose the slices to annotate."""
