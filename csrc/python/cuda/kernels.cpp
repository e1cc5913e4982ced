#include <array>
#include <optional>
#include <tuple>

#include "python/cuda/bindings.h"

namespace lcsdk::python {
namespace {

DeviceStatistics read_device_statistics(int64_t class_count, int64_t feature_count,
                                        int64_t neighbour_count,
                                        const std::array<Address, 4>& addresses,
                                        const StandardizerPairs& parts) {
  const auto get_table = [&](size_t i) { return cast_to_pointer<const float>(addresses[i]); };
  return {create_statistics(class_count, feature_count, neighbour_count,
                            {get_table(0), get_table(1), get_table(2), get_table(3)}, parts)};
}

// `out` holds the addresses of index, score and known. Returns once they are written.
void decide(py::handle logits, double threshold, std::string_view score, py::handle features,
            const DeviceStatistics* tables, int device, const std::array<Address, 3>& out) {
  const Matrix logit_matrix = read_cuda_matrix(logits, "logits");
  const Matrix feature_matrix = read_cuda_matrix(features, "features");
  const Rule rule{parse_score(score), threshold, true, tables ? tables->statistics : Statistics{}};
  const py::gil_scoped_release gil_release;
  const cuda::DeviceScope scope(device);
  cuda::decide(logit_matrix, rule,
               {cast_to_pointer<int64_t>(out[0]), cast_to_pointer<double>(out[1]),
                cast_to_pointer<bool>(out[2])},
               cudaStreamLegacy, feature_matrix);
  // Otherwise the caller's stream could overwrite the logits while the kernel reads them.
  cuda::check_status(cudaStreamSynchronize(cudaStreamLegacy), "synchronize");
}

}  // namespace

void export_kernels(py::module_& module) {
  py::class_<DeviceStatistics>(module, "Tables").def(py::init(&read_device_statistics));
  module.def("decide", decide);
}

}  // namespace lcsdk::python
