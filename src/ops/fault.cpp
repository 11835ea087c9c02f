#include "ops/fault.hpp"

#include <atomic>
#include <iomanip>
#include <mutex>
#include <utility>

#include "backend/diagnostics.hpp"
#include "cuda/driver.hpp"
#include "support/text.hpp"

namespace stretto {

void check(const Context& context) {
  if (context.device == Device::Cuda) cuda::synchronize(context.device_index);
  detail::throw_device_fault();
}

namespace detail {
namespace {

struct Fault {
  float index;
  float size;
  abi::PeerFault peer;
};

thread_local Fault cpu_fault = {};
std::atomic<Fault*> device_fault = nullptr;
std::atomic<int> last_reporting_device = 0;

Fault& fault_of(const Context& context) {
  if (context.device == Device::Cpu || is_dry_run(context)) return cpu_fault;
  static std::once_flag allocated;
  std::call_once(allocated, [&] {
    device_fault = static_cast<Fault*>(cuda::allocate_pinned(context.device_index, sizeof(Fault)));
  });
  last_reporting_device = context.device_index;
  return *device_fault;
}

std::string describe(const abi::PeerFault& fault) {
  if (fault.kind == abi::PeerFault::Late) {
    return text("rank ", fault.rank,
                " did not answer within the context's `timeout`, or has given up itself. ",
                "The context can no longer be used. Create a new one on all ranks.");
  }
  if (fault.kind == abi::PeerFault::OtherCall) {
    return text("rank ", fault.rank,
                " is in another call: its direction, dtype or sizes differ from this rank's. ",
                "All ranks must make the same calls in the same order. The context can still be used.");
  }
  return text("rank ", fault.rank, " was sent ", fault.rows,
              " rows, which is more than the plan's `most_load`. ",
              "Every rank raises this, and the context can still be used. Discard the step's gradients, ",
              "and skip the batch or plan for more.");
}

void throw_if_set(Fault& fault, const char* call) {
  const Fault found = std::exchange(fault, {});
  if (found.peer.kind != abi::PeerFault::None)
    throw std::runtime_error(text("stretto.moe failed in ", call, " because ", describe(found.peer)));
  if (found.index == 0) return;
  throw std::out_of_range(text("a loss's `target` or a gather's `index` in ", call, " holds ", std::fixed,
                               std::setprecision(0), found.index, ", but must be in [0, ", found.size,
                               "). A label may also equal ignore_index. ",
                               "Check that the tokenizer and the model's vocabulary match."));
}

}  // namespace

std::array<Result, 2> index_fault(const Context& context, int64_t rows) {
  Fault& fault = fault_of(context);
  const auto from_every_row = [rows](float& word) {
    return Result(Matrix{&word, DType::Float32, rows, 1, 0, 1}, Store::IfNonZero);
  };
  return {from_every_row(fault.index), from_every_row(fault.size)};
}

abi::PeerFault* peer_fault(const Context& context) { return &fault_of(context).peer; }

void throw_device_fault() {
  Fault* fault = device_fault;
  const volatile Fault* latest = fault;
  if (fault == nullptr || (latest->index == 0 && latest->peer.kind == abi::PeerFault::None)) return;
  // The kernel may still be finding bad labels, which would raise the same fault again later.
  cuda::synchronize(last_reporting_device);
  throw_if_set(*fault, "an earlier call, whose result is NaN,");
}

void throw_cpu_fault() { throw_if_set(cpu_fault, "this call"); }

}  // namespace detail
}  // namespace stretto
