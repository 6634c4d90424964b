"""Transfer of contours between an MR series and the planning CT."""
