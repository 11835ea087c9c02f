// The Rotation operation of stretto/recurrent.hpp.
#include "engine/fault.hpp"
#include "ops/recurrent/sequences.hpp"

namespace stretto {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.
using detail::require_sizes;
using detail::view_of;

/// Checks the arguments. `out` is the shape of both the queries and the keys.
detail::OutputShapes describe(const Rotation& call) {
  detail::require_floating("query", call.query, 4, "[batch, tokens x rank, groups, channels]");
  detail::require_floating("query_bias", call.query_bias, 3, "[heads, rank, channels]");
  detail::require_floating("rates", call.rates, 4, "[batch, tokens, heads, angles]");
  const auto [batch, tokens, heads, angles] = call.rates.sizes;
  const int64_t rank = call.query_bias.sizes[1];
  const int64_t groups = call.query.sizes[2];
  const int64_t channels = call.query.sizes[3];
  require(
      rank > 0 && groups > 0 && heads % groups == 0 && channels % 2 == 0 && 2 * angles <= channels,
      "`query` has ", groups, " groups of ", channels, " channels at rank ", rank, ", and `rates` has ",
      heads, " heads of ", angles,
      " angles. The rank must be positive, the groups must divide the heads, and the channels must be even "
      "and have a pair for each angle.");
  for (const auto& [name, rows] : {std::pair("query", call.query), std::pair("key", call.key)})
    require_sizes(name, rows, {batch, tokens * rank, groups, channels},
                  "[batch, tokens x rank, groups, channels]");
  for (const auto& [name, bias] :
       {std::pair("query_bias", call.query_bias), std::pair("key_bias", call.key_bias)})
    require_sizes(name, bias, {heads, rank, channels}, "[heads, rank, channels]");
  require_sizes("steps", call.steps, {batch, tokens, heads}, "[batch, tokens, heads]");
  const int64_t sequences = detail::count_sequences(call.cu_seqlens, batch);
  require_sizes("initial_state", call.initial_state, {sequences, heads, angles},
                "[sequences, heads, angles]");
  detail::require_dtype(is_floating(call.out_dtype), "`out_dtype` is ", call.out_dtype,
                        ", but must be bfloat16, float16 or float32.");
  return {Tensor::contiguous(nullptr, call.out_dtype, {batch, tokens * rank, heads, channels}),
          Tensor::contiguous(nullptr, DType::Float32, {sequences, heads, angles})};
}

/// The launches of one pass, and the scratch memory that they share.
class RotationCall {
 public:
  /// `turned` are the two outputs, or their gradients.
  RotationCall(const Context& context, const Rotation& call, bool is_backward,
               const std::array<std::optional<Tensor>, kSides>& turned)
      : engine_(context),
        call_(call),
        checked_(detail::check_sequences(engine_, call.cu_seqlens, call.rates.sizes[0], call.rates.sizes[1],
                                         !is_backward)),
        slots_(checked_.sequences.count > 0 ? checked_.sequences.slots(call.cu_seqlens.has_value()) : 0),
        problem_{.sequences = checked_.sequences,
                 .heads = static_cast<int>(call.rates.sizes[2]),
                 .group = static_cast<int>(call.rates.sizes[2] / call.query.sizes[2]),
                 .pairs = static_cast<int>(call.query.sizes[3] / 2),
                 .angles = static_cast<int>(call.rates.sizes[3]),
                 .rank = static_cast<int>(call.query_bias.sizes[1]),
                 .are_adjacent = call.pairs_are_adjacent,
                 .rows = {view_of(call.query), view_of(call.key)},
                 .biases = {bias_view(call.query_bias), bias_view(call.key_bias)},
                 .rates = view_of(call.rates),
                 .steps = view_of(call.steps),
                 .turned = {view_of(turned[0]), view_of(turned[1])},
                 .chunk_sums = nullptr} {
    problem_.chunk_sums = allocate_sums();
  }

  void forward(const RotationOutputs& outputs) {
    find_first_angles(outputs.final_state);
    launch(Turn{problem_}, walks(problem_.bundles()));
    zero_outside(outputs.query, problem_.rank);
    zero_outside(outputs.key, problem_.rank);
  }

