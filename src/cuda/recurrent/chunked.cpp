// Launches the chunked Hopper kernels of a recurrence.
#include <algorithm>
#include <vector>

#include "backend/recurrent.hpp"
#include "cuda/recurrent/operands.hpp"
#include "cuda/recurrent/plan.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace recurrent {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::view_of;

Rule rule_of(const Recurrence& call) {
  if (!call.is_delta_rule) return Rule::Plain;
  return call.log_decay.sizes[3] > 1 ? Rule::DeltaByChannel : Rule::Delta;
}

/// The kernels of one pass, and the scratch memory that they share.
class ChunkedCall {
 public:
  ChunkedCall(Launcher& launcher, const Recurrence& call, const Sequences& sequences)
      : launcher_(launcher),
        call_(call),
        rule_(rule_of(call)),
        problem_{.sequences = sequences,
                 .heads = static_cast<int>(call.value.sizes[2]),
                 .group = static_cast<int>(call.value.sizes[2] / call.key.sizes[2]),
                 .key_size = static_cast<int>(call.key.sizes[3]),
                 .value_size = static_cast<int>(call.value.sizes[3]),
                 .normalizes = call.normalizes,
                 .scale = static_cast<float>(call.scale),
                 .segments = count_segments(call, sequences.count)},
        slots_(sequences.slots(call.cu_seqlens.has_value())),
        query_(Staged::input(launcher, Form::Rows, call.query, call.query)),
        key_(Staged::input(launcher, Form::Rows, call.key, call.key)),
        value_(Staged::input(launcher, Form::Rows, call.value, call.value)),
        log_decay_(is_by_channel() ? Staged::input(launcher, Form::Floats, call.log_decay, call.log_decay)
                                   : Staged{}) {}

  void forward(const RecurrenceOutputs& outputs) {
    const std::vector<detail::Buffer> matrices = prepare();
    const Staged out = Staged::output(launcher_, Form::Rows, outputs.out, call_.value);
    run_mainloop(Pass::Outputs, value_, out, call_.initial_state, outputs.final_state);
    out.write_back(launcher_);
    clear_outside({outputs.out});
  }

  void backward(const RecurrenceUpstream& upstream, const RecurrenceGradients& gradients) {
    const detail::Buffer gates = allocate(records_.gates);
    std::vector<detail::Buffer> matrices = prepare();
    const detail::Buffer states = allocate(records_.states, problem_.value_panels());
    const detail::Buffer grad_states = allocate(records_.grad_states, problem_.value_panels());
    const Staged residual =
        call_.is_delta_rule ? Staged::output(launcher_, Form::Rows, std::nullopt, call_.value) : value_;
    run_mainloop(Pass::States, value_, residual, call_.initial_state, std::nullopt);
    const Staged grad_out = Staged::input(launcher_, Form::Rows, upstream.out, call_.value);
    const Staged grad_value = Staged::output(launcher_, Form::Rows, gradients.value, call_.value);
    run_mainloop(Pass::Reverse, grad_out, grad_value, upstream.final_state, gradients.initial_state);
    grad_value.write_back(launcher_);
    matrices.clear();

    const int parts = is_by_channel() ? problem_.group : 1;
    const Staged grad_query = Staged::output(launcher_, Form::Rows, gradients.query, call_.query, parts);
    const Staged grad_key = Staged::output(launcher_, Form::Rows, gradients.key, call_.key, parts);
    const Staged grad_decay = staged_output(is_by_channel() ? gradients.log_decay : std::nullopt);
    const int items = problem_.key_heads() * parts;
    launch(gradients_source(rule_), "all chunks in parallel",
           std::min<int64_t>(slots_ * items, launcher_.sm_count()), [&] {
             return GradientParams{.query = map(query_),
                                   .key = map(key_),
                                   .residual = map(residual),
                                   .grad_out = map(grad_out),
                                   .grad_value = map(grad_value),
                                   .grad_query = map(grad_query),
                                   .grad_key = map(grad_key),
                                   .problem = problem_,
                                   .slots = static_cast<int>(slots_),
                                   .items_of_slot = items,
                                   .log_decay = log_decay_.view(),
                                   .records = records_,
                                   .gradients = gates_of(gradients, grad_decay),
                                   .has_own_beta = call_.own_beta.has_value()};
           });
    for (const Staged* gradient : {&grad_query, &grad_key, &grad_decay}) gradient->write_back(launcher_);
    clear_outside({gradients.query, gradients.key, gradients.value, gradients.log_decay, gradients.beta,
                   gradients.own_beta, gradients.skip});
  }

 private:
  [[nodiscard]] bool is_by_channel() const { return rule_ == Rule::DeltaByChannel; }

  template <class Tensors>
  [[nodiscard]] GateViews gates_of(const Tensors& each, const Staged& channel_decays) const {
    return {is_by_channel() ? channel_decays.view() : view_of(each.log_decay), view_of(each.beta),
            view_of(each.own_beta), view_of(each.skip)};
  }

  /// An fp32 result that the kernel skips if it is absent.
  Staged staged_output(const std::optional<Tensor>& tensor) {
    return tensor ? Staged::output(launcher_, Form::Floats, tensor, *tensor) : Staged{};
  }

  [[nodiscard]] abi::TensorMap map(const Staged& tensor) const {
    return tensor.map(call_.cu_seqlens.has_value());
  }

  /// `make_params` is not called in a dry run, which has no driver.
  template <class MakeParams>
  void launch(const KernelSource& source, const std::string& description, int64_t blocks,
              const MakeParams& make_params) {
    const Kernel* kernel = launcher_.load(source, description);
    if (kernel == nullptr) return;
    auto params = make_params();
    std::array<void*, 1> arguments = {&params};
    kernel->launch(launcher_.stream(), {blocks}, arguments);
  }

