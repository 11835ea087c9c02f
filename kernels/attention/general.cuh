// Attention's general path, for any card, dtype, head size, strides and mask. It is deterministic and needs
// linear memory, but is slow. Each result has a kernel of its own, in which one block owns each element.
//
// `Params` is GeneralParams, or that with mods.
#pragma once

#include "kernels/attention/table_gradient.cuh"

namespace stretto::device::attention {

/// A block of queries and a block of keys, in one head of one sequence.
template <class ScoreMod, class Params>
class GeneralTile {
 public:
  /// Finds the block of queries, or with `owns_keys` of keys, that this thread block owns.
  STRETTO_DEVICE GeneralTile(const Params& params, bool owns_keys) : params_(params) {
    const Problem& problem = params.problem;
    const int heads = owns_keys ? problem.kv_heads : problem.heads;
    int block = static_cast<int>(blockIdx.x % params.blocks);
    head = static_cast<int>(blockIdx.x / params.blocks % heads) * (owns_keys ? problem.group : 1);
    sequence = problem.member(static_cast<int>(blockIdx.x / params.blocks / heads));
    if (problem.table != nullptr) {
      const auto first_block = [&](int index) {
        return (owns_keys ? problem.table[index].key_start : problem.table[index].query_start) /
                   kGeneralRows +
               index;
      };
      table_index_ = problem.find(block, first_block);
      sequence = problem.table[table_index_];
      block -= first_block(table_index_);
    }
    query = key = block * kGeneralRows;
  }

  STRETTO_DEVICE RowBlock query_rows(const View& view, int columns) const {
    return {view, view.offset(sequence.batch, head, sequence.query_start + query), sequence.queries - query,
            columns};
  }
  STRETTO_DEVICE RowBlock key_rows(const View& view, int columns) const {
    return {view, view.offset(sequence.batch, head / params_.problem.group, sequence.key_start + key),
            sequence.keys - key, columns};
  }
  STRETTO_DEVICE abi::Index row_index(int i) const {
    return params_.problem.row_index(sequence.batch, head, sequence.query_start + query + i);
  }

  /// Call this whenever the tile has moved. It returns false if `mask_mod` hides all of it.
  STRETTO_DEVICE bool open() {
    if constexpr (kHasMods<Params>) {
      const MaskCells& cells = params_.mods.mask;
      if (cells.slots != nullptr)
        slot_ = cells.of(sequence, table_index_, head).slot(query / kGeneralRows, key / kGeneralRows);
    }
    return slot_ != SequenceCells::kEmpty;
  }

  /// What turns the result of `score` into an exponent of two.
  STRETTO_DEVICE float exponent_scale() const { return __fmul_rn(scales_early() ? 1.0F : factor(), kLog2E); }

  /// The score of query `i` and key `j` of the blocks, in the units of the tuned kernels wherever those could
  /// run. `before_mod` is what `score_mod` is given, and `slope` is its derivative by `dot`.
  STRETTO_DEVICE float score(float dot, int i, int j, float& before_mod, float& slope) const {
    const Problem& problem = params_.problem;
    const Interval seen = sequence.keys_of(query + i, 1);
    slope = 0.0F;
    if (query + i >= sequence.queries || key + j < seen.first || key + j > seen.last) return -infinity();
    if constexpr (kHasMods<Params>) {
      if (!params_.mods.mask.holds(slot_, i, j)) return -infinity();
    }
    float score = dot;
    slope = problem.scale;
    if (problem.softcap != 0.0F) {
      score = tanhf(__fmul_rn(dot, problem.scale / problem.softcap));
      slope *= fmaf(-score, score, 1.0F);
    }
    if (scales_early()) score = __fmul_rn(score, factor());
    before_mod = score;
    if constexpr (ScoreMod::kExists) score = modified(score, i, j, 0.0F).value;
    const View& mask = params_.mask;
    if (mask.data == nullptr) return score;
    const float entry = load_element(mask, mask.offset(sequence.batch, head, query + i, key + j));
    if (mask.dtype == DType::Bool) return entry != 0.0F ? score : -infinity();
    return __fadd_rn(score, entry);
  }

