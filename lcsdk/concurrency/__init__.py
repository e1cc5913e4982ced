"""The thread pool and fork handlers."""
