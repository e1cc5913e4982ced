import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

import lcsdk
from lcsdk import _native
from lcsdk.errors import ModelError
from tests.support import data, requirements, synthetic

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A background shell job ignores SIGINT, and the subprocesses under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Disable telemetry for tests that import these libraries directly.
os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

QUICK_PATHS = (
    *("openmax", "scoring", "storage", "graph/test_importer.py"),
    *("images/test_decoding.py", "images/test_preprocess.py", "images/test_preprocess_kernel.py"),
    *("models/test_bundle.py", "models/test_labels.py", "test_recognizer.py"),
)
SLOW_FIXTURES = {"data_directory", "resnet18", "run_cli"}


def pytest_collection_modifyitems(items):
    quick_prefixes = tuple(f"tests/{path}" for path in QUICK_PATHS)
    for item in items:
        if not item.nodeid.startswith(quick_prefixes) or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")
    # Start the long compilations of tests/gpu first, so that they overlap with other tests.
    items.sort(key=lambda item: item.path.parent.name != "gpu")


@pytest.fixture(scope="session", autouse=True)
def cache_directory(pytestconfig):
    """Cache downloads across test runs, separately from the user's cache."""
    return os.environ.setdefault("LCSDK_CACHE", str(pytestconfig.cache.mkdir("lcsdk")))


@pytest.fixture(scope="session")
def data_directory():
    if not (data.DATA_DIRECTORY / "data").is_dir():
        requirements.skip_or_fail(data.MISSING_DATA_MESSAGE)
    return data.DATA_DIRECTORY


@pytest.fixture(params=_native.list_variants())
def variant(request):
    """Run the test once per supported instruction set."""
    _native.set_variant(request.param)
    yield request.param
    _native.set_variant(_native.list_variants()[0])


@pytest.fixture(scope="session")
def resnet18(cache_directory):
    try:
        recognizer = lcsdk.Recognizer(device="cpu")
    except ModelError as error:
        if "cannot download" not in str(error):
            raise
        requirements.skip_or_fail(f"requires the resnet18 weights: {error}")
    with recognizer:
        yield recognizer


@pytest.fixture(scope="session")
def color_model_path(tmp_path_factory):
    return synthetic.save_model(
        synthetic.build_color_model(), tmp_path_factory.mktemp("synthetic") / "colors.onnx"
    )


@pytest.fixture
def color_recognizer(color_model_path):
    """A recognizer whose known classes are red, green and blue images."""
    with lcsdk.Recognizer(color_model_path, device="cpu", **synthetic.COLOR_SETTINGS) as recognizer:
        yield recognizer


@pytest.fixture(scope="session")
def run_cli(tmp_path_factory):
    """Return a function that runs the CLI in a subprocess, outside the checkout."""
    working_directory = tmp_path_factory.mktemp("cwd")

    def run_command(*arguments, cwd=working_directory, **options):
        command = [sys.executable, "-m", "lcsdk", *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, cwd=cwd, timeout=600, **options
        )

    return run_command
