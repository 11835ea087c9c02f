// Launches Mamba-3's own Hopper kernels, which turn the queries and keys in shared memory.
#include "backend/recurrent.hpp"
#include "cuda/codegen.hpp"
#include "cuda/recurrent/launches.hpp"
#include "cuda/recurrent/plan.hpp"
#include "kernels/recurrent/rotating/abi.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace recurrent {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::view_of;

bool takes(const Launcher& launcher, const RotatingRecurrence& call) {
  const Recurrence plain{.query = call.query,
                         .key = call.key,
                         .value = call.value,
                         .log_decay = {},
                         .beta = {},
                         .cu_seqlens = call.cu_seqlens};
  const int64_t angles = call.rates.sizes[3];
  return !fallback_reason(launcher, plain) && call.pairs_are_adjacent && call.query_bias.sizes[1] == 1 &&
         call.value.sizes[1] > 1 && call.value.sizes[3] <= kPanelSize && angles > 0 && angles <= kMaxAngles &&
         angles % kCopiedColumns == 0;
}

const KernelSource& source_for(Pass pass, RotatingConfig config) {
  static Memo<KernelSource> sources;
  config.is_gated = config.is_gated && pass != Pass::States;
  if (pass == Pass::Reverse) config.rates = DType::Float32;  // That pass reads none.
  std::string key;
  add_to_key(key, pass, config.rates, config.is_gated);
  return sources.get(key, [&] {
    const std::string written =
        text("RotatingConfig{stretto::", name_in_source(config.rates), ", ", config.is_gated, "}");
    if (pass == Pass::Reverse) {
      return source_of("rotating_gradients", "rotating/gradients", "RotatingGradientParams",
                       text("RotatingGradients<", config.is_gated, ">::run"), kThreads, kRotatingResident,
                       kRotatingSharedBytes);
    }
    const bool has_outputs = pass == Pass::Outputs;
    return source_of(has_outputs ? "rotating_outputs" : "rotating_states", "rotating/scan", "RotatingParams",
                     text("RotatingScan<", written, ", ", has_outputs, ">::run"), kThreads, kRotatingResident,
                     kRotatingSharedBytes);
  });
}

KernelSource side_pass(const char* name, const char* params_type, const std::string& arguments = "") {
  constexpr int kResident = 8;
  return source_of(name, "rotating/side_passes", params_type, name + arguments, kThreads, kResident, 0);
}

/// The kernels of one pass, and the scratch memory that they share.
class RotatingCall : ChunkedLaunches {
 public:
  RotatingCall(Launcher& launcher, const RotatingRecurrence& call, const Sequences& sequences)
      : ChunkedLaunches(launcher, call.key, call.value, sequences, call.cu_seqlens.has_value()),
        call_(call),
        config_{call.rates.dtype == DType::BFloat16 ? DType::BFloat16 : DType::Float32,
                call.gate.has_value()},
        query_(Staged::input(launcher, Form::Rows, call.query, call.query)),
        key_(Staged::input(launcher, Form::Rows, call.key, call.key)),
        value_(Staged::input(launcher, Form::Rows, call.value, call.value)),
        gate_(call.gate ? Staged::input(launcher, Form::Rows, call.gate, call.value) : value_),
        rates_(Staged::input(launcher, form_of_rates(), call.rates, call.rates)),
        initial_state_(staged_input(call.initial_state)) {}

  void forward(const RotatingRecurrenceOutputs& outputs) {
    const detail::Buffer gates = write_gates();
    const Staged out = Staged::output(launcher_, Form::Rows, outputs.out, call_.value);
    const Staged last = staged_output(outputs.final_state);
    launch_on_heads(Pass::Outputs, [&] {
      return scan_params(out, call_.initial_angles, outputs.final_angles, initial_state_, last);
    });
    out.write_back(launcher_);
    last.write_back(launcher_);
    clear_outside(problem_.sequences, {outputs.out});
  }

  void backward(const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients,
                const GradDivisions& divisions) {
    const std::array buffers = {write_gates(),
                                allocate(records_.angles),
                                allocate(records_.grad_angles),
                                allocate(records_.states),
                                allocate(records_.sums),
                                allocate(records_.gradients)};
    launch_on_heads(Pass::States, [&] {
      return scan_params(value_, call_.initial_angles, std::nullopt, initial_state_, {});
    });
    retreat(upstream, gradients);
    finish_gates(gradients, divisions);

    static const KernelSource sum = side_pass("sum_head_gradients", "SumHeadsParams");
    launcher_.launch(
        sum, "sums the heads of each group", {slots_ * problem_.key_heads() * kGradientRuns},
        SumHeadsParams{problem_, records_.gradients, {view_of(gradients.query), view_of(gradients.key)}});
    clear_outside(problem_.sequences, {gradients.query, gradients.key, gradients.value, gradients.log_decay,
                                       gradients.rates, gradients.skip, gradients.gate});
  }

 private:
  [[nodiscard]] Form form_of_rates() const {
    return config_.rates == DType::BFloat16 ? Form::Rows : Form::FloatRows;
  }

