// Launches the chunked Hopper kernels of a recurrence.
#include <algorithm>
#include <vector>

#include "backend/recurrent.hpp"
#include "cuda/recurrent/launches.hpp"
#include "cuda/recurrent/plan.hpp"
#include "support/arithmetic.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace recurrent {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::view_of;

/// The kernels of one pass, and the scratch memory that they share.
class ChunkedCall : ChunkedLaunches {
 public:
  ChunkedCall(Launcher& launcher, const Recurrence& call, const Sequences& sequences)
      : ChunkedLaunches(launcher, call.key, call.value, sequences, call.cu_seqlens.has_value()),
        call_(call),
        tokens_(sequences),
        rule_(rule_of(call)),
        query_(Staged::input(launcher, Form::Rows, call.query, call.query)),
        key_(Staged::input(launcher, Form::Rows, call.key, call.key)),
        value_(Staged::input(launcher, Form::Rows, call.value, call.value)),
        log_decay_(is_by_channel() ? Staged::input(launcher, call.decay_rate ? Form::Rows : Form::FloatRows,
                                                   call.log_decay, call.log_decay)
                                   : Staged{}) {
    if (call.rank > 1) count_rows();
    problem_.normalizes = call.normalizes;
    problem_.scale = static_cast<float>(call.scale);
    problem_.segments = count_segments(call, sequences.count);
  }

  void forward(const RecurrenceOutputs& outputs) {
    const std::vector<detail::Buffer> matrices = prepare();
    const Staged out = Staged::output(launcher_, Form::Rows, outputs.out, call_.value);
    run_mainloop(Pass::Outputs, value_, out, call_.initial_state, outputs.final_state);
    out.write_back(launcher_);
    clear_outside(problem_.sequences, {outputs.out});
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
    const bool has_gate = call_.decay_rate.has_value();
    const Staged grad_decay =
        has_gate ? Staged::output(launcher_, Form::Rows, gradients.log_decay, call_.log_decay)
                 : staged_output(is_by_channel() ? gradients.log_decay : std::nullopt);
    const detail::Buffer rate_sums = allocate_gate_sums();
    const detail::Buffer bias_sums = allocate_gate_sums();
    const int items = problem_.key_heads() * parts;
    launch(gradients_source(call_), "all chunks in parallel",
           std::min<int64_t>(slots_ * items, launcher_.sm_count()), [&] {
             return GradientParams{.query = map(query_),
                                   .key = map(key_),
                                   .residual = map(residual),
                                   .grad_out = map(grad_out),
                                   .grad_value = map(grad_value),
                                   .grad_query = map(grad_query),
                                   .grad_key = map(grad_key),
                                   .raw_decay = map(has_gate ? log_decay_ : key_),
                                   .grad_raw_decay = map(has_gate ? grad_decay : key_),
                                   .problem = problem_,
                                   .slots = static_cast<int>(slots_),
                                   .items_of_slot = items,
                                   .log_decay = log_decay_.view(),
                                   .gate = gate_of(call_),
                                   .rate_sums = static_cast<float*>(rate_sums.data),
                                   .bias_sums = static_cast<float*>(bias_sums.data),
                                   .records = records_,
                                   .gradients = gates_of(gradients, grad_decay),
                                   .has_own_beta = call_.own_beta.has_value()};
           });
    for (const Staged* gradient : {&grad_query, &grad_key, &grad_decay}) gradient->write_back(launcher_);
    sum_slots(rate_sums, gradients.decay_rate);
    sum_slots(bias_sums, gradients.decay_bias);
    clear_outside(problem_.sequences, {gradients.query, gradients.key, gradients.value});
    clear_outside(tokens_, {gradients.log_decay, gradients.beta, gradients.own_beta, gradients.skip});
  }

 private:
  [[nodiscard]] bool is_by_channel() const { return rule_ == Rule::DeltaByChannel; }

  void count_rows() {
    const auto rank = static_cast<int>(call_.rank);
    problem_.sequences.tokens *= rank;
    slots_ = problem_.sequences.slots(is_packed_);
    if (!is_packed_) return;
    row_starts_ = launcher_.allocate(DType::Int32, tokens_.count + 1, 1);
    const CountRows work{tokens_.starts, rank, static_cast<int*>(row_starts_.data)};
    cuda::launch(launcher_, detail::RecurrentWorkParams{work, tokens_.count + 1});
    problem_.sequences.starts = work.in_rows;
  }

  template <class Tensors>
  [[nodiscard]] GateViews gates_of(const Tensors& each, const Staged& channel_decays) const {
    return {is_by_channel() ? channel_decays.view() : view_of(each.log_decay), view_of(each.beta),
            view_of(each.own_beta), view_of(each.skip)};
  }

  /// For each channel of each head of each slot, if there is a gate. No kernel writes a pack's unused slots.
  detail::Buffer allocate_gate_sums() {
    if (!call_.decay_rate) return {};
    const int64_t count = slots_ * call_.decay_rate->elements();
    detail::Buffer sums = launcher_.allocate(DType::Float32, count, 1);
    if (is_packed_) launcher_.clear(sums.data, count * sizeof(float));
    return sums;
  }
  void sum_slots(const detail::Buffer& sums, const std::optional<Tensor>& gradient) {
    if (!gradient) return;
    const int64_t count = gradient->elements();
    const GradBias work{
        static_cast<const float*>(sums.data), slots_, static_cast<int>(count), 1, 1, view_of(gradient)};
    cuda::launch(launcher_, detail::RecurrentWorkParams{work, count});
  }

  /// Returns the memory of the records that only the mainloop reads.
  std::vector<detail::Buffer> prepare() {
    std::vector buffers = {allocate(records_.factors), allocate(records_.mixing)};
    if (call_.is_delta_rule) buffers.push_back(allocate(records_.inverse));
    if (is_by_channel()) {
      buffers.push_back(allocate(records_.channel_decays));
      buffers.push_back(allocate(records_.decayed_keys));
    }
    const int parts = abi::ceil_div(problem_.group, prepared_heads(rule_));
    const int64_t items = slots_ * problem_.key_heads() * parts;
    const int64_t blocks = int64_t{resident_in_prepare(rule_)} * launcher_.sm_count();
    launch(prepare_source(call_), "all chunks in parallel", std::min(items, blocks), [&] {
      return PrepareParams{map(query_),
                           map(key_),
                           problem_,
                           gates_of(call_, log_decay_),
                           gate_of(call_),
                           records_,
                           static_cast<unsigned>(items),
                           Divisor::of(parts),
                           Divisor::of(problem_.key_heads()),
                           Divisor::of(abi::ceil_div(problem_.sequences.tokens, kChunkTokens))};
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
    const Staged first = staged_input(first_state);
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
      launcher_.launch(chain_source(), text("finds the first states of ", problem_.segments, " segments"),
                       {int64_t{problem_.sequences.count} * problem_.heads *
                        abi::ceil_div(problem_.value_size, kChainColumns)},
                       ChainParams{problem_, pass == Pass::Reverse, summaries.view, starts.view, first.view(),
                                   last.view()});
      run(false, starts.view, {});
    }
    last.write_back(launcher_);
  }

  const Recurrence& call_;
  Sequences tokens_;  // Those of the problem count rows.
  detail::Buffer row_starts_;
  Rule rule_;
  Staged query_;
  Staged key_;
  Staged value_;
  Staged log_decay_;  // Only with a decay for each channel.
  Records records_{};
};

}  // namespace
}  // namespace recurrent

bool launch(Launcher& launcher, const detail::ChunkedQuestion& question) {
  return !recurrent::fallback_reason(launcher, question.call);
}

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
