#include "engine/fault.hpp"

#include <atomic>
#include <iomanip>
#include <mutex>
#include <utility>

#include "backend/diagnostics.hpp"
#include "cuda/driver.hpp"
#include "engine/engine.hpp"
#include "support/text.hpp"

namespace stretto {

void check(const Context& context) {
  if (context.device == Device::Cuda) cuda::synchronize(context.device_index);
  detail::throw_device_fault();
}

namespace detail {
namespace {

struct Fault {
  abi::RangeFault index;
  abi::RangeFault expert;
  abi::PeerFault peer;
  abi::attention::BoundaryFault boundary;
  abi::attention::BadIndex mod;
  abi::attention::PageFault page;
  float temperature;
  float padding;
  float elsewhere;
};

thread_local Fault cpu_fault = {};
std::atomic<Fault*> device_fault = nullptr;
std::atomic<uint64_t> reporting_devices = 0;  // A bit for each device.
std::atomic<int> thrown_peer_faults = 0;
constexpr int kMaxDevices = 64;

std::function<void()>& before_throwing() {
  static std::function<void()> action;
  return action;
}

Fault& fault_of(const Context& context) {
  if (context.device == Device::Cpu || is_dry_run(context)) return cpu_fault;
  static std::once_flag allocated;
  std::call_once(allocated, [&] {
    device_fault = static_cast<Fault*>(cuda::allocate_pinned(context.device_index, sizeof(Fault)));
  });
  reporting_devices |= uint64_t{1} << context.device_index % kMaxDevices;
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
                " is in another call: its layer, direction, dtype or sizes differ from this rank's. ",
                "All ranks must make the same calls in the same order. The context can still be used.");
  }
  return text("rank ", fault.rank, " was sent ", fault.rows,
              " rows, which is more than the plan's `most_load`. ",
              "Every rank raises this, and the context can still be used. Discard the step's gradients, ",
              "and skip the batch or plan for more.");
}

std::string describe(const abi::attention::BadIndex& bad, const char* call) {
  using Source = abi::attention::BadIndex::Source;
  if (bad.source == Source::BlockCount) {
    return text("`block_mask` in ", call, " counts ", bad.index,
                " blocks in a row, but has indices for 0 to ", bad.size,
                ". Correct its `kv_num_blocks` or `full_kv_num_blocks`.");
  }
  if (bad.source == Source::BlockIndex) {
    return text("`block_mask` in ", call, " lists the block ", bad.index,
                ", but its blocks of keys are 0 to ", bad.size - 1,
                ". Correct its `kv_indices` or `full_kv_indices`.");
  }
  return text(bad.source == Source::ScoreMod ? "`score_mod` in " : "`mask_mod` in ", call, " reads index ",
              bad.index, " of dimension ", int{bad.axis}, " of its tensor number ", int{bad.table},
              ", whose size there is ", bad.size, ". Clamp the index, or make the tensor larger.");
}

std::string describe(const abi::attention::PageFault& bad, const char* call) {
  using Source = abi::attention::PageFault::Source;
  const std::string found = text("]` in ", call, " is ", bad.value, ", but must be ");
  const std::string range = text("in [", bad.min, ", ", bad.max, "]. ");
  if (bad.source == Source::QueryStart) {
    return text("`query_starts[", bad.index, found, range,
                "It must start at 0, and must not fall or pass the tokens of `q`.");
  }
  if (bad.source == Source::Length) {
    return text("`lengths[", bad.index, found, "0 or ", range,
                "A length includes the request's queries, and must fit its row of `page_table`.");
  }
  if (bad.source == Source::Page) {
    return text("`page_table[", bad.index, ", ", bad.column, found, range,
                "Each key that a query sees needs a page of `k_pages`.");
  }
  return text("`slots[", bad.index, found, "negative or ", range,
              "A slot is 64 times a page of `k_pages`, plus the place in it.");
}

void throw_if_set(const Fault& found, bool is_on_cpu) {
  const char* call = is_on_cpu ? "this call" : "an earlier call, whose result is NaN,";
  if (found.peer.kind != abi::PeerFault::None) {
    ++thrown_peer_faults;
    throw std::runtime_error(text("stretto.moe failed in ", call, " because ", describe(found.peer)));
  }
  if (const auto& [argument, index, value, min, max] = found.boundary; argument != 0) {
    throw std::out_of_range(text(argument == 1 ? "`cu_seqlens[" : "`cu_seqlens_k[", index, "]` in ", call,
                                 " is ", value, ", but must be in [", min, ", ", max,
                                 "]. Boundaries must not fall, or pass the length."));
  }
  if (found.mod.source != 0) throw std::out_of_range(describe(found.mod, call));
  if (found.page.source != 0)
    throw std::out_of_range(describe(found.page, is_on_cpu ? call : "an earlier call"));
  const auto out_of_range = [call](const char* argument, abi::RangeFault range, const std::string& advice) {
    return std::out_of_range(text(argument, " in ", call, " holds ", std::fixed, std::setprecision(0),
                                  range.value, ", but must be in [0, ", range.size, "). ", advice));
  };
  if (found.expert.value != 0) {
    throw out_of_range("`expert_ids`", found.expert,
                       text("To switch a route off, pass -1 or ", static_cast<int>(found.expert.size), "."));
  }
  if (found.index.value != 0) {
    throw out_of_range(
        "a loss's `target` or a gather's `index`", found.index,
        "A label may also equal ignore_index. Check that the tokenizer and the model's vocabulary match.");
  }
  if (found.temperature != 0) {
    throw std::invalid_argument(text("`temperature` in ", call, " is not positive for some token. ",
                                     "For greedy decoding pass 1.0 and read `argmax`."));
  }
  if (found.padding != 0) {
    throw std::invalid_argument(
        text("The backward pass of ", call,
             " got a gradient at padding. The layers had skipped that, because the first ",
             "step's loss did not use it. Mask those positions out of the loss, or patch the model with "
             "padding=\"keep\"."));
  }
  if (found.elsewhere != 0) {
    throw std::runtime_error(
        "An earlier step of an optimizer was not taken, because its gradients held NaN or another rank had a "
        "fault, such as a bad label. Look for that rank's error. If none has one, the training has "
        "diverged.");
  }
}

Result from_every_row(float& word, int64_t rows) {
  return {Matrix{&word, DType::Float32, rows, 1, 0, 1}, Store::IfNonZero};
}

}  // namespace

