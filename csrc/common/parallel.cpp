#include "common/parallel.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace lcsdk::cpu {

int count_available_cores() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return int(std::max(1u, std::thread::hardware_concurrency()));
}

}  // namespace lcsdk::cpu
