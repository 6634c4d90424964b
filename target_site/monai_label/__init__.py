"""MONAI Label's protocol, with which its stock 3D Slicer plugin contours the worklist."""
