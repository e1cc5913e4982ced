"""Monitoring of a deployment: drift detection and Prometheus metrics."""
