"""Other tools, for comparison. MONAI runs in a separate process, with the packages in PEER_DIRECTORY."""
