"""Open-set recognition metrics and the paper's experiments, for any model and dataset."""
