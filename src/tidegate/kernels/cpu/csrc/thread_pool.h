// This header declares a work-stealing thread pool, which runs a parallel for loop over numbered tasks. It is built for
// jobs as short as tens of microseconds.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "quant/csrc/base.h"

namespace tg {

using Clock = std::chrono::steady_clock;

// A Spinner busy-waits, and now and then yields its core to a thread with real work.
class Spinner {
 public:
  void pause();
  // This advances only at each yield, which keeps the clock out of the loop.
  Clock::duration waited() const { return waited_; }

 private:
  u32 pauses_ = 0;
  Clock::time_point start_;
  Clock::duration waited_{};
};

// Each thread starts with its own range of a job's tasks, so it reads contiguous memory and contends with nobody. When
// that is done, it steals the last half of the longest range that is left. Stealing single tasks would break up the
// order on which a matmul's prefetches rely. A job is over when its tasks are, whoever ran them, so a thread that is
// asleep or descheduled delays nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // The caller of `run` counts as one of the threads.
  ~ThreadPool();

  int threads() const { return int(shares_.size()); }

  // Calls `task(index, thread)` for each index under `count`, and waits. Only one thread may call this at a time, and
  // tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    run(count, &task,
        [](const void* erased, int index, int thread) { (*static_cast<const Task*>(erased))(index, thread); });
  }

  // While this is set, workers that are awake do not go to sleep.
  void keep_awake(bool awake) { keep_awake_.store(awake, std::memory_order_relaxed); }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  // These are the unclaimed tasks [first, end), packed so that one compare-and-swap claims from either end.
  struct TaskRange {
    std::atomic<u64> bounds{0};
    u32 size() const;
    bool claim_first(int& index);
    void move_last_half(TaskRange& empty);
  };

  // Only `run` fills `dealt`, and only the share's own thread fills `stolen`. They are apart because a thread that is
  // late for one job may steal from the next while that is still being dealt.
  struct alignas(128) Share {
    TaskRange dealt, stolen;
  };

  void run(int count, const void* task, Call call);
  void work(int thread);
  bool run_range(TaskRange& range, int thread);
  TaskRange* longest_range(int thread);
  void worker_loop(int thread);
  u32 await_job(u32 seen);
  void wake_workers();
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;

  // A claimed task keeps its job from ending, so `task_` and `call_` are read only after a claim.
  alignas(128) std::atomic<u32> job_number_{0};
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> keep_awake_{false}, stopping_{false};

  alignas(128) std::atomic<int> unfinished_{0};

  alignas(128) std::atomic<int> sleepers_{0};
  std::mutex sleep_mutex_;
  std::condition_variable wake_;
};

}  // namespace tg
