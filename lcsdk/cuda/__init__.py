"""Driver detection and arrays in GPU memory."""
