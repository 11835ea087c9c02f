#include "backend/attention.hpp"

#include <cmath>

namespace stretto::detail {
namespace {

using abi::attention::Band;

Band band_of(const Attention& call) {
  const auto side = [](std::optional<int64_t> keys) {
    return std::min<abi::Index>(keys.value_or(Band::kUnbounded), Band::kUnbounded);
  };
  return {side(call.window_left), call.is_causal ? 0 : side(call.window_right), call.q_offset,
          call.aligns_ends};
}

abi::attention::Dropout dropout_of(const Attention& call) {
  if (call.dropout_p == 0) return {nullptr, 0, 1.0F};
  constexpr double kHashes = 0x1p32;
  return {static_cast<const abi::Index*>(call.seed->data),
          static_cast<unsigned>(std::min(call.dropout_p * kHashes, kHashes - 1)),
          call.dropout_p == 1 ? 0.0F : static_cast<float>(1 / (1 - call.dropout_p))};
}

}  // namespace

abi::attention::Problem problem_of(const Attention& call) {
  const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.sizes.at(axis)); };
  return {.batch = size(call.query, 0),
          .heads = size(call.query, 1),
          .kv_heads = size(call.key, 1),
          .group = size(call.query, 1) / size(call.key, 1),
          .queries = size(call.query, 2),
          .keys = size(call.key, 2),
          .head_size = size(call.query, 3),
          .value_size = size(call.value, 3),
          .scale = static_cast<float>(call.scale.value_or(1 / std::sqrt(size(call.query, 3)))),
          .softcap = static_cast<float>(call.softcap.value_or(0)),
          .band = band_of(call),
          .dropout = dropout_of(call),
          .sinks = view_of(call.sinks),
          .table = nullptr,
          .table_size = call.cu_seqlens ? size(*call.cu_seqlens, 0) + 1 : 0};
}

abi::attention::Problem problem_of(const ClassifyBlocks& call) {
  abi::attention::Problem problem{};
  problem.batch = static_cast<int>(call.batch);
  problem.heads = static_cast<int>(call.heads);
  problem.queries = static_cast<int>(call.queries);
  problem.keys = static_cast<int>(call.keys);
  return problem;
}

unsigned AttentionBackwardParams::trained_tables() const {
  unsigned trained = 0;
  for (size_t table = 0; table < gradients.tables.size(); ++table)
    trained |= (gradients.tables[table] ? 1U : 0U) << table;
  return trained;
}

abi::attention::BlockListView view_of(const std::optional<BlockList>& list) {
  if (!list) return {};
  return {view_of(list->counts), view_of(list->indices), static_cast<int>(list->indices.sizes[3])};
}

abi::attention::Packing packing_of(const Attention& call) {
  const Tensor& queries = call.cu_seqlens.value();
  const auto count = static_cast<int>(queries.sizes[0]);
  return {{view_of(queries), count, static_cast<int>(call.query.sizes[2])},
          {view_of(call.cu_seqlens_k.value_or(queries)), count, static_cast<int>(call.key.sizes[2])}};
}

}  // namespace stretto::detail
