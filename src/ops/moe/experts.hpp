// Takes one pass of routed rows through their experts, forward and backward. It knows nothing of ranks or
// tokens.
#pragma once

#include "engine/precision.hpp"
#include "ops/moe/programs.hpp"
#include "ops/moe/routes.hpp"
#include "stretto/moe.hpp"

namespace stretto::detail {

/// The experts' weights and options, from a Moe.
struct Experts {
  int64_t count;
  MatrixStack w13;
  MatrixStack w2;
  std::optional<Matrix> b13;
  std::optional<Matrix> b2;
  std::optional<Matrix> norm_gain;
  std::optional<double> norm_eps;
  Program activation;
  std::vector<Operand> operands;
  DType dtype;  // Of the rows. The weights have it too, unless they are quantized.
  Precision precision;
  GateLayout gate_layout;

  [[nodiscard]] GateUpForm form() const { return {gate_layout, dtype}; }
  [[nodiscard]] int64_t width() const { return w2.first.rows; }
  [[nodiscard]] int64_t inner_width() const { return w2.first.columns; }
};

/// A matrix with a row for each row of a pass. Those are the rows of `matrix`, or the ones that `sources`
/// names in it.
struct RoutedRows {
  Matrix matrix;
  std::optional<Matrix> sources = std::nullopt;
  /// For an input, these are the other ranks' rows from which `matrix` has yet to be filled. For an output,
  /// the rows go here instead of to `matrix`.
  std::optional<abi::PeerRows> remote = std::nullopt;
  /// In a low precision, GEMMs read these copies instead. They are in the order of the pass.
  QuantizedCopies rounded = {};
};

/// Gate and up, in the order of the rows of w13. `row_count` is either the number of the pass's rows, or zero
/// if this matrix holds none of them. On an activation stack, `places` has each row's position.
struct GateUp {
  Matrix matrix;
  Matrix row_count;
  std::optional<Matrix> places = std::nullopt;
};

/// What the forward pass leaves to the backward pass.
struct Kept {
  std::optional<GateUp> gate_up;
  /// How many rows have to be computed again. It is absent if the host knows that there are none.
  std::optional<Matrix> lost_count;
};

struct ExpertsUpstream {
  RoutedRows dy;
  Matrix scores;                // A column, by route.
  std::optional<Matrix> error;  // If not zero, the weights' gradients become NaN.
};

class ExpertPass {
 public:
  ExpertPass(Engine& engine, const Experts& experts, const Pass& pass, RoutedRows x, const Kept& kept);

  void forward(const RoutedRows& out);

  /// `dx` and `d_scores` have a row for each row of the pass, and take the place of those in `gradients`.
  /// `d_scores` is fp32, and `dx` must be present if x is remote. The operands' gradients are added to.
  void backward(const ExpertsUpstream& upstream, const std::optional<RoutedRows>& dx,
                const std::optional<Matrix>& d_scores, const MoeGradients& gradients);

 private:
  /// The gradient of the experts' outputs is `rows` times the scores.
  struct OutputGradient {
    RoutedRows rows;
    Buffer marked_scores;
    Buffer scores;  // The first column, in the experts' dtype, if a bias needs it.
    Buffer owner;
  };

  Buffer allocate(int64_t columns) { return engine_.allocate(experts_.dtype, pass_.rows(), columns); }
  QuantizedCopies allocate(int64_t columns, Uses uses, int64_t part_width = 0) {
    return quantizer_.allocate(experts_.dtype, shape(columns), uses, part_width);
  }
  /// Adds the quantized copies that a low precision needs.
  RoutedRows rounded(RoutedRows rows, Uses uses, const Matrix& row_count);
  [[nodiscard]] Shape shape(int64_t columns) const { return {pass_.rows(), columns}; }
  [[nodiscard]] Operand of_each_expert(const std::optional<Matrix>& vectors) const {
    return Operand::gathered(vectors, pass_.experts);
  }
  [[nodiscard]] std::vector<Operand> reading(const GateUp& gate_up, const std::vector<Operand>& more) const;

  /// Multiplies each row of `rows` by the transposes of its expert's `weights`.
  void multiply(const Program& program, const RoutedRows& rows, const Matrix& row_count,
                std::vector<Matrix> weights, Grouping grouping, const std::vector<Operand>& operands,
                const std::vector<Result>& results);
  /// Describes a GEMM that is grouped by rows. Only the backward pass reads a result's padding, so the
  /// forward pass may leave it unwritten.
  [[nodiscard]] Grouping by_rows(int64_t stride, bool is_for_backward = true) const {
    return {.axis = Grouping::Axis::Rows,
            .groups = pass_.groups,
            .stride = stride,
            .unpadded_rows = is_for_backward ? std::nullopt : std::optional(pass_.max_routes)};
  }
  /// For each expert, multiplies the transpose of its rows of `left` by its rows of `right`.
  void sum_outer_products(const RoutedRows& left, const Matrix& right, const MatrixStack& out, Store store);
  /// Like `sum_outer_products`, but in the experts' precision. Only one of the two inputs may have sources.
  void find_weight_gradient(const RoutedRows& left, const RoutedRows& right, const MatrixStack& out,
                            Store store);
  void sum_rows(const RoutedRows& rows, const std::optional<Matrix>& weights, const Matrix& out);

  void project_up(const Matrix& row_count, const Result& hidden, const std::optional<GateUp>& gate_up);
  /// Gate and up are then one product, which a second kernel reads back to apply the activation.
  void project_interleaved(const Matrix& row_count, const Result& hidden,
                           const std::optional<GateUp>& gate_up);
  void project_down(const QuantizedCopies& hidden, const RoutedRows& out, bool is_for_backward = false);
  OutputGradient scored(const RoutedRows& rows, const Operand& scores, bool for_bias);
  OutputGradient through_norm(const OutputGradient& upstream, const std::vector<GateUp>& parts,
                              const std::optional<Matrix>& d_scores, const std::optional<Matrix>& d_gain);
  /// Runs the activation's backward pass. It returns the copies of the gradient of gate and up that `uses`
  /// names.
  QuantizedCopies through_activation(const OutputGradient& upstream, const std::vector<GateUp>& parts,
                                     Uses uses, const std::optional<Matrix>& d_scores,
                                     const MoeGradients& gradients);
  RoutedRows dispatched(RoutedRows rows);

  Engine& engine_;
  const Experts& experts_;
  Quantizer quantizer_;
  const ActivationPrograms& programs_;
  Pass pass_;
  RoutedRows x_;
  Kept kept_;
  std::optional<Matrix> error_;
};

}  // namespace stretto::detail
