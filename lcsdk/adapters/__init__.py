"""Lazy import and configuration of third-party libraries."""
