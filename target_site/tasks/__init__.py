"""Administration of the target site's tasks, and the choice of a task for each release."""