  /// Points `records` at `count` of them for each head of each slot.
  template <class Record>
  detail::Buffer allocate(Record*& records, int64_t count = 1) {
    detail::Buffer buffer = launcher_.allocate(DType::Float32, slots_ * problem_.heads,
                                               count * int64_t{sizeof(Record) / sizeof(float)});
    records = static_cast<Record*>(buffer.data);
    return buffer;
  }

  /// Returns the memory of the records that only the mainloop reads.
  std::vector<detail::Buffer> prepare() {
    std::vector buffers = {allocate(records_.factors), allocate(records_.mixing)};
    if (call_.is_delta_rule) buffers.push_back(allocate(records_.inverse));
    if (is_by_channel()) {
      buffers.push_back(allocate(records_.channel_decays));
      buffers.push_back(allocate(records_.decayed_keys));
    }
    const int blocks_of_slot = problem_.key_heads() * abi::ceil_div(problem_.group, prepared_heads(rule_));
    // That is about one wave of blocks.
    const int tokens_ahead = abi::ceil_div(2 * launcher_.sm_count(), blocks_of_slot) * kChunkTokens;
    launch(prepare_source(rule_), "all chunks in parallel", slots_ * blocks_of_slot, [&] {
      return PrepareParams{map(query_), map(key_),   problem_, gates_of(call_, log_decay_),
                           records_,    tokens_ahead};
    });
    return buffers;
  }

  struct SegmentStates {
    detail::Buffer memory;
    abi::View view;
  };

  /// A state for each head of each segment, with contiguous columns.
  SegmentStates segment_states(int columns) {
    const int64_t count = int64_t{problem_.sequences.count} * problem_.segments;
    const detail::Buffer memory =
        launcher_.allocate(DType::Float32, count * problem_.heads * columns, kKeySize);
    return {memory, view_of(Tensor::contiguous(memory.data, DType::Float32,
                                               {count, problem_.heads, columns, kKeySize})
                                .transposed(2, 3))};
  }

  void run_mainloop(Pass pass, const Staged& values, const Staged& results,
                    const std::optional<Tensor>& first_state, const std::optional<Tensor>& last_state) {
    const Staged first =
        first_state ? Staged::input(launcher_, Form::Floats, first_state, *first_state) : Staged{};
    const Staged last = staged_output(last_state);
    const auto run = [&](bool summarizes, const abi::View& from, const abi::View& to) {
      const MainloopPlan& plan = plan_mainloop(
          launcher_, problem_, summarizes && pass == Pass::Outputs ? Pass::States : pass, summarizes, rule_);
      launch(plan.source, plan.description, plan.config.all_panels(problem_) / plan.config.groups, [&] {
        return MainloopParams{map(query_), map(key_), map(values), map(results),
                              problem_,    records_,  from,        to};
      });
    };
    if (problem_.segments == 1) {
      run(false, first.view(), last.view());
    } else {
      const SegmentStates summaries = segment_states((problem_.value_panels() + kKeyPanels) * kPanelSize);
      const SegmentStates starts = segment_states(problem_.value_size);
      run(true, {}, summaries.view);
      launcher_.launch(
          chain_source(), text("finds the first states of ", problem_.segments, " segments"),
          {int64_t{problem_.sequences.count} * problem_.heads * (problem_.value_size / kChainColumns)},
          ChainParams{problem_, pass == Pass::Reverse, summaries.view, starts.view, first.view(),
                      last.view()});
      run(false, starts.view, {});
    }
    last.write_back(launcher_);
  }

  void clear_outside(const std::vector<std::optional<Tensor>>& tensors) {
    if (!call_.cu_seqlens) return;
    static const KernelSource source =
        source_calling("recurrent_clear_outside", "recurrent/side_passes", "recurrent::ClearOutsideParams",
                       "recurrent::clear_outside", kThreads);
    ClearOutsideParams params{problem_.sequences, {}};
    size_t count = 0;
    for (const std::optional<Tensor>& tensor : tensors) {
      if (!tensor) continue;
      params.targets[count++] = {view_of(tensor), static_cast<int>(tensor->sizes[2]),
                                 tensor->rank > 3 ? static_cast<int>(tensor->sizes[3]) : 1};
    }
    constexpr int64_t kBlocksPerSm = 4;
    launcher_.launch(source, "for the tokens outside all sequences", {kBlocksPerSm * launcher_.sm_count()},
                     params);
  }

  Launcher& launcher_;
  const Recurrence& call_;
  Rule rule_;
  ChunkedProblem problem_;
  int64_t slots_;
  Staged query_;
  Staged key_;
  Staged value_;
  Staged log_decay_;  // Only with a decay for each channel.
  Records records_{};
};

}  // namespace
}  // namespace recurrent

std::optional<std::string> launch(Launcher& launcher, const detail::ChunkedForwardParams& params) {
  std::optional<std::string> reason = recurrent::fallback_reason(launcher, params.call);
  if (!reason) recurrent::ChunkedCall(launcher, params.call, params.sequences).forward(params.outputs);
  return reason;
}

std::optional<std::string> launch(Launcher& launcher, const detail::ChunkedBackwardParams& params) {
  std::optional<std::string> reason = recurrent::fallback_reason(launcher, params.call);
  if (!reason)
    recurrent::ChunkedCall(launcher, params.call, params.sequences)
        .backward(params.upstream, params.gradients);
  return reason;
}

}  // namespace stretto::cuda
