"""The OpenMax baseline."""
