"""Atomic writes, the overwrite check, checksummed archives and the artifact cache."""
