"""Frames, preprocessing recipes, decoding, regions and image directories."""
