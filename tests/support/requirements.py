"""Skip tests with a missing dependency. LCSDK_TEST_STRICT=1, set in CI, fails them instead."""

import importlib
import os
import shutil

import pytest


def skip_or_fail(reason):
    if os.environ.get("LCSDK_TEST_STRICT") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"requires the program {name}")


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        skip_or_fail(f"requires the package {name}: {error}")