  void backward(const RotationUpstream& upstream, const RotationGradients& gradients) {
    find_first_angles(std::nullopt);
    const int channels = 2 * problem_.pairs;
    const auto by_token = [&] { return allocate(call_.rates.sizes); };
    const auto by_slot = [&] { return allocate({slots_, problem_.heads, problem_.rank, channels}); };
    const RotationBackward work{problem_, by_token(), by_token(), allocate_sums(), {by_slot(), by_slot()}};
    launch(GradAngles{work}, walks(problem_.bundles()));
    scan(true, work.grad_chunk_sums, upstream.final_state, gradients.initial_state);
    if (gradients.rates || gradients.steps)
      launch(GradRates{work, view_of(gradients.rates)}, walks(problem_.turning_bundles()));
    if (gradients.rates) zero_outside(*gradients.rates, 1);
    if (gradients.steps) launch(GradSteps{work, view_of(gradients.steps)}, call_.steps.elements());
    if (gradients.query || gradients.key) {
      launch(GradRows{work, {view_of(gradients.query), view_of(gradients.key)}},
             call_.query.sizes[0] * call_.query.sizes[1] * call_.query.sizes[2] * problem_.bundles());
    }
    for (const auto& [sums, bias] : {std::pair(work.bias_sums[0], gradients.query_bias),
                                     std::pair(work.bias_sums[1], gradients.key_bias)}) {
      if (!bias) continue;
      launch(GradBias{static_cast<const float*>(sums.data), slots_, problem_.heads, problem_.rank, channels,
                      view_of(bias)},
             bias->elements());
    }
  }

 private:
  static abi::View bias_view(const Tensor& bias) {
    const abi::View view = view_of(bias);
    return {view.data, 0, view.batch_stride, view.head_stride, view.row_stride, view.dtype};
  }

  template <class Work>
  void launch(const Work& work, int64_t count) {
    engine_.launch(detail::RecurrentWorkParams{work, count});
  }

  [[nodiscard]] int64_t walks(int bundles) const { return slots_ * problem_.heads * bundles; }

  abi::View allocate(const std::array<int64_t, 4>& sizes) {
    const auto [first, second, third, columns] = sizes;
    scratch_.push_back(engine_.allocate(DType::Float32, first * second * third, columns));
    return view_of(Tensor::contiguous(scratch_.back().data, DType::Float32, {first, second, third, columns}));
  }
  double* allocate_sums() {
    return static_cast<double*>(
        allocate({slots_, problem_.heads, problem_.angles, sizeof(double) / sizeof(float)}).data);
  }

  void scan(bool is_backward, double* sums, const std::optional<Tensor>& first,
            const std::optional<Tensor>& last) {
    launch(ScanChunks{problem_, is_backward, sums, view_of(first), view_of(last)},
           int64_t{problem_.sequences.count} * problem_.heads * problem_.angles);
  }

  void find_first_angles(const std::optional<Tensor>& final_state) {
    launch(SumTurns{problem_}, walks(problem_.turning_bundles()));
    scan(false, problem_.chunk_sums, call_.initial_state, final_state);
  }

  void zero_outside(const Tensor& target, int rank) {
    if (!call_.cu_seqlens) return;
    launch(ZeroOutside{problem_.sequences, view_of(target), rank, problem_.heads,
                       static_cast<int>(target.sizes[3])},
           call_.steps.elements());
  }

  detail::Engine engine_;
  const Rotation& call_;
  detail::CheckedSequences checked_;
  int64_t slots_;
  RotationProblem problem_;
  std::vector<detail::Buffer> scratch_;
};

}  // namespace

RotationOutputs allocate_outputs(const Rotation& call, const Allocator& allocate) {
  const detail::OutputShapes shapes = describe(call);
  return {detail::with_memory("query", shapes.out, allocate),
          detail::with_memory("key", shapes.out, allocate),
          call.returns_final_state
              ? std::optional(detail::with_memory("final_state", shapes.final_state, allocate))
              : std::nullopt};
}

void forward(const Context& context, const Rotation& call, const RotationOutputs& outputs) {
  const detail::OutputShapes shapes = describe(call);
  shapes.check(RecurrenceOutputs{outputs.query, outputs.final_state});
  shapes.check(RecurrenceOutputs{outputs.key});
  RotationCall(context, call, false, {outputs.query, outputs.key}).forward(outputs);
  detail::throw_cpu_fault();
}

void backward(const Context& context, const Rotation& call, const RotationUpstream& upstream,
              const RotationGradients& gradients) {
  const detail::OutputShapes shapes = describe(call);
  shapes.check(RecurrenceUpstream{upstream.query, upstream.final_state});
  shapes.check(RecurrenceUpstream{upstream.key});
  detail::require_gradient_of("query", gradients.query, call.query);
  detail::require_gradient_of("key", gradients.key, call.key);
  detail::require_gradient_of("query_bias", gradients.query_bias, call.query_bias);
  detail::require_gradient_of("key_bias", gradients.key_bias, call.key_bias);
  detail::require_gradient_of("rates", gradients.rates, call.rates);
  detail::require_gradient_of("steps", gradients.steps, call.steps);
  detail::require_gradient_of("initial_state", gradients.initial_state, call.initial_state);
  RotationCall(context, call, true, {upstream.query, upstream.key}).backward(upstream, gradients);
}

}  // namespace stretto
