#include "executor/worker_pool.h"

#include <system_error>

namespace lcsdk::cuda {

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
  }
  job_posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void WorkerPool::run_job(int worker_count, const std::function<void(bool)>& job) {
  if (worker_count == 0) return job(true);
  try {
    while (int(threads_.size()) < worker_count) threads_.emplace_back([this] { run_worker(); });
  } catch (const std::system_error&) {
    // The thread limit is reached; the existing threads run the job.
  }
  {
    const std::lock_guard lock(mutex_);
    job_ = &job;
    open_slot_count_ = worker_count;
  }
  job_posted_.notify_all();
  job(true);
  {
    const std::lock_guard lock(mutex_);
    open_slot_count_ = 0;
  }
  // Each worker has at most one task left, which takes less time than sleeping and waking.
  while (active_count_ > 0) std::this_thread::yield();
}

void WorkerPool::run_worker() {
  std::unique_lock lock(mutex_);
  for (;;) {
    job_posted_.wait(lock, [this] { return open_slot_count_ > 0 || is_closed_; });
    if (is_closed_) return;
    --open_slot_count_;
    ++active_count_;
    const auto& job = *job_;
    lock.unlock();
    job(false);
    --active_count_;
    lock.lock();
  }
}

}  // namespace lcsdk::cuda
