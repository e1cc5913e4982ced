"""Run all CPU timing benchmarks, each in a separate process: python -m benchmarks"""

import subprocess
import sys

for module in "kernels", "frames", "programs", "features", "streams", "multi_stream", "paper":
    print(f"\n## python -m benchmarks.{module}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{module}"], check=True)