  STRETTO_DEVICE ModResult<ScoreMod> modified(float score, int i, int j, float gradient) const {
    const abi::Index offset = params_.problem.band.first_position(sequence.queries, sequence.keys);
    return ScoreMod::evaluate(params_.mods.arguments, {sequence.batch, head, offset + query + i, key + j},
                              score, gradient);
  }

  /// A result of `score` in the units that users know.
  STRETTO_DEVICE float logit_of(float score) const { return scales_early() ? score : score * factor(); }

  STRETTO_DEVICE float dropout_factor(int i, int j) const {
    const Dropout& dropout = params_.problem.dropout;
    if (dropout.seed == nullptr) return 1.0F;
    const unsigned hash =
        Dropout::row_hash(dropout.head_hash(sequence.batch, head), sequence.query_start + query + i);
    return dropout.keeps(hash, key + j) ? dropout.rescale : 0.0F;
  }

  Sequence sequence;
  int head;
  int query;  // The first of each block, within the sequence.
  int key;

 private:
  STRETTO_DEVICE float factor() const {
    return params_.problem.softcap != 0.0F ? params_.problem.softcap : params_.problem.scale;
  }
  STRETTO_DEVICE bool scales_early() const {
    return ScoreMod::kExists || params_.mask.data != nullptr || factor() <= 0.0F;
  }

  const Params& params_;
  int table_index_ = 0;
  int slot_ = SequenceCells::kFull;
};

STRETTO_DEVICE int first_own_column() { return static_cast<int>(blockIdx.y) * kGeneralColumns; }

template <class ScoreMod = NoScoreMod, class Params>
STRETTO_DEVICE void general_forward(const Params& params) {
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  GeneralTile<ScoreMod, Params> tile(params, false);
  if (tile.query >= tile.sequence.queries) return;
  const float scale = tile.exponent_scale();
  float maxima[kEach] = {-infinity(), -infinity(), -infinity(), -infinity()};
  float totals[kEach] = {};
  RowSums out = {};
  const Interval blocks = tile.sequence.keys_of(tile.query, kGeneralRows).blocks(kGeneralRows);
  for (int block = blocks.first; block <= blocks.last; ++block) {
    tile.key = block * kGeneralRows;
    if (!tile.open()) continue;
    PairValues values;
    dot_rows(tile.query_rows(params.query, problem.head_size), tile.key_rows(params.key, problem.head_size),
             values);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      float maximum = maxima[i];
      float before_mod;
      float slope;
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        values[i][j] = tile.score(values[i][j], own_row(i), other_row(j), before_mod, slope);
        maximum = fmaxf(maximum, values[i][j]);
      }
      maximum = combine_lanes<Combine::Max, 1, kSideThreads>(maximum);
      const float base = maximum == -infinity() ? 0.0F : maximum;
      const float rescale = fast_exp2((maxima[i] - base) * scale);
      maxima[i] = maximum;
      totals[i] *= rescale;
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        const float term = fast_exp2((values[i][j] - base) * scale);
        totals[i] += term;
        values[i][j] = term * tile.dropout_factor(own_row(i), other_row(j));
      }
#pragma unroll
      for (int c = 0; c < kColumnsEach; ++c) out[i][c] *= rescale;
    }
    add_weighted_rows(values, tile.key_rows(params.value, problem.value_size), first_own_column(), out);
  }

#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float total = combine_lanes<Combine::Sum, 1, kSideThreads>(totals[i]);
    const FinishedRow row = finish_row_of_any_size(maxima[i], total, scale, sink_of(problem, tile.head));
#pragma unroll
    for (int c = 0; c < kColumnsEach; ++c) out[i][c] = row.factor == 0.0F ? 0.0F : out[i][c] * row.factor;
    if (blockIdx.y > 0 || other_row(0) > 0 || tile.query + own_row(i) >= tile.sequence.queries) continue;
    params.lse[tile.row_index(own_row(i))] = row.lse;
    params.statistics[tile.row_index(own_row(i))] = row.statistics;
    if constexpr (kHasMods<Params>) {
      if (params.mods.max_scores != nullptr)
        params.mods.max_scores[tile.row_index(own_row(i))] = isnan(total) ? total : tile.logit_of(maxima[i]);
    }
  }
  tile.query_rows(params.out, problem.value_size).store(out, first_own_column());
}

