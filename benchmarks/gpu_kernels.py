"""`decide` on CUDA logits against PyTorch. Requires neither TensorRT nor pycuda."""

import torch

from benchmarks.decision import create_implementations, time_decide
from benchmarks.table import Table, format_min_target
from lcsdk.timing import time_interleaved

SHAPES = [(n, k) for k in (2, 10, 100, 1000, 21_843) for n in (1, 64, 4096)]
SHAPES += [(1_000_000, 2), (1_000_000, 10), (1_000_000, 100)]


def measure_bandwidth(table, class_count):
    # 4 GB of logits and 4 GB for verification would exceed the memory of a small Jetson.
    row_count = min(10**9, torch.cuda.mem_get_info()[0] // 16) // class_count
    logits, calls = create_implementations((row_count, class_count), "cuda")
    destination = torch.empty_like(logits)

    def copy_logits():
        destination.copy_(logits)
        torch.cuda.synchronize()

    timings = time_interleaved({"lcsdk": calls["lcsdk"], "copy": copy_logits}, 0.2, 0)
    rates = logits.nbytes / timings["lcsdk"].median, 2 * logits.nbytes / timings["copy"].median
    cells = (f"{rate / 1e9:,.0f} GB/s" for rate in rates)
    table.print_row(
        f"{row_count:,}", class_count, *cells, format_min_target(rates[0] / rates[1], 0.8, "{:.0%}")
    )


def main():
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark requires a GPU and a CUDA build of PyTorch")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}. Medians, from Python.")
    table = Table("decide, float32", "N", "K", "lcsdk", "PyTorch", "speedup")
    for shape in SHAPES:
        time_decide(table, shape, 3, "cuda")
    table = Table("decide, bandwidth", "N", "K", "lcsdk (read)", "copy (read + write)", "ratio")
    for class_count in 100, 1000, 21_843:
        measure_bandwidth(table, class_count)


if __name__ == "__main__":
    main()
