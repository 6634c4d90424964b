"""The spool of received DICOM series, and the tables and settings of DICOM routing."""
