// With z = dy W2, one epilogue gives the score's gradient <z, h>, those of gate and up from score * z, and
// score * h for W2's gradient. So neither h nor an expert's output is kept.
#include "ops/moe/experts.hpp"

namespace stretto::detail {
namespace {

// The fewest 16-bit columns whose rows TMA can address.
constexpr int64_t kNarrowest = 8;

/// A GEMM that gathers its rows takes the source matrix as if that had the pass's number of rows.
Matrix as_operand(const RoutedRows& rows) {
  Matrix nominal = rows.matrix;
  if (!is_quantized(nominal.dtype)) nominal.row_stride = row_pitch(nominal).value();
  if (rows.sources) nominal.rows = rows.sources->rows;
  return nominal;
}

RoutedRows rows_of(const QuantizedCopies& factor) {
  return {.matrix = factor.plain.value_or(Buffer()), .rounded = factor};
}

Operand as_tile(const RoutedRows& rows) {
  return rows.sources ? Operand::gathered(rows.matrix, *rows.sources) : rows.matrix;
}

}  // namespace

ExpertPass::ExpertPass(Engine& engine, const Experts& experts, const Pass& pass, RoutedRows x,
                       const Kept& kept)
    : engine_(engine),
      experts_(experts),
      quantizer_(engine, experts.precision),
      programs_(activation_programs(experts.activation, experts.form())),
      pass_(pass),
      x_(std::move(x)),
      kept_(kept) {}

void ExpertPass::forward(const RoutedRows& out) {
  const QuantizedCopies hidden = allocate(experts_.inner_width(), {.rowwise = true});
  project_up(pass_.row_count, hidden.as_result(), kept_.gate_up);
  if (!experts_.norm_eps) return project_down(hidden, out);

  const Buffer local = out.remote ? allocate(experts_.width()) : Buffer{out.matrix};
  project_down(hidden, {local});
  engine_.run(expert_programs().norm, shape(experts_.width()),
              {local, experts_.norm_gain ? of_each_expert(experts_.norm_gain) : 1.0, *experts_.norm_eps},
              {local}, pass_.row_count);
  if (out.remote) engine_.launch(row_move(local, *out.remote, true, pass_.row_count));
}

void ExpertPass::backward(const ExpertsUpstream& upstream, const std::optional<RoutedRows>& dx,
                          const std::optional<Matrix>& d_scores, const MoeGradients& gradients) {
  error_ = upstream.error;
  if (experts_.precision && (gradients.w13 || kept_.lost_count)) x_ = dispatched(x_);
  std::vector<GateUp> parts;
  if (kept_.gate_up) parts.push_back(*kept_.gate_up);
  Buffer recomputed;
  if (kept_.lost_count) {
    recomputed = allocate(experts_.w13.first.rows);
    parts.push_back({recomputed, *kept_.lost_count});
    project_up(*kept_.lost_count, std::nullopt, parts.back());
  }

  OutputGradient d_out =
      scored(upstream.dy, Operand::gathered(upstream.scores, pass_.routes), gradients.b2.has_value());
  if (experts_.norm_eps) d_out = through_norm(d_out, parts, d_scores, gradients.norm_weight);
  const Uses uses{
      .plain = gradients.b13.has_value(), .rowwise = dx.has_value(), .columnwise = gradients.w13.has_value()};
  const QuantizedCopies found =
      through_activation(d_out, parts, uses, experts_.norm_eps ? std::nullopt : d_scores, gradients);
  const RoutedRows d_gate_up = rounded(rows_of(found), uses, pass_.row_count);
  if (dx) {
    Grouping grouping = by_rows(experts_.w13.stride);
    grouping.combine = dx->remote;
    if (x_.remote && kept_.gate_up && gradients.w13)
      grouping.dispatch = {*x_.remote, x_.matrix, kept_.gate_up->row_count};
    multiply(expert_programs().add_bias, d_gate_up, pass_.row_count, {experts_.w13.first.transposed()},
             grouping, {std::nullopt}, {dx->matrix});
  }
  if (gradients.w13) find_weight_gradient(d_gate_up, x_, *gradients.w13, gradients.w13_store);
  if (gradients.b13) sum_rows(d_gate_up, std::nullopt, *gradients.b13);
}

std::vector<Operand> ExpertPass::reading(const GateUp& gate_up, const std::vector<Operand>& more) const {
  const std::vector<Matrix> tiles = experts_.form().tiles_of(gate_up.matrix);
  std::vector<Operand> operands(tiles.begin(), tiles.end());
  for (Operand& operand : operands) operand.indices = gate_up.places;
  operands.insert(operands.end(), more.begin(), more.end());
  operands.insert(operands.end(), experts_.operands.begin(), experts_.operands.end());
  return operands;
}

void ExpertPass::multiply(const Program& program, const RoutedRows& rows, const Matrix& row_count,
                          std::vector<Matrix> weights, Grouping grouping,
                          const std::vector<Operand>& operands, const std::vector<Result>& results) {
  RoutedRows a = rows;
  std::vector<Buffer> owners;
  if (experts_.precision) {
    a = {owners.emplace_back(rounded(rows, {.rowwise = true}, row_count).rounded.rowwise.value())};
    const BatchStrides stack{experts_.count, grouping.stride};
    for (Matrix& b : weights) {
      if (is_quantized(b.dtype)) continue;
      b = owners.emplace_back(quantizer_.weights(b, stack, row_count));
      grouping.stride = stride_in_stack(b);
    }
  }
  grouping.sources = a.sources;
  if (a.remote) grouping.dispatch = {*a.remote, a.matrix, row_count, true};
  engine_.run(program, {{{as_operand(a), std::move(weights)}}, row_count}, grouping, operands, results);
}

void ExpertPass::sum_outer_products(const RoutedRows& left, const Matrix& right, const MatrixStack& out,
                                    Store store) {
  engine_.run(expert_programs().weight_gradient,
              {{{as_operand(left).transposed(), {right.transposed()}}}, std::nullopt, pass_.row_count},
              {Grouping::Axis::K, pass_.groups, out.stride, left.sources}, {error_},
              {{out.first, pass_.number > 0 ? Store::Add : store}});
}

void ExpertPass::find_weight_gradient(const RoutedRows& left, const RoutedRows& right, const MatrixStack& out,
                                      Store store) {
  if (experts_.precision) {
    const auto columnwise = [&](const RoutedRows& rows) {
      return rounded(rows, {.columnwise = true}, pass_.row_count).rounded.columnwise.value();
    };
    return sum_outer_products({columnwise(left)}, columnwise(right), out, store);
  }
  if (!right.sources) return sum_outer_products(left, right.matrix, out, store);
  // Only the GEMM's left operand can be gathered, so this computes the transpose.
  sum_outer_products(right, left.matrix, out.transposed(), store);
}

void ExpertPass::sum_rows(const RoutedRows& rows, const std::optional<Matrix>& weights, const Matrix& out) {
  Buffer ones;
  if (!weights) {
    ones = allocate(kNarrowest);
    engine_.copy(1.0, ones);
  }
  sum_outer_products(rows, weights.value_or(ones).column_range(0, 1),
                     {out.row_range(0, 1).transposed(), out.rows, out.row_stride}, Store::Overwrite);
}

void ExpertPass::project_up(const Matrix& row_count, const Result& hidden,
                            const std::optional<GateUp>& gate_up) {
  if (experts_.form().is_interleaved()) return project_interleaved(row_count, hidden, gate_up);
  std::vector<Matrix> weights;
  std::vector<Operand> operands;
  std::vector<Result> results = {hidden};
  const int64_t inner = experts_.inner_width();
  for (int64_t first = 0; first < experts_.w13.first.rows; first += inner) {
    weights.push_back(experts_.w13.first.row_range(first, inner));
    operands.push_back(experts_.b13 ? of_each_expert(experts_.b13->column_range(first, inner))
                                    : std::nullopt);
    results.emplace_back(gate_up ? std::optional(gate_up->matrix.column_range(first, inner)) : std::nullopt);
    if (gate_up) results.back().indices = gate_up->places;
  }
  operands.insert(operands.end(), experts_.operands.begin(), experts_.operands.end());
  multiply(programs_.forward, x_, row_count, weights, by_rows(experts_.w13.stride, gate_up.has_value()),
           operands, results);
}

void ExpertPass::project_interleaved(const Matrix& row_count, const Result& hidden,
                                     const std::optional<GateUp>& gate_up) {
  // A stack may have no room for these rows, so it gets a copy, and the activation reads scratch memory.
  const bool is_on_stack = gate_up && gate_up->places;
  const Buffer both = gate_up && !is_on_stack ? Buffer{gate_up->matrix} : allocate(experts_.w13.first.rows);
  multiply(expert_programs().project_interleaved, x_, row_count, {experts_.w13.first},
           by_rows(experts_.w13.stride, gate_up.has_value()), {of_each_expert(experts_.b13)},
           {both, is_on_stack ? Result::scattered(gate_up->matrix, *gate_up->places) : std::nullopt});
  engine_.run(programs_.rebuild, shape(experts_.inner_width()), reading({both, row_count}, {}), {hidden},
              row_count);
}

void ExpertPass::project_down(const QuantizedCopies& hidden, const RoutedRows& out, bool is_for_backward) {
  Grouping grouping = by_rows(experts_.w2.stride, is_for_backward);
  grouping.combine = out.remote;
  multiply(expert_programs().add_bias, rows_of(hidden), pass_.row_count, {experts_.w2.first}, grouping,
           {of_each_expert(experts_.b2)}, {out.matrix});
}

ExpertPass::OutputGradient ExpertPass::scored(const RoutedRows& rows, const Operand& scores, bool for_bias) {
  OutputGradient gradient{.rows = rows,
                          .marked_scores = engine_.allocate(DType::Float32, pass_.rows(), 1),
                          .scores = for_bias ? allocate(kNarrowest) : Buffer(),
                          .owner = {}};
  engine_.run(expert_programs().mark_scores, shape(1), {pass_.routes, scores},
              {gradient.marked_scores, for_bias ? Result(gradient.scores.column_range(0, 1)) : std::nullopt},
              pass_.row_count);
  return gradient;
}

ExpertPass::OutputGradient ExpertPass::through_norm(const OutputGradient& upstream,
                                                    const std::vector<GateUp>& parts,
                                                    const std::optional<Matrix>& d_scores,
                                                    const std::optional<Matrix>& d_gain) {
  const QuantizedCopies hidden = allocate(experts_.inner_width(), {.rowwise = true});
  for (const GateUp& part : parts)
    engine_.run(programs_.rebuild, shape(experts_.inner_width()), reading(part, {}), {hidden.as_result()},
                part.row_count);
  const Buffer out = allocate(experts_.width());
  project_down(hidden, {out}, true);

  const Buffer d_out = allocate(experts_.width());
  const Buffer for_gain = allocate(d_gain ? experts_.width() : 0);
  engine_.run(expert_programs().norm_backward, shape(out.columns),
              {out, experts_.norm_gain ? of_each_expert(experts_.norm_gain) : 1.0, experts_.norm_eps.value(),
               as_tile(dispatched(upstream.rows)), upstream.marked_scores},
              {d_out, d_gain ? Result(for_gain) : std::nullopt, d_scores}, pass_.row_count);
  if (d_gain) sum_rows({for_gain}, std::nullopt, *d_gain);
  OutputGradient gradient = scored({d_out}, 1.0, upstream.scores.rows > 0);
  gradient.owner = d_out;
  return gradient;
}

QuantizedCopies ExpertPass::through_activation(const OutputGradient& upstream,
                                               const std::vector<GateUp>& parts, Uses uses,
                                               const std::optional<Matrix>& d_scores,
                                               const MoeGradients& gradients) {
  RoutedRows dy = upstream.rows;
  std::optional<Buffer> through_bias;
  if (d_scores && experts_.b2) {
    dy = dispatched(dy);
    through_bias = engine_.allocate(DType::Float32, pass_.rows(), 1);
    engine_.run(expert_programs().dot_rows, shape(experts_.width()),
                {as_tile(dy), of_each_expert(experts_.b2)}, {*through_bias}, pass_.row_count);
  }

  const Uses for_w2{.columnwise = gradients.w2.has_value()};
  dy = rounded(dy, for_w2 | Uses{.rowwise = true}, pass_.row_count);
  const int64_t inner = experts_.inner_width();
  const GateUpForm form = experts_.form();
  QuantizedCopies d_gate_up = allocate(form.inputs() * inner, uses, form.part_width(inner));
  const QuantizedCopies scored_hidden = allocate(inner, for_w2);
  std::vector<Result> results = form.results_for(d_gate_up, inner);
  results.insert(results.end(), {scored_hidden.as_result(), d_scores});
  Flags wanted;
  for (const std::optional<Matrix>& operand : gradients.operands) {
    wanted.push_back(operand.has_value());
    if (operand) results.emplace_back(operand, Store::Add);
  }
  for (const GateUp& part : parts) {
    multiply(activation_backward(experts_.activation, form, wanted), dy, part.row_count,
             {experts_.w2.first.transposed()}, by_rows(experts_.w2.stride),
             reading(part, {upstream.marked_scores, std::optional<Matrix>(through_bias)}), results);
  }
  if (gradients.w2) find_weight_gradient(dy, rows_of(scored_hidden), *gradients.w2, gradients.w2_store);
  if (gradients.b2) sum_rows(dy, upstream.scores, *gradients.b2);
  return d_gate_up;
}

RoutedRows ExpertPass::rounded(RoutedRows rows, Uses uses, const Matrix& row_count) {
  if (!experts_.precision) return rows;
  rows = dispatched(rows);
  if (!rows.rounded.plain) rows.rounded.plain = Buffer{rows.matrix};
  rows.rounded = quantizer_.complete(rows.rounded, uses, {rows.sources, row_count});
  return rows;
}

RoutedRows ExpertPass::dispatched(RoutedRows rows) {
  if (rows.remote) engine_.launch(row_move(rows.matrix, *rows.remote, false, pass_.row_count));
  rows.remote.reset();
  return rows;
}

}  // namespace stretto::detail
