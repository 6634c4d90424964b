"""DICOM routing: the listener, rules, and the delivery of contours to destinations."""
