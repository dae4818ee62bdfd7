// This file implements the work-stealing thread pool. Idle workers spin for a while before they sleep, because the next
// job usually comes within microseconds.
#include "thread_pool.h"

namespace tg {
namespace {

// This is longer than the gaps within and between decode steps. Waking a thread costs tens of microseconds.
constexpr auto SPIN_BEFORE_SLEEP = std::chrono::milliseconds(2);
constexpr u32 PAUSES_PER_YIELD = 1024;  // That is 20 to 60 microseconds on x86.

}  // namespace

void Spinner::pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // The `yield` instruction would not slow the loop.
#endif
  if (++pauses_ % PAUSES_PER_YIELD != 0) return;
  if (pauses_ == PAUSES_PER_YIELD) start_ = Clock::now();
  std::this_thread::yield();
  waited_ = Clock::now() - start_;
}

u32 ThreadPool::TaskRange::size() const {
  const u64 seen = bounds.load(std::memory_order_relaxed);
  return u32(seen >> 32) - u32(seen);
}

bool ThreadPool::TaskRange::claim_first(int& index) {
  u64 seen = bounds.load(std::memory_order_relaxed);
  while (u32(seen) < u32(seen >> 32)) {
    if (bounds.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) {
      index = u32(seen);
      return true;
    }
  }
  return false;
}

void ThreadPool::TaskRange::move_last_half(TaskRange& empty) {
  u64 seen = bounds.load(std::memory_order_relaxed);
  while (u32(seen) < u32(seen >> 32)) {
    const u64 first = u32(seen), end = seen >> 32, middle = (first + end) / 2;
    if (bounds.compare_exchange_weak(seen, middle << 32 | first, std::memory_order_acquire)) {
      return empty.bounds.store(end << 32 | middle, std::memory_order_release);
    }
  }
}

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::worker_loop, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  wake_workers();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* task, Call call) {
  if (count <= 1 || threads() == 1) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto boundary = [&](int thread) { return (u64(count) * thread + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].dealt.bounds.store(boundary(thread + 1) << 32 | boundary(thread), std::memory_order_release);
  }
  wake_workers();
  work(0);
  for (Spinner spinner; unfinished_.load(std::memory_order_acquire) != 0;) spinner.pause();
}

void ThreadPool::wake_workers() {
  ++job_number_;
  if (sleepers_ == 0) return;
  const std::lock_guard lock(sleep_mutex_);
  wake_.notify_all();
}

void ThreadPool::work(int thread) {
  Share& own = shares_[thread];
  if (run_range(own.dealt, thread)) return;
  while (TaskRange* victim = longest_range(thread)) {
    victim->move_last_half(own.stolen);
    if (run_range(own.stolen, thread)) return;
  }
}

// Runs the range's tasks in order, and returns whether that ended the job.
bool ThreadPool::run_range(TaskRange& range, int thread) {
  int finished = 0;
  for (int index; range.claim_first(index); ++finished) call_(task_, index, thread);
  return finished != 0 && unfinished_.fetch_sub(finished, std::memory_order_release) == finished;
}

// Returns null if all the ranges are empty. Each thread starts with its neighbour, so that ties spread the thieves out.
ThreadPool::TaskRange* ThreadPool::longest_range(int thread) {
  TaskRange* longest = nullptr;
  u32 most = 0;
  for (int distance = 1; distance <= threads(); ++distance) {
    Share& share = shares_[(thread + distance) % threads()];
    for (TaskRange* range : {&share.dealt, &share.stolen}) {
      if (const u32 size = range->size(); size > most) {
        longest = range;
        most = size;
      }
    }
  }
  return longest;
}

void ThreadPool::worker_loop(int thread) {
  for (u32 seen = await_job(0); !stopping_; seen = await_job(seen)) work(thread);
}

u32 ThreadPool::await_job(u32 seen) {
  Spinner spinner;
  while (job_number_ == seen && (spinner.waited() < SPIN_BEFORE_SLEEP || keep_awake_)) spinner.pause();
  if (job_number_ == seen) {
    std::unique_lock lock(sleep_mutex_);
    ++sleepers_;
    wake_.wait(lock, [&] { return job_number_ != seen; });
    --sleepers_;
  }
  return job_number_;
}

}  // namespace tg
