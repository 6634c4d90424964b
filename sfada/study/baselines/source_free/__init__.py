"""Baseline adapters that need only the source model and unlabelled target images."""
