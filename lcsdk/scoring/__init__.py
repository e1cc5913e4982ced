"""Scores, decisions, thresholds and ROC curves."""