/// Each warp takes one row.
STRETTO_DEVICE void general_delta(const GeneralParams& params) {
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  const abi::Index index = (abi::Index{blockIdx.x} * kGeneralThreads + threadIdx.x) / abi::kWarpLanes;
  if (index >= problem.row_index(problem.batch, 0, 0)) return;
  const int row = static_cast<int>(index % problem.queries);
  const int head = static_cast<int>(index / problem.queries % problem.heads);
  const int batch = static_cast<int>(index / problem.queries / problem.heads);
  float sum = 0.0F;
  for (int column = static_cast<int>(threadIdx.x % abi::kWarpLanes); column < problem.value_size;
       column += abi::kWarpLanes) {
    sum = fmaf(load_element(params.out, params.out.offset(batch, head, row, column)),
               load_element(params.grad_out, params.grad_out.offset(batch, head, row, column)), sum);
  }
  sum = combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(sum);
  if (threadIdx.x % abi::kWarpLanes == 0)
    params.delta[index] = sum - load_if_present(params.grad_lse, batch, head, row);
}

enum class Gradient { Query, Key, Value, Mask, Tables };

/// A tile's weights in one gradient: dropout's probabilities for dV, dS for the mask, and dS times its slope
/// for dQ and dK. The thread's own rows are keys for dK and dV, and otherwise queries. The tables' terms go
/// to `terms` instead.
template <Gradient kOf, class ScoreMod, class Params>
STRETTO_DEVICE void gradient_weights(const Params& params, const GeneralTile<ScoreMod, Params>& tile,
                                     PairValues& weights,
                                     TableTerms<ScoreMod, kEach * kEach>* terms = nullptr) {
  constexpr bool kOwnsKeys = kOf == Gradient::Key || kOf == Gradient::Value;
  const auto dot = [&](const View& of_queries, const View& of_keys, int columns, PairValues& dots) {
    if constexpr (kOwnsKeys) {
      dot_rows(tile.key_rows(of_keys, columns), tile.query_rows(of_queries, columns), dots);
    } else {
      dot_rows(tile.query_rows(of_queries, columns), tile.key_rows(of_keys, columns), dots);
    }
  };
  PairValues grad_probabilities = {};
  dot(params.query, params.key, params.problem.head_size, weights);
  if constexpr (kOf != Gradient::Value)
    dot(params.grad_out, params.value, params.problem.value_size, grad_probabilities);
#pragma unroll
  for (int pair = 0; pair < kEach * kEach; ++pair) {
    const int i = kOwnsKeys ? other_row(pair % kEach) : own_row(pair / kEach);
    const int j = kOwnsKeys ? own_row(pair / kEach) : other_row(pair % kEach);
    float& weight = weights[pair / kEach][pair % kEach];
    float before_mod;
    float slope;
    const float score = tile.score(weight, i, j, before_mod, slope);
    weight = 0.0F;
    if (score == -infinity()) continue;
    const RowStatistics row = params.statistics[tile.row_index(i)];
    const float probability = fast_exp2(fmaf(score - row.offset, tile.exponent_scale(), -row.log_sum));
    if constexpr (kOf == Gradient::Value) {
      weight = probability * tile.dropout_factor(i, j);
    } else {
      const float kept = grad_probabilities[pair / kEach][pair % kEach] * tile.dropout_factor(i, j);
      weight = probability * (kept - params.delta[tile.row_index(i)]);
      if constexpr (kOf == Gradient::Tables) terms->add(tile.modified(before_mod, i, j, weight));
      if constexpr (kOf == Gradient::Query || kOf == Gradient::Key) {
        if constexpr (ScoreMod::kExists) weight = tile.modified(before_mod, i, j, weight).grad_score;
        weight *= slope;
      }
    }
  }
}

