// This file answers the jobs that the GPU posts in the mailbox (see mailbox.h). Its thread spins while jobs keep
// coming, and sleeps between polls when the server is idle.
#include "mailbox_server.h"

#include <algorithm>
#include <stdexcept>

namespace tg {
namespace {

// Jobs come every few hundred microseconds while anything is decoding, so this much silence means an idle server.
constexpr auto SPIN_BEFORE_SLEEP = std::chrono::milliseconds(50);
constexpr auto IDLE_POLL_INTERVAL = std::chrono::milliseconds(1);

}  // namespace

MailboxServer::MailboxServer(Library& library, Buffers buffers, std::vector<FfnLayout> layouts)
    : library_(library),
      buffers_(buffers),
      layouts_(std::move(layouts)) {
  // A buffer that grew during a prompt would stall it for tens of milliseconds each time, in page faults.
  x_f32_.reserve<float>(u64(buffers_.rows) * layouts_.front().hidden);
  for (const FfnLayout& layout : layouts_) library_.reserve_for_ffn(buffers_.rows, layout);
  thread_ = std::thread(&MailboxServer::poll, this);
}

MailboxServer::~MailboxServer() {
  stopping_ = true;
  thread_.join();
}

void MailboxServer::check() {
  const std::lock_guard lock(failure_mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void MailboxServer::poll() {
  try {
    while (!stopping_) has_job() ? answer_until_idle() : std::this_thread::sleep_for(IDLE_POLL_INTERVAL);
  } catch (...) {
    library_.keep_awake(false);
    const std::lock_guard lock(failure_mutex_);
    failure_ = std::current_exception();
    buffers_.mailbox->failed = 1;
  }
}

void MailboxServer::answer_until_idle() {
  library_.keep_awake(true);
  for (Spinner spinner; !stopping_ && spinner.waited() < SPIN_BEFORE_SLEEP;) {
    if (has_job()) {
      answer();
      spinner = {};
    } else {
      spinner.pause();
    }
  }
  library_.keep_awake(false);
}

bool MailboxServer::has_job() const { return buffers_.mailbox->posted != buffers_.mailbox->answered; }

void MailboxServer::answer() {
  Mailbox& mailbox = *buffers_.mailbox;
  const u32 posted = __atomic_load_n(&mailbox.posted, __ATOMIC_ACQUIRE);
  const int count = mailbox.count;
  const bool is_locate = buffers_.cache && (mailbox.layout == LOCATE || mailbox.layout == LOCATE_FOR_PROMPT);
  if (u32(count) > u32(is_locate ? MAILBOX_ASSIGNMENTS : buffers_.capacity)) {
    throw std::out_of_range("a job has more assignments than fit");
  }
  ids_.assign(mailbox.tokens, mailbox.tokens + count);
  is_locate ? locate(count) : compute(count);
  __atomic_store_n(&mailbox.answered, posted, __ATOMIC_RELEASE);
}

void MailboxServer::locate(int count) {
  Mailbox& mailbox = *buffers_.mailbox;
  library_.locate(*buffers_.cache, {ids_.data(), count, 0}, mailbox.layout == LOCATE_FOR_PROMPT, mailbox.addresses,
                  reinterpret_cast<u64*>(buffers_.out));
}

void MailboxServer::compute(int count) {
  Mailbox& mailbox = *buffers_.mailbox;
  const Clock::time_point start = Clock::now();
  if (u32(mailbox.layout) >= layouts_.size()) throw std::out_of_range("a job names a layout that is not served");
  const FfnLayout& layout = layouts_[mailbox.layout];
  int rows = 0;
  for (const i64 token : ids_) {
    if (u64(token) >= u64(buffers_.rows)) throw std::out_of_range("a job names a row beyond its input");
    rows = std::max(rows, int(token) + 1);
  }
  float* x = x_f32_.data<float>();
  library_.to_floats(buffers_.x, rows, layout.hidden, x);
  library_.ffn(x, rows, layout, {count, mailbox.addresses, ids_.data()}, buffers_.out);
  mailbox.nanoseconds = std::min<i64>((Clock::now() - start) / std::chrono::nanoseconds(1), ~0u);
}

}  // namespace tg
