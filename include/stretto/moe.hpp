// A mixture of experts, on one rank or on several that can reach each other's memory. For token t:
//
//     y[t] = sum over k of scores[t, k] * w2[e] * activation(gate, up),  where e = expert_ids[t, k]
//
// Gate and up are the parts of `w13[e] * x[t]` that GateLayout names. The ids -1 and E switch a route off.
// Any other id outside [0, E) throws std::out_of_range: on the CPU at once, and on a GPU from `check` or a
// later call.
#pragma once

#include <limits>
#include <vector>

#include "stretto/operation.hpp"
#include "stretto/run.hpp"

namespace stretto {

/// `silu(gate) * up`.
Program swiglu();

/// Where the gate lies among the rows of an expert's `w13`, and among the columns of `b13`.
enum class GateLayout {
  /// The gate's F rows come first, and then up's.
  Concatenated,
  /// The even rows are the gate's and the odd ones up's, as in GPT-OSS. The activation is then a kernel of
  /// its
  /// own in the forward pass.
  Interleaved,
  /// There are only up's F rows, and the activation takes one accumulator.
  None,
};

/// What `plan_moe` plans for. A load is a rank's rows divided by those that even routing gives it.
struct MoeSizes {
  int64_t tokens = 0;  // The most that any rank has in one call.
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t experts = 0;  // Of all ranks together.
  int64_t top_k = 0;
  int64_t ranks = 1;
  DType dtype = DType::BFloat16;
  /// The load that scratch memory is sized for. More rows than that run in further passes.
  double pass_load = 1.25;
  /// Past this load every rank reports an error. Each possible pass costs a few empty launches.
  double most_load = std::numeric_limits<double>::infinity();
};

/// All sizes are for one rank.
struct MoePlan {
  int64_t tokens = 0;
  int64_t pass_rows = 0;
  int64_t passes = 0;
  /// The memory that the other ranks must be able to reach.
  int64_t shared_bytes = 0;
  /// The most that a backward pass holds at once, apart from its results, biases and a norm.
  int64_t scratch_bytes = 0;
  /// What one layer saves for its backward pass under even routing, with the most padding there can be.
  int64_t layer_bytes = 0;
};

/// Touches no device.
MoePlan plan_moe(const MoeSizes& sizes);

/// A call waits for the other ranks to publish their tokens before it computes, and for them to compute
/// before it collects its results. Ranks that share one stream must therefore run one phase at a time.
enum class MoePhase { All, Publish, Compute, Collect };

/// The ranks that divide the experts among them. All must make the same calls in the same order.
struct MoePeers {
  /// Each rank's `plan.shared_bytes`, as this rank reaches them. They must be zero before the first call.
  std::vector<void*> shared;
  int rank = 0;
  MoePlan plan = {};
  /// After waiting this long for another rank, a call reports an error.
  double timeout_seconds = 600;
  /// Tells a model's layers apart, so that ranks notice when they are in different ones. Zero matches any.
  int layer = 0;
  MoePhase phase = MoePhase::All;
};

/// For T tokens of width D with K routes each, and E experts of width F on this rank.
struct Moe {
  Matrix x;           // T x D
  Matrix expert_ids;  // T x K, int32 or int64 and contiguous
  Matrix scores;      // T x K and contiguous
  /// These have the dtype of x or are quantized. The matrices follow each other directly, and are either all
  /// row-major or all column-major.
  MatrixStack w13;                           // E x 2F x D, or E x F x D without a gate
  MatrixStack w2;                            // E x D x F
  std::optional<Matrix> b13 = std::nullopt;  // E x the rows of w13
  std::optional<Matrix> b2 = std::nullopt;   // E x D
  /// If this is given, each expert's output is divided by its root mean square before its score applies.
  std::optional<double> norm_eps = std::nullopt;
  std::optional<Matrix> norm_weight = std::nullopt;  // E x D: the gain of that norm
  /// Takes gate and up as its accumulators, or up alone, and then `operands`, which are numbers or 1 x F.
  Program activation = swiglu();
  std::vector<Operand> operands = {};  // NOLINT(*-member-init)
  Precision precision = std::nullopt;
  std::optional<MoePeers> peers = std::nullopt;
  /// Whether `backward` will follow, and for which operands it will be asked for a gradient.
  bool training = false;
  std::vector<bool> trains_operands = {};  // NOLINT(*-member-init)
  GateLayout gate_layout = GateLayout::Concatenated;
};

/// Memory in which many calls keep gate and up, for when their rows depend on the routing. Each call takes
/// what it needs above the one before, and the backward pass computes again whatever did not fit.
struct ActivationStack {
  /// A contiguous matrix of any size, in the dtype of x.
  Matrix memory;
  /// 1 x kActivationStackState int64, which starts as zeros and belongs to `memory`.
  Matrix state;
  /// Where this call's rows are, as passes x kAllocationRecord int64. One rank has one pass.
  Matrix records;
  /// The records of the latest call that still awaits its backward pass, if there is one.
  std::optional<Matrix> below = std::nullopt;
};

constexpr int64_t kActivationStackState = 4098;
constexpr int64_t kAllocationRecord = 5;

/// Rows include padding.
struct ActivationUsage {
  int64_t bytes;
  int64_t kept_rows;
  int64_t recomputed_rows;
};

/// `records` is in host memory. It holds those of all calls that await their backward pass, oldest first.
ActivationUsage activation_usage(const Matrix& records);

struct MoeOutputs {
  Matrix y;  // T x D

  /// In training on one rank, `allocate_outputs` gives `gate_up` room for any routing. A caller may put a
  /// `stack` in its place. With neither, the backward pass computes gate and up again.
  std::optional<Matrix> gate_up = std::nullopt;
  std::optional<ActivationStack> stack = std::nullopt;
};

struct MoeGradients {
  std::optional<Matrix> x = std::nullopt;
  std::optional<Matrix> scores = std::nullopt;
  /// These two may be column-major, and may be added to.
  std::optional<MatrixStack> w13 = std::nullopt;
  std::optional<MatrixStack> w2 = std::nullopt;
  Store w13_store = Store::Overwrite;
  Store w2_store = Store::Overwrite;
  std::optional<Matrix> b13 = std::nullopt;
  std::optional<Matrix> b2 = std::nullopt;
  std::optional<Matrix> norm_weight = std::nullopt;
  /// Either none, or an entry for each operand. They must be fp32.
  std::vector<std::optional<Matrix>> operands = {};  // NOLINT(*-member-init)
};

MoeOutputs allocate_outputs(const Moe& call, const Allocator& allocate);
void forward(const Context& context, const Moe& call, const MoeOutputs& outputs);
void backward(const Context& context, const Moe& call, const MoeOutputs& outputs, const Matrix& d_y,
              const MoeGradients& gradients);

}  // namespace stretto
