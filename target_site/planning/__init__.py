"""Planning CT links, approved structure sets that come back, and their agreement with predictions."""
