#include "lcsdk/cpu.h"
#include "python/conversions.h"

PYBIND11_MODULE(_native, module) {
  using namespace lcsdk;

  python::register_exception_translator();

  module.def("list_variants", cpu::list_variants);
  module.def("get_variant", cpu::get_variant);
  module.def("set_variant", cpu::set_variant);
  module.def("count_available_cores", cpu::count_available_cores);
  python::export_decide(module);
  python::export_encoder(module);
  python::export_layers(module);
  python::export_preprocess(module);
}
