"""`FrameSource` implementations for files, cameras, URLs and iterables."""
