"""Scans with several channels: from the files of a data directory, or from the series of a DICOM study."""