abi::RangeFault* index_fault(const Context& context) { return &fault_of(context).index; }
abi::RangeFault* expert_fault(const Context& context) { return &fault_of(context).expert; }
abi::attention::BoundaryFault* boundary_fault(const Context& context) { return &fault_of(context).boundary; }
abi::attention::BadIndex* mod_fault(const Context& context) { return &fault_of(context).mod; }
abi::attention::PageFault* page_fault(const Context& context) { return &fault_of(context).page; }
abi::PeerFault* peer_fault(const Context& context) { return &fault_of(context).peer; }

std::array<Result, 2> results_for(abi::RangeFault* fault, int64_t rows) {
  return {from_every_row(fault->value, rows), from_every_row(fault->size, rows)};
}

Result temperature_fault(const Context& context, int64_t rows) {
  return from_every_row(fault_of(context).temperature, rows);
}

Result padding_fault(const Context& context, int64_t rows) {
  return from_every_row(fault_of(context).padding, rows);
}

void throw_device_fault() {
  Fault* fault = device_fault;
  const volatile Fault* latest = fault;
  if (fault == nullptr ||
      (latest->index.value == 0 && latest->expert.value == 0 && latest->boundary.argument == 0 &&
       latest->mod.source == 0 && latest->page.source == 0 && latest->peer.kind == abi::PeerFault::None &&
       latest->temperature == 0 && latest->padding == 0 && latest->elsewhere == 0))
    return;
  // Wait before clearing the fault. A kernel may still be reporting bad labels, and a queued optimizer step
  // must still see the fault.
  for (int device = 0; device < kMaxDevices; ++device) {
    if ((reporting_devices >> device & 1) != 0) cuda::synchronize(device);
  }
  const Fault found = std::exchange(*fault, {});
  if (before_throwing()) before_throwing()();
  throw_if_set(found, false);
}

void before_throwing_device_fault(std::function<void()> action) { before_throwing() = std::move(action); }

bool may_have_device_fault() { return device_fault != nullptr; }

void flag_device_fault(const Context& context, const std::optional<Matrix>& elsewhere, const Matrix& flag) {
  static const Program program = Program::trace(
      "fault_flag", [](PerRow index, PerRow expert, PerRow peer, PerRow boundary, PerRow mod,
                       PerRow temperature, PerRow padding, PerRow elsewhere_before, PerRow elsewhere_now) {
        const Value is_elsewhere = elsewhere_before || elsewhere_now;
        return Values{index || expert || peer || boundary || mod || temperature || padding || is_elsewhere,
                      is_elsewhere};
      });
  const auto one = [](void* word, DType dtype) { return Matrix::row_major(word, dtype, 1, 1); };
  Fault& fault = fault_of(context);
  const Matrix reported = one(&fault.elsewhere, DType::Float32);
  Engine(context).run(program, Shape{1, 1},
                      {one(&fault.index.value, DType::Float32), one(&fault.expert.value, DType::Float32),
                       one(&fault.peer.kind, DType::Int32), one(&fault.boundary.argument, DType::Int32),
                       one(&fault.mod, DType::Int32), one(&fault.temperature, DType::Float32),
                       one(&fault.padding, DType::Float32), reported, elsewhere.value_or(reported)},
                      {flag, from_every_row(fault.elsewhere, 1)});
  throw_cpu_fault();
}

int peer_faults_thrown() { return thrown_peer_faults; }

void throw_cpu_fault() { throw_if_set(std::exchange(cpu_fault, {}), true); }

}  // namespace detail
}  // namespace stretto
