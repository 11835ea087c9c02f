#include "ops/loss/top_logprobs.hpp"

#include "backend/sampling.hpp"
#include "ops/loss/softmax_statistics.hpp"

namespace stretto::detail {
namespace {

Program trace_gaps(bool has_softcap) {
  return Program::trace("top_logprobs_gaps", [=](Tile raw, PerRow largest, Number inverse_cap, PerRow gain) {
    return Scaling{has_softcap, inverse_cap, gain}.gap(raw, largest);
  });
}

Program trace_gradient(bool has_softcap) {
  return Program::trace(
      "top_logprobs_gradient", [=](PerRow raw, PerRow label, PerRow target, PerRow largest, PerRow log_total,
                                   PerRow mean_gap, Number inverse_cap, PerRow gain, PerRow temperature,
                                   PerRow d_own, PerRow d_all, PerRow d_logprob, PerRow d_entropy) {
        const Scaling scaling{has_softcap, inverse_cap, gain};
        const Value gap = scaling.gap(raw, largest);
        const Value logprob = gap - log_total;
        const Value is_target = label == target;
        const Value own = d_own + where(is_target, d_logprob, 0);
        const Value others = (d_all - d_own) + where(is_target, 0, d_logprob);
        const Value from_entropy = d_entropy * (mean_gap - maximum(gap, kWidestGap));
        const Value d_capped = ((from_entropy - others) * exp(logprob) - own * expm1(logprob)) / temperature;
        return Values{d_capped * scaling.slope(raw), where(d_own == 0, 0, -d_own * gap / temperature)};
      });
}

abi::sampling::Strided strided(const Matrix& matrix) {
  return {static_cast<const float*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

}  // namespace

void TopLogprobs::select(const Chunk& chunk, const Matrix& raw, const std::vector<Buffer>& blocks) {
  if (chunk.size == 0) return;
  const int64_t count = blocks.front().columns;
  const Buffer candidates = engine_.allocate(DType::Int64, 1, chunk.size * count);
  const Matrix labels = labels_.column_range(chunk.first, chunk.size);
  const Matrix logits = logits_.column_range(chunk.first, chunk.size);
  engine_.launch(TopKParams{{.row_count = static_cast<const int*>(chunk.count.data),
                             .k = static_cast<int>(labels.rows),
                             .vocabulary = static_cast<int>(raw.columns),
                             .blocks = static_cast<int>(count),
                             .block_tokens = static_cast<int>(count == 1 ? raw.columns : kReductionBlock),
                             .raw = {static_cast<float*>(raw.data), raw.row_stride},
                             .largest = strided(blocks[0]),
                             .first_largest = strided(blocks[1]),
                             .candidates = static_cast<abi::sampling::Bits*>(candidates.data),
                             .tokens = static_cast<abi::Index*>(labels.data),
                             .tokens_pitch = labels.row_stride,
                             .raw_of_tokens = {static_cast<float*>(logits.data), logits.row_stride}},
                            chunk.size});
}

void TopLogprobs::find_gaps(const Chunk& chunk, const ChunkSoftmax& softmax, const Matrix& gaps) {
  static const Program plain = trace_gaps(false);
  static const Program capped = trace_gaps(true);
  engine_.run(has_softcap_ ? capped : plain, Shape{chunk.size, gaps.columns},
              {chunk.of(logits_.transposed()), softmax.largest, softmax.inverse_cap, softmax.gain},
              {chunk.of(gaps)}, chunk.count);
}

void TopLogprobs::finish(const ChunkedLmHead& chunks, const Matrix& gaps, const Matrix& log_total,
                         const TokenLogprobsOutputs& outputs) {
  static const Program program =
      Program::trace("top_logprobs_results", [](Tile gap, Tile label, PerRow log_sum, PerRow place) {
        return Values{Label(place, 0, 0).nan_if_bad(gap - log_sum), label};
      });
  engine_.run(program, Shape{gaps.rows, gaps.columns},
              {chunks.in_callers_order(gaps), chunks.in_callers_order(labels_.transposed()),
               chunks.in_callers_order(log_total), chunks.places()},
              {outputs.top_logprobs, outputs.top_labels});
}

Buffer TopLogprobs::sum_upstream(const Chunk& chunk, const Matrix& d_top) {
  static const Program program = Program::trace("top_logprobs_upstream", [](Tile d) { return sum(d); });
  Buffer total = engine_.allocate(DType::Float32, chunk.size, 1);
  engine_.run(program, Shape{chunk.size, d_top.columns}, {chunk.gather(d_top)}, {total}, chunk.count);
  return total;
}

void TopLogprobs::set_gradients(const Chunk& chunk, const ChunkSoftmax& softmax,
                                const TokenLogprobsUpstream& upstream, const Matrix& upstream_sum,
                                const Matrix& dz, const std::optional<Matrix>& d_temperatures) {
  static const Program plain = trace_gradient(false);
  static const Program capped = trace_gradient(true);
  for (int place = 0; place < labels_.rows; ++place) {
    const Matrix labels = chunk.of(statistic(labels_, place));
    engine_.run(has_softcap_ ? capped : plain, Shape{chunk.size, 1},
                {chunk.of(statistic(logits_, place)), labels, chunk.target, softmax.largest,
                 softmax.log_total, softmax.mean_gap, softmax.inverse_cap, softmax.gain, softmax.temperature,
                 chunk.gather(upstream.top_logprobs.value().column_range(place, 1)), upstream_sum,
                 chunk.gather(upstream.logprob), chunk.gather(upstream.entropy)},
                {Result::scattered(dz, labels), {d_temperatures, Store::Add}}, chunk.count);
  }
}

}  // namespace stretto::detail