  template <class MakeParams>
  void launch_on_heads(Pass pass, const MakeParams& make_params) {
    launch(source_for(pass, config_), text("chunks of ", kChunkTokens, "; a block takes one head"),
           int64_t{problem_.sequences.count} * problem_.heads, make_params);
  }

  detail::Buffer write_gates() {
    static const KernelSource source = side_pass("write_rotating_gates", "RotatingGateParams");
    detail::Buffer buffer = allocate(records_.gates);
    const int64_t count = slots_ * problem_.heads;
    launcher_.launch(source, "a warp for each head of each chunk", {ceil_div(count, kGroupWarps)},
                     RotatingGateParams{problem_, records_.gates, count, view_of(call_.log_decay),
                                        view_of(call_.steps), view_of(call_.divisions), view_of(call_.skip)});
    return buffer;
  }

  void finish_gates(const RotatingRecurrenceGradients& gradients, const GradDivisions& divisions) {
    const auto source = [](DType rates) {
      return side_pass("finish_rotating_gates", "FinishGatesParams",
                       text("<stretto::", name_in_source(rates), ">"));
    };
    static const std::array sources = {source(DType::BFloat16), source(DType::Float32)};
    const Staged grad_rates =
        gradients.rates ? Staged::output(launcher_, form_of_rates(), gradients.rates, call_.rates) : Staged{};
    launcher_.launch(sources.at(config_.rates == DType::BFloat16 ? 0 : 1),
                     "a block for each head of each chunk", {slots_ * problem_.heads},
                     FinishGatesParams{problem_,
                                       records_,
                                       static_cast<int>(call_.rates.sizes[3]),
                                       rates_.view(),
                                       grad_rates.view(),
                                       divisions.grad_turning,
                                       {view_of(gradients.log_decay), divisions.grad_beta,
                                        divisions.grad_own_beta, view_of(gradients.skip)}});
    grad_rates.write_back(launcher_);
  }

  [[nodiscard]] RotatingParams scan_params(const Staged& out, const std::optional<Tensor>& first_angles,
                                           const std::optional<Tensor>& last_angles,
                                           const Staged& first_state, const Staged& last_state) const {
    return {.rows = {map(query_), map(key_)},
            .value = map(value_),
            .gate = map(gate_),
            .out = map(out),
            .problem = problem_,
            .records = records_,
            .angles = static_cast<int>(call_.rates.sizes[3]),
            .rates = rates_.view(),
            .biases = {view_of(call_.query_bias), view_of(call_.key_bias)},
            .first_angles = view_of(first_angles),
            .last_angles = view_of(last_angles),
            .first_state = first_state.view(),
            .last_state = last_state.view()};
  }

  void retreat(const RotatingRecurrenceUpstream& upstream, const RotatingRecurrenceGradients& gradients) {
    const Staged grad_out = Staged::input(launcher_, Form::Rows, upstream.out, call_.value);
    const Staged grad_value = Staged::output(launcher_, Form::Rows, gradients.value, call_.value);
    const Staged grad_gate =
        call_.gate ? Staged::output(launcher_, Form::Rows, gradients.gate, call_.value) : value_;
    const Staged of_final = staged_input(upstream.final_state);
    const Staged of_initial = staged_output(gradients.initial_state);
    const int64_t warps = int64_t{problem_.sequences.count} * kGroupWarps;
    const auto allocate_sums = [&] {
      return launcher_.allocate(DType::Float32, warps * problem_.heads, problem_.key_size);
    };
    const std::array sums = {allocate_sums(), allocate_sums()};
    const auto sums_of = [&](int side) { return static_cast<float*>(sums.at(side).data); };
    launch_on_heads(Pass::Reverse, [&] {
      return RotatingGradientParams{
          scan_params(grad_out, upstream.final_angles, gradients.initial_angles, of_final, of_initial),
          map(grad_value),
          map(grad_gate),
          {sums_of(0), sums_of(1)}};
    });
    for (const Staged* gradient : {&grad_value, &grad_gate, &of_initial}) gradient->write_back(launcher_);
    for (const auto& [side, bias] : {std::pair(0, gradients.query_bias), std::pair(1, gradients.key_bias)}) {
      if (!bias) continue;
      const GradBias work{sums_of(side), warps, problem_.heads, 1, problem_.key_size, view_of(bias)};
      cuda::launch(launcher_, detail::RecurrentWorkParams{work, bias->elements()});
    }
  }

  const RotatingRecurrence& call_;
  RotatingConfig config_;
  Staged query_;
  Staged key_;
  Staged value_;
  Staged gate_;  // Without a gate, the values stand in for it.
  Staged rates_;
  Staged initial_state_;
  RotatingRecords records_{};
};

}  // namespace
}  // namespace recurrent

bool launch(Launcher& launcher, const detail::RotatingForwardParams& params) {
  if (!recurrent::takes(launcher, params.call)) return false;
  recurrent::RotatingCall(launcher, params.call, params.sequences).forward(params.outputs);
  return true;
}

bool launch(Launcher& launcher, const detail::RotatingBackwardParams& params) {
  if (!recurrent::takes(launcher, params.call)) return false;
  recurrent::RotatingCall(launcher, params.call, params.divisions.sequences)
      .backward(params.upstream, params.gradients, params.divisions);
  return true;
}

}  // namespace stretto::cuda
