"""Location of the public images, videos and models that tests and benchmarks read in place."""

import os
from pathlib import Path

ENVIRONMENT_VARIABLE = "LCSDK_TEST_DATA"
DATA_DIRECTORY = Path(
    os.environ.get(ENVIRONMENT_VARIABLE) or Path(__file__).resolve().parents[3] / "shared"
)
MISSING_DATA_MESSAGE = f"requires the test data: set {ENVIRONMENT_VARIABLE} to its directory"


def require_data(relative_path: str) -> Path:
    path = DATA_DIRECTORY / relative_path
    if not path.exists():
        raise SystemExit(f"this benchmark {MISSING_DATA_MESSAGE}")
    return path
