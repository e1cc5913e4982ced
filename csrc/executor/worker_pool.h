// Persistent threads for jobs of about 100 microseconds, too short to amortize thread creation.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace lcsdk::cuda {

class WorkerPool {
 public:
  WorkerPool() = default;
  WorkerPool(const WorkerPool&) = delete;
  ~WorkerPool();

  // Calls job(true) on this thread, and job(false) on up to `worker_count` threads that wake before
  // that call returns. So the job must distribute its work dynamically. It must not throw.
  void run_job(int worker_count, const std::function<void(bool is_caller)>& job);

 private:
  void run_worker();

  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable job_posted_;
  const std::function<void(bool)>* job_ = nullptr;
  int open_slot_count_ = 0;
  std::atomic<int> active_count_{0};
  bool is_closed_ = false;
};

}  // namespace lcsdk::cuda
