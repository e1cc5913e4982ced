// Chooses the kernels' instruction set at run time.
#include <atomic>
#include <stdexcept>

#include "cpu/kernels.h"
#include "lcsdk/cpu.h"

namespace lcsdk::cpu {

namespace baseline {
extern const Kernels table;
}
namespace avx2 {
extern const Kernels table;
}
namespace avx512 {
extern const Kernels table;
}

namespace {

std::vector<const Kernels*> list_supported_kernels() {
  std::vector<const Kernels*> tables;
#ifdef LCSDK_X86_VARIANTS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&avx512::table);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    tables.push_back(&avx2::table);
  }
#endif
  tables.push_back(&baseline::table);
  return tables;
}

std::atomic<const Kernels*>& get_selected_kernels() {
  static std::atomic<const Kernels*> table{list_supported_kernels().front()};
  return table;
}

}  // namespace

const Kernels& get_kernels() { return *get_selected_kernels().load(); }

std::vector<std::string> list_variants() {
  std::vector<std::string> names;
  for (const Kernels* table : list_supported_kernels()) names.emplace_back(table->name);
  return names;
}

std::string get_variant() { return get_kernels().name; }

void set_variant(const std::string& name) {
  for (const Kernels* table : list_supported_kernels()) {
    if (name == table->name) return get_selected_kernels().store(table);
  }
  std::string choices;
  for (const std::string& choice : list_variants()) choices += ", " + choice;
  throw std::invalid_argument("this CPU does not support the variant '" + name + "'; choose from " +
                              choices.substr(2));
}

}  // namespace lcsdk::cpu
