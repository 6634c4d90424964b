"""Baseline adapters that also need the labelled source images."""