template <class ScoreMod = NoScoreMod, class Params>
STRETTO_DEVICE void general_grad_query(const Params& params) {
  wait_for_earlier_kernels();
  GeneralTile<ScoreMod, Params> tile(params, false);
  if (tile.query >= tile.sequence.queries) return;
  RowSums sums = {};
  const Interval blocks = tile.sequence.keys_of(tile.query, kGeneralRows).blocks(kGeneralRows);
  for (int block = blocks.first; block <= blocks.last; ++block) {
    tile.key = block * kGeneralRows;
    if (!tile.open()) continue;
    PairValues weights;
    gradient_weights<Gradient::Query>(params, tile, weights);
    add_weighted_rows(weights, tile.key_rows(params.key, params.problem.head_size), first_own_column(), sums);
  }
  tile.query_rows(params.result, params.problem.head_size).store(sums, first_own_column());
}

template <Gradient kOf, class ScoreMod = NoScoreMod, class Params>
STRETTO_DEVICE void general_grad_of_keys(const Params& params) {
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  GeneralTile<ScoreMod, Params> tile(params, true);
  if (tile.key >= tile.sequence.keys) return;
  const int columns = kOf == Gradient::Key ? problem.head_size : problem.value_size;
  const RowBlock result = tile.key_rows(params.result, columns);
  RowSums sums = {};
  const Interval blocks = tile.sequence.queries_of(tile.key, kGeneralRows).blocks(kGeneralRows);
  for (int member = 0; member < problem.group; ++member, ++tile.head) {
    for (int block = blocks.first; block <= blocks.last; ++block) {
      tile.query = block * kGeneralRows;
      if (!tile.open()) continue;
      PairValues weights;
      gradient_weights<kOf>(params, tile, weights);
      add_weighted_rows(weights,
                        tile.query_rows(kOf == Gradient::Key ? params.query : params.grad_out, columns),
                        first_own_column(), sums);
    }
  }
  result.store(sums, first_own_column());
}

template <class ScoreMod, class Params>
STRETTO_DEVICE void general_grad_tables(const Params& params) {
  wait_for_earlier_kernels();
  GeneralTile<ScoreMod, Params> tile(params, false);
  if (tile.query >= tile.sequence.queries) return;
  const Interval blocks = tile.sequence.keys_of(tile.query, kGeneralRows).blocks(kGeneralRows);
  for (int block = blocks.first; block <= blocks.last; ++block) {
    tile.key = block * kGeneralRows;
    if (!tile.open()) continue;
    PairValues unused;
    using Terms = TableTerms<ScoreMod, kEach * kEach>;
    typename Terms::Waiting waiting;
    Terms terms(params.mods, waiting);
    gradient_weights<Gradient::Tables>(params, tile, unused, &terms);
    terms.finish();
  }
}

/// A block owns one tile of the mask, and sums over the members and heads that share it.
template <class ScoreMod = NoScoreMod, class Params>
STRETTO_DEVICE void general_grad_mask(const Params& params) {
  wait_for_earlier_kernels();
  const Problem& problem = params.problem;
  const int key_blocks = abi::ceil_div(problem.keys, kGeneralRows);
  const int owner = static_cast<int>(blockIdx.x / params.blocks / key_blocks);
  const int first_batch = owner / params.mask_heads;
  const int first_head = owner % params.mask_heads;
  GeneralTile<ScoreMod, Params> tile(params, false);
  tile.key = static_cast<int>(blockIdx.x / params.blocks % key_blocks) * kGeneralRows;
  RowSums sums = {};
  for (int batch = first_batch; batch < problem.batch; batch += params.mask_batch) {
    for (tile.head = first_head; tile.head < problem.heads; tile.head += params.mask_heads) {
      tile.sequence.batch = batch;
      if (!tile.open()) continue;
      PairValues weights;
      gradient_weights<Gradient::Mask>(params, tile, weights);
#pragma unroll
      for (int pair = 0; pair < kEach * kEach; ++pair)
        sums[pair / kEach][pair % kEach] += weights[pair / kEach][pair % kEach];
    }
  }
  const RowBlock result{params.result, params.result.offset(first_batch, first_head, tile.query, tile.key),
                        problem.queries - tile.query, min(problem.keys - tile.key, kGeneralRows)};
  result.store(sums, 0);
}

}  // namespace stretto::device::attention
