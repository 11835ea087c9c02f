#include "ops/loss/lm_head.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/arguments.hpp"
#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

// 4096 tokens fill the GPU in all three GEMMs, and make the pass over the weight gradient rare enough.
constexpr int64_t kLargestChunk = 4096;
constexpr int64_t kChunkBytes = int64_t{5} << 28;
// A pass over this many columns of the weight's gradient takes as long as a wave of the GEMM for x's.
constexpr double kColumnsInAWavesTime = 9600;

/// Chooses the chunk size with the fewest waves for each token. The GEMM for the gradient of x has few tiles
/// and a very long K, so a wave that is only partly full is costly.
int64_t chunk_size(const LmHead& head, DType stored, int64_t tiles_in_a_wave) {
  if (head.chunk_tokens) return std::min(*head.chunk_tokens, kMaxExactIndex);
  const int64_t max_count = std::min(kChunkBytes / (head.weight.rows * size_of(stored)), kLargestChunk);
  const auto waves_for_each_token = [&](int64_t size) {
    const int64_t tiles = size / abi::kClusterTile * ceil_div(head.x.columns, abi::kClusterTile);
    const double pass = static_cast<double>(head.x.columns) / kColumnsInAWavesTime;
    return (static_cast<double>(ceil_div(tiles, tiles_in_a_wave)) + pass) / static_cast<double>(size);
  };
  int64_t best = abi::kClusterTile;
  for (int64_t size = best; size <= max_count; size += abi::kClusterTile) {
    if (waves_for_each_token(size) <= waves_for_each_token(best)) best = size;
  }
  return best;
}

/// Selects the rows whose key passes `filter`. The last chunk is always empty.
Compaction compact_rows(Engine& engine, const Matrix& keys, abi::KeyFilter filter, int64_t chunk_rows) {
  require_indices(keys, keys.rows);
  const auto per_row = [&] { return engine.allocate(DType::Int64, keys.rows, 1); };
  const auto per_chunk = [&] {
    return engine.allocate(DType::Int32, ceil_div(keys.rows, chunk_rows) + 1, 1);
  };
  Compaction compaction{chunk_rows, per_row(), per_row(), per_row(), per_chunk(), per_chunk()};
  engine.launch(CompactRowsParams{keys, filter, compaction});
  return compaction;
}

}  // namespace

void check_lm_head(const LmHead& head) {
  require_floating("x", head.x);
  require_weight("weight", head.weight, head.x.dtype, head.x.columns);
  require(head.weight.rows > 0, "`weight` is ", head.weight, ", but needs a row for at least one label.");
  require_at_most("The vocabulary, which is the rows of `weight`,", head.weight.rows, kMaxExactIndex,
                  "Use fewer labels.");
  require_vector("bias", head.bias, head.weight.rows, "one value for each row of `weight`");
  require_dtype(head.target.dtype == DType::Int64, "`target` is ", head.target.dtype, ", but must be int64.");
  require_shape("`target`", head.target, head.x.rows, 1);
  require_contiguous("target", head.target);
  const double softcap = head.softcap.value_or(1);
  require(softcap > 0 && std::isfinite(softcap), "`softcap` is ", softcap,
          ", but must be positive and finite. Leave it out for no cap.");
  const int64_t chunk_tokens = head.chunk_tokens.value_or(1);
  require(chunk_tokens >= 1 && chunk_tokens <= std::numeric_limits<int32_t>::max(), "`chunk_tokens` is ",
          chunk_tokens, ", but must be from 1 to 2**31 - 1. Leave it out for the default.");
}

void check_gradients(const LmHead& head, const LmHeadGradients& gradients) {
  require_gradient("x", gradients.x, head.x);
  require_gradient("weight", gradients.weight, head.weight);
  require_gradient("bias", gradients.bias, head.bias);
}

void list_early_gradients(const OutputList& list, const LmHead& head, LmHeadGradients& early, bool of_x,
                          bool of_weight, bool of_bias) {
  constexpr DType kFloat = DType::Float32;
  list.saved("early_x", early.x, of_x, {kFloat, kTokens, head.weight.columns});
  list.saved("early_weight", early.weight, of_weight, {kFloat, head.weight.rows, head.weight.columns});
  list.saved("early_bias", early.bias, of_bias && head.bias, {kFloat, 1, head.weight.rows});
}

std::array<Result, 3> by_reduction(LossReduction reduction, const std::optional<Matrix>& result) {
  const auto if_it_is = [&](LossReduction kind) { return reduction == kind ? result : std::nullopt; };
  return {if_it_is(LossReduction::None), if_it_is(LossReduction::Sum), if_it_is(LossReduction::Mean)};
}

Label::Label(Value place, Value target, Value vocabulary)
    : is_bad(place == abi::KeyFilter::kOutOfRange),
      bad_index(where(is_bad, target, 0)),
      bad_range(where(is_bad, vocabulary, 0)) {}

Value Label::nan_if_bad(Value value) const {
  return where(is_bad, std::numeric_limits<double>::quiet_NaN(), value);
}

ChunkedLmHead::ChunkedLmHead(Engine& engine, const LmHead& head, std::optional<DType> stored)
    : engine_(engine),
      head_(head),
      compaction_(compact_rows(engine, head.target,
                               {static_cast<double>(head.ignore_index), head.weight.rows},
                               chunk_size(head, stored.value_or(head.x.dtype), engine.tiles_in_a_wave()))) {}

