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

thread_local LabelFault cpu_fault = {};
std::atomic<LabelFault*> device_fault = nullptr;
std::atomic<int> last_reporting_device = 0;

void throw_if_set(LabelFault& fault, const char* call) {
  const LabelFault found = std::exchange(fault, {});
  if (found.label == 0) return;
  throw std::out_of_range(text("`target` of ", call, " holds the label ", std::fixed, std::setprecision(0),
                               found.label, ", but labels must be in [0, ", found.vocabulary,
                               ") or equal ignore_index. ",
                               "Check that the tokenizer and the model's vocabulary match."));
}

}  // namespace

LabelFault* label_fault(const Context& context) {
  if (context.device == Device::Cpu || is_dry_run(context)) return &cpu_fault;
  static std::once_flag allocated;
  std::call_once(allocated, [&] {
    device_fault = static_cast<LabelFault*>(cuda::allocate_pinned(context.device_index, sizeof(LabelFault)));
  });
  last_reporting_device = context.device_index;
  return device_fault;
}

void throw_device_fault() {
  LabelFault* fault = device_fault;
  if (fault == nullptr || *static_cast<volatile float*>(&fault->label) == 0) return;
  // The kernel may still be finding bad labels, which would raise the same fault again later.
  cuda::synchronize(last_reporting_device);
  throw_if_set(*fault, "an earlier loss call, whose result is NaN,");
}

void throw_cpu_fault() { throw_if_set(cpu_fault, "the loss"); }

}  // namespace detail
}  // namespace stretto
