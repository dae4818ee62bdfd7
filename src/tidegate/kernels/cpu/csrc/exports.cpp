// This file exports the C functions that cpu/bindings.py declares. Those that can fail return a message, or null on
// success.
#include <memory>
#include <stdexcept>

#include "quantize_q8_0.h"
#include "instruction_sets.h"
#include "mailbox_server.h"

#define TG_EXPORT extern "C" __attribute__((visibility("default")))

using namespace tg;

namespace {

struct Handle {
  Library library;
  std::unique_ptr<MailboxServer> server;  // This is declared last so that it stops before the library does.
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

// Returns null past the last instruction set.
TG_EXPORT const char* tg_instruction_set(int index) {
  const std::vector<InstructionSet> sets = usable_instruction_sets();
  return u64(index) < sets.size() ? sets[index].name : nullptr;
}

TG_EXPORT const char* tg_open(int threads, int instruction_set, Handle** handle) {
  return failure_of(
      [&] { *handle = new Handle{{threads, *usable_instruction_sets().at(instruction_set).kernels}, {}}; });
}

TG_EXPORT void tg_close(Handle* handle) { delete handle; }

TG_EXPORT void tg_quantize_q8_0(const u16* weights, int is_f16, i64 blocks, signed char* codes, i64 codes_stride,
                                float* scales) {
  quantize_q8_0(weights, is_f16, blocks, codes, codes_stride, scales);
}

TG_EXPORT const char* tg_linear(Handle* handle, const float* x, int tokens, const u8* data, int format, int rows,
                                int columns, float* out, i64 out_stride) {
  return failure_of([&] { handle->library.linear(x, tokens, format, {data, rows, columns}, out, out_stride); });
}

TG_EXPORT const char* tg_get_rows(Handle* handle, const u8* data, int format, int rows, int columns, const i64* row_ids,
                                  int count, float* out) {
  return failure_of([&] { handle->library.get_rows(format, {data, rows, columns}, row_ids, count, out); });
}

TG_EXPORT const char* tg_ffn(Handle* handle, const float* x, int rows, const FfnLayout* layout, const u64* addresses,
                             const i64* tokens, int assignments, float* out) {
  return failure_of([&] { handle->library.ffn(x, rows, *layout, {assignments, addresses, tokens}, out); });
}

TG_EXPORT const char* tg_rope_and_cache(Handle* handle, const Projections* x, const Rotation* rotation,
                                        const BatchRows* rows, const Pages* pages, float* q_out) {
  return failure_of([&] { handle->library.rope_and_cache(*x, *rotation, *rows, *pages, q_out); });
}

TG_EXPORT const char* tg_attend(Handle* handle, const Queries* queries, const BatchRows* rows, const Pages* pages,
                                float* out) {
  return failure_of([&] { handle->library.attend(*queries, *rows, *pages, out); });
}

TG_EXPORT const char* tg_delta_net(Handle* handle, const DeltaNet* net, const Columns* inputs, int rows,
                                   const Segment* segments, int entries, const States* states, float* out) {
  return failure_of([&] { handle->library.delta_net(*net, *inputs, rows, segments, entries, *states, out); });
}

TG_EXPORT const char* tg_add_norm(Handle* handle, float* residual, int tokens, int hidden, const ResidualUpdate* update,
                                  const float* weight, float eps, float* out) {
  return failure_of([&] { handle->library.add_norm(residual, tokens, hidden, *update, weight, eps, out); });
}

TG_EXPORT const char* tg_topk_experts(Handle* handle, const float* logits, int tokens, const Router* router, i64* ids,
                                      float* topk_weights) {
  return failure_of([&] { handle->library.topk_experts(logits, tokens, *router, ids, topk_weights); });
}

TG_EXPORT const char* tg_locate(Handle* handle, HostCache* cache, const i64* ids, int count, i64 first, int evict_first,
                                u64* addresses) {
  return failure_of([&] { handle->library.locate(*cache, {ids, count, first}, evict_first, addresses, nullptr); });
}

TG_EXPORT const char* tg_read(Handle* handle, HostCache* cache, const i64* ids, int count, i64 first,
                              const u64* targets) {
  return failure_of([&] { handle->library.read(*cache, {ids, count, first}, targets); });
}

TG_EXPORT const char* tg_serve(Handle* handle, Mailbox* mailbox, const u16* x, int rows, float* out, int capacity,
                               const FfnLayout* layouts, int layout_count, HostCache* cache) {
  return failure_of([&] {
    if (handle->server) throw std::logic_error("this library already serves a mailbox");
    const MailboxServer::Buffers buffers{mailbox, x, rows, out, std::min(capacity, MAILBOX_ASSIGNMENTS), cache};
    handle->server =
        std::make_unique<MailboxServer>(handle->library, buffers, std::vector(layouts, layouts + layout_count));
  });
}

TG_EXPORT const char* tg_check_mailbox(Handle* handle) {
  return failure_of([&] {
    if (handle->server) handle->server->check();
  });
}
