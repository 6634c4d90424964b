"""Quality assurance: flags on predictions, the commissioning set and evaluations."""