void ChunkedLmHead::for_each_chunk(const std::function<void(const Chunk&)>& body) {
  for (int64_t number = 0; number == 0 || number * compaction_.chunk_rows < tokens(); ++number) {
    const int64_t first = number * compaction_.chunk_rows;
    const int64_t size = std::min(compaction_.chunk_rows, tokens() - first);
    body({.first = first,
          .size = size,
          .count = compaction_.counts.row_range(number, 1),
          .all_or_none = compaction_.all_or_none.row_range(number, 1),
          .tokens = compaction_.sources.row_range(first, size),
          .target = compaction_.keys.row_range(first, size),
          .x = engine_.allocate(head_.x.dtype, size, head_.x.columns)});
  }
}

void ChunkedLmHead::gather(const Chunk& chunk, const Matrix& all, const Matrix& rows) {
  static const Program program = Program::trace("loss_gather", [](Tile x) { return x; });
  engine_.run(program, Shape{chunk.size, all.columns}, {chunk.gather(all)}, {rows}, chunk.count);
}

Product ChunkedLmHead::logits(const Chunk& chunk) const { return {{{chunk.x, {head_.weight}}}, chunk.count}; }

Buffer ChunkedLmHead::allocate_logits(const Chunk& chunk) {
  return engine_.allocate(head_.x.dtype, chunk.size, vocabulary());
}

void ChunkedLmHead::find_x_gradient(const Chunk& chunk, const Matrix& dz, const Operand& row_scale,
                                    const Matrix& d_x) {
  static const Program program =
      Program::trace("loss_dx", [](Accumulator product, PerRow scale) { return product * scale; });
  engine_.run(program, Product{{{dz, {head_.weight.transposed()}}}, chunk.count}, {row_scale},
              {chunk.of(d_x)});
}

void ChunkedLmHead::add_to_weight_gradient(const Chunk& chunk, const Buffer& dz, const Buffer& x,
                                           const Matrix& d_weight) {
  static const Program program = Program::trace("loss_dw", [](Accumulator product) { return product; });
  if (chunk.first > 0) {
    engine_.sum_outer_products(program, dz, x, chunk.count, chunk.all_or_none, {d_weight, Store::Add});
    return;
  }
  const bool is_fused = engine_.sum_outer_products(program, dz, x, chunk.count, std::nullopt, d_weight);
  if (!is_fused || chunk.size < tokens()) return;
  // Later chunks add to the gradient, which is another kernel. Running it now on no rows compiles it, so that
  // a longer batch will not have to.
  const Matrix none = compaction_.counts.row_range(compaction_.counts.rows - 1, 1);
  engine_.sum_outer_products(program, dz, x, none, none, {d_weight, Store::Add});
}

void ChunkedLmHead::add_to_bias_gradient(const Chunk& chunk, const Matrix& dz, const Operand& row_scale,
                                         const Matrix& d_bias) {
  static const Program program = Program::trace(
      "loss_dbias", [](Tile values, PerRow scale) { return sum(values * scale, Axis::column()); });
  engine_.run(program, Shape{chunk.size, vocabulary()}, {dz, row_scale}, {{d_bias, Store::Add}}, chunk.count);
}

void ChunkedLmHead::scale_early(const LmHeadGradients& early, const Matrix& d_loss, const Operand& divisor,
                                const LmHeadGradients& gradients) {
  // An element that no token reached stays zero, even when the mean of no tokens makes the factor NaN.
  static const Program program =
      Program::trace("loss_apply_upstream", [](Tile found, Number upstream, Number count) {
        return where(found == 0, 0, found * upstream_weight(upstream, count));
      });
  const auto scale = [&](const Operand& found, const std::optional<Matrix>& gradient) {
    if (!gradient) return;
    require(found.matrix.has_value(), "The loss is asked for a gradient that its forward pass left out. ",
            "Set `trains_x`, `trains_weight` and `trains_bias` for all that are wanted.");
    engine_.run(program, Shape{gradient->rows, gradient->columns}, {found, d_loss, divisor}, {gradient});
  };
  scale(in_callers_order(early.x), gradients.x);
  scale(early.weight, gradients.weight);
  scale(early.bias, gradients.bias);
}

std::optional<Buffer> ChunkedLmHead::in_fp32(const std::optional<Matrix>& gradient) {
  if (!gradient) return std::nullopt;
  if (gradient->dtype == DType::Float32) return Buffer{*gradient};
  return engine_.allocate(DType::Float32, gradient->rows, gradient->columns);
}

void ChunkedLmHead::recompute_gradients(
    const LmHeadGradients& gradients,
    const std::function<void(const Chunk&, const std::vector<Result>&)>& logit_gradients) {
  // Sums over chunks are kept in fp32, so their error does not grow with the number of chunks.
  const std::optional<Buffer> d_weight = in_fp32(gradients.weight);
  const std::optional<Buffer> d_bias = in_fp32(gradients.bias);
  std::optional<Buffer> d_x;
  if (gradients.x) d_x = engine_.allocate(gradients.x->dtype, tokens(), head_.x.columns);
  if (d_bias) engine_.copy(0.0, *d_bias);

  for_each_chunk([&](const Chunk& chunk) {
    const Buffer dz = allocate_logits(chunk);
    gather_x(chunk);
    logit_gradients(chunk, {Result::padded(dz), {std::optional<Matrix>(d_bias), Store::Add}});
    if (d_x) find_x_gradient(chunk, dz, 1.0, *d_x);
    if (d_weight) add_to_weight_gradient(chunk, dz, chunk.x, *d_weight);
  });

  if (d_x) engine_.copy(in_callers_order(d_x), gradients.x);
  const auto round_once = [&](const std::optional<Buffer>& sum, const std::optional<Matrix>& gradient) {
    if (sum && gradient && gradient->dtype != sum->dtype) engine_.copy(*sum, gradient);
  };
  round_once(d_weight, gradients.weight);
  round_once(d_bias, gradients.bias);
}

}  // namespace stretto::detail
