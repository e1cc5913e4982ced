#include "python/cuda/bindings.h"

PYBIND11_MODULE(_cuda, module) {
  using namespace lcsdk;
  using namespace lcsdk::python;

  py::module_::import("lcsdk._native");  // for Recipe and Rule
  register_exception_translator();

  module.attr("CUDA_VERSION") = CUDART_VERSION;
  module.attr("ARCHITECTURES") = LCSDK_CUDA_ARCHITECTURES;
  export_dlpack(module);
  export_executor(module);
  export_kernels(module);
  export_memory(module);
}
