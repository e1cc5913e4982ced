"""Speed and quality benchmarks. Run each from the checkout: python -m benchmarks.NAME"""

import os
import sys

# Disable telemetry before any baseline framework is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # OpenVINO and NNCF then use their no-op stubs
