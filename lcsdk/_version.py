"""The package version. CMakeLists.txt and pyproject.toml read it too."""

__version__ = "0.1.0"
