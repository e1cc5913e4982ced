"""Rendering of decisions on frames, and output to a window or a video file."""
