// The instruction set and core count of the CPU kernels.
#pragma once

#include <string>
#include <vector>

namespace lcsdk::cpu {

// Returns the instruction sets that both this build and this processor support, fastest first.
std::vector<std::string> list_variants();

// Returns the instruction set in use: the fastest, unless set_variant selected another.
std::string get_variant();

// Selects the instruction set `name` for the entire process.
// Throws std::invalid_argument if `name` is not in list_variants().
void set_variant(const std::string& name);

// Returns the number of cores in this process's affinity mask.
int count_available_cores();

}  // namespace lcsdk::cpu
