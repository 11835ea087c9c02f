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

void throw_if_set(Fault& fault, const char* call) {
  const Fault found = std::exchange(fault, {});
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

void throw_device_fault() {
  Fault* fault = device_fault;
  if (fault == nullptr || *static_cast<volatile float*>(&fault->index) == 0) return;
  // The kernel may still be finding bad labels, which would raise the same fault again later.
  cuda::synchronize(last_reporting_device);
  throw_if_set(*fault, "an earlier call, whose result is NaN,");
}

void throw_cpu_fault() { throw_if_set(cpu_fault, "this call"); }

}  // namespace detail
}  // namespace stretto
