#include "cuda/attention/paged_plan.hpp"

#include <algorithm>

#include "cuda/attention/hand_tables.hpp"
#include "cuda/attention/operands.hpp"
#include "cuda/attention/variant.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda::attention {
namespace {

constexpr int kLatentHeadSize = 576;
constexpr int kLatentValueSize = 512;

bool is_latent(const PagedAttention& call) {
  const Tensor& keys = call.k_pages;
  const Tensor& values = call.v_pages;
  return keys.sizes[3] == kLatentHeadSize && values.sizes[3] == kLatentValueSize &&
         keys.data == values.data && keys.strides == values.strides;
}

/// The pool is far too large to copy, as the training kernel would an operand that it cannot load.
std::optional<std::string> fallback_reason_of_pages(const PagedAttention& call) {
  const bool is_fp8 = call.k_pages.dtype == DType::Fp8;
  if (is_fp8 && is_latent(call)) return "shared memory has no room to widen the FP8 keys of MLA";
  if (call.k_pages.elements() == 0) return "there are no pages";
  for (const auto& [name, pages] : {std::pair("k_pages", &call.k_pages), {"v_pages", &call.v_pages}}) {
    if (is_fp8 && pages->sizes[3] % 16 != 0)
      return text("the head size ", pages->sizes[3], " of an FP8 cache is not a multiple of 16");
    if (!has_aligned_rows(*pages))
      return text("the rows of `", name, "` are not contiguous and aligned to 16 bytes");
  }
  return std::nullopt;
}

/// Gives the rings as many stages as fit, the most useful first. Decoding is bound by the bytes in flight.
void add_stages(PagedConfig& config) {
  const auto raise = [&](int& stages, int wanted) {
    const int before = stages;
    if (before > 0) stages = std::max(before, wanted);
    if (config.shared_bytes() > kMaxSharedBytes) stages = before;
  };
  constexpr int kMaxStages = 6;
  for (int stages = 2; stages <= kMaxStages; ++stages) {
    raise(config.code_stages, stages);
    if (config.widens() && stages > 2) continue;
    raise(config.key_stages, stages);
    raise(config.value_stages, stages);
    if (stages == 2 && !config.holds_query) raise(config.query_stages, stages);
  }
}

/// A second group pays only if some request has more rows than the first can take, which shapes can only
/// suggest: the mean request has, or there are more queries than speculation would add. It changes no bits.
int groups_for(const PagedAttention& call, int64_t rows) {
  constexpr int64_t kMaxGuesses = 256;
  const int64_t requests = call.page_table.sizes[0];
  return rows > kGroupRows * requests || call.q.sizes[0] > requests + kMaxGuesses ? 2 : 1;
}

PagedConfig config_of(const PagedAttention& call, const ForwardConfig& trained, int64_t rows) {
  PagedConfig config{.variant = trained.variant,
                     .groups = groups_for(call, rows),
                     .block_keys = trained.block_keys,
                     .holds_query = trained.holds_query,
                     .is_latent = is_latent(call),
                     .splits_keys = false,
                     .halves_rows = false,
                     .query_stages = 1,
                     .key_stages = 1,
                     .value_stages = 1,
                     .code_stages = call.k_pages.dtype == DType::Fp8 ? 1 : 0};
  // The group that widens FP8 takes the place of the second consumer.
  if (config.widens()) config.groups = 1;
  if (config.is_latent) {
    config.variant.head_size = kLatentHeadSize;
    config.variant.value_size = kLatentValueSize;
    config.groups = 2;
    config.value_stages = 0;
  }
  config.halves_rows = config.groups == 1 && rows <= kGroupRows / 2 * call.page_table.sizes[0];
  add_stages(config);
  return config;
}

/// Keys are divided only as far as that gives idle multiprocessors work.
int parts_of(const Launcher& launcher, const PagedAttention& call, const PagedConfig& config, int64_t rows) {
  constexpr int64_t kMaxParts = 64;
  if (call.exact) return 1;
  const int64_t requests = call.page_table.sizes[0];
  const int64_t tiles = call.query_starts ? std::max(requests, ceil_div(rows, config.tile_rows()))
                                          : requests * ceil_div(rows / requests, config.tile_rows());
  const int64_t capacity = call.page_table.sizes[1] * kPageTokens;
  const int64_t keys = std::min(capacity - 1, call.window_left.value_or(capacity)) + 1;
  const int64_t useful = std::min(ceil_div(keys, config.block_keys), kMaxParts);
  return static_cast<int>(
      std::clamp<int64_t>(launcher.sm_count() / (tiles * call.k_pages.sizes[1]), 1, useful));
}

Plan<PagedConfig> plan_of(const PagedConfig& config) {
  // Latent keys have two stages. A table that overlaps two blocks would hold both, and leave none to load.
  const Table table = config.is_latent ? tables::kSerialForward : tables::kForward;
  const std::string members =
      text("  static constexpr abi::attention::PagedConfig kConfig{", in_source(config.variant), ", ",
           config.groups, ", ", config.block_keys, ", ", config.holds_query, ", ", config.is_latent, ", ",
           config.splits_keys, ", ", config.halves_rows, ", ", config.query_stages, ", ", config.key_stages,
           ", ", config.value_stages, ", ", config.code_stages, "};\n", tables_in_source({table}));
  return {config, source_of("paged", "PagedParams", members, config.threads(), config.shared_bytes()),
          text(describe(config.variant, ""), ", ", config.tile_rows(), " rows x ", config.block_keys, " keys",
               config.widens() ? ", from FP8" : "", config.is_latent ? ", with the values in the keys" : "",
               config.splits_keys ? ", with the keys in parts" : "")};
}

}  // namespace

PagedPlan plan_paged(const Launcher& launcher, const PagedAttention& call) {
  detail::AttentionForwardParams training{detail::attention_of(call), {}, nullptr, nullptr};
  // No training kernel has MLA's head sizes, so it follows the widest.
  if (is_latent(call)) training.call.query.sizes[3] = training.call.value.sizes[3] = kMaxHeadSize;
  const PassMods mods(training);
  std::optional<std::string> reason = fallback_reason(launcher, training.call, mods);
  if (!reason) reason = fallback_reason_of_pages(call);
  if (reason) return {nullptr, std::move(*reason), 1};

  const int64_t rows = call.q.sizes[0] * (call.q.sizes[1] / call.k_pages.sizes[1]);
  PagedConfig config = config_of(call, forward_config(variant_of(training.call, mods)), rows);
  const int parts = parts_of(launcher, call, config, rows);
  config.splits_keys = parts > 1;
  static Memo<Plan<PagedConfig>> plans;
  std::string key = key_of(config.variant);
  add_to_key(key, config.groups, config.splits_keys, config.halves_rows, config.widens());
  return {&plans.get(key, [&] { return plan_of(config); }), "", parts};
}

}  // namespace stretto::cuda::attention
