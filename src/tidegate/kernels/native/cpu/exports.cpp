// The C functions that cpu_library.py calls. Those that can fail return a message, or null on success.
#include <memory>
#include <stdexcept>

#include "instruction_sets.h"
#include "mailbox_server.h"

#define TG_EXPORT extern "C" __attribute__((visibility("default")))

using namespace tg;

namespace {

struct Handle {
  Library library;
  std::unique_ptr<MailboxServer> server;  // stops before the library does
};

// The message lasts until this thread's next failure.
template <class Action>
const char* failure_of(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

// Null past the last one.
TG_EXPORT const char* tg_instruction_set(int index) {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  return u64(index) < sets.size() ? sets[index].name : nullptr;
}

TG_EXPORT const char* tg_open(int threads, int instruction_set, Handle** handle) {
  return failure_of([&] {
    *handle = new Handle{{threads, *usable_instruction_sets().at(instruction_set).kernels}, {}};
  });
}

TG_EXPORT void tg_close(Handle* handle) { delete handle; }

TG_EXPORT const char* tg_linear(Handle* handle, const float* x, int tokens, const u8* data, int format, int rows,
                                int columns, float* out, i64 out_stride) {
  return failure_of([&] { handle->library.linear(x, tokens, format, {data, rows, columns}, out, out_stride); });
}

TG_EXPORT const char* tg_expand(Handle* handle, const u8* data, int format, int rows, int columns, const i64* row_ids,
                                int count, float* out) {
  return failure_of([&] { handle->library.expand(format, {data, rows, columns}, row_ids, count, out); });
}

TG_EXPORT const char* tg_ffn(Handle* handle, const float* x, int rows, const FfnLayout* layout, const u64* addresses,
                             const i64* tokens, int pairs, float* out) {
  return failure_of([&] { handle->library.ffn(x, rows, *layout, {pairs, addresses, tokens}, out); });
}

TG_EXPORT const char* tg_serve(Handle* handle, Mailbox* mailbox, const u16* x, int rows, float* out,
                               const FfnLayout* layouts, int layout_count) {
  static_assert(sizeof(Mailbox) == 6528, "cpu_library.py states this size");
  return failure_of([&] {
    if (handle->server) throw std::logic_error("this library already serves a mailbox");
    handle->server = std::make_unique<MailboxServer>(handle->library, MailboxServer::Buffers{mailbox, x, rows, out},
                                                     std::vector(layouts, layouts + layout_count));
  });
}

TG_EXPORT const char* tg_served(Handle* handle, u64* bytes, double* seconds) {
  return failure_of([&] {
    const MailboxServer::Totals totals = handle->server ? handle->server->totals() : MailboxServer::Totals{};
    *bytes = totals.bytes;
    *seconds = totals.seconds;
  });
}
