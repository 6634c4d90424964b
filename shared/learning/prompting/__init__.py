"""The click model, which corrects a contour from clicks, a box or the adjacent slice."""
