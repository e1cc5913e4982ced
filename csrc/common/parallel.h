// Fork-join parallelism. Threads are started per call and never spin, so no core is busy between
// frames, and a forked process inherits no pool state.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <system_error>
#include <thread>
#include <vector>

#include "lcsdk/cpu.h"

namespace lcsdk::cpu {

// `work_units` is the job size divided by the minimum work per thread. A `max_thread_count` of 0
// means the available cores.
inline int choose_worker_count(int64_t work_units, int max_thread_count) {
  if (work_units < 2) return 1;
  return int(std::min<int64_t>(work_units,
                               max_thread_count > 0 ? max_thread_count : count_available_cores()));
}

// Calls task(index, worker) for each index. Scheduling is dynamic, so a preempted worker delays the
// job little.
template <class Task>
void parallel_for(int64_t task_count, int worker_count, Task task) {
  std::atomic<int64_t> next_index{0};
  const auto run_tasks = [&](int worker) {
    for (int64_t index; (index = next_index++) < task_count;) task(index, worker);
  };
  std::vector<std::thread> threads;
  threads.reserve(size_t(worker_count - 1));
  try {
    for (int worker = 1; worker < worker_count; ++worker) threads.emplace_back(run_tasks, worker);
  } catch (const std::system_error&) {
    // The thread limit is reached; the started threads run all tasks.
  }
  run_tasks(0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace lcsdk::cpu
