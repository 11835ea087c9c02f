#include "cuda/attention/plan.hpp"

#include <algorithm>

#include "cuda/attention/mod_source.hpp"
#include "cuda/attention/variant.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda::attention {
namespace {

// The overloads below would hide these.
using attention::in_source;
using attention::key_of;

/// With a larger cap, scores could be huge, which the capped kernels do not allow for.
constexpr double kMaxSoftcap = 700;
static_assert(kMaxSoftcap * kLog2E < kHugeExponent);

std::string key_of(const Variant& variant, const PassMods& mods, const std::string& schedule) {
  return key_of(variant) + schedule + '\0' + (mods.score() != nullptr ? mods.score()->key() : "");
}

std::string in_source(const ForwardConfig& config) {
  return text("ForwardConfig kConfig{", in_source(config.variant), ", ", config.groups, ", ",
              config.block_keys, ", ", config.query_stages, ", ", config.key_stages, ", ",
              config.value_stages, ", ", config.holds_query, ", ", config.cluster, "}");
}

std::string in_source(const BackwardConfig& config) {
  return text("BackwardConfig kConfig{", in_source(config.variant), ", ", config.block_queries, ", ",
              config.block_keys, ", ", config.query_stages, ", ", config.gradient_stages, ", ",
              config.held_columns, "}");
}

/// The name of the tables that a benchmark or a test asks for. It is empty for the default.
std::string schedule_name(const Launcher& launcher) {
  const detail::Diagnostics* diagnostics = launcher.context().diagnostics;
  return diagnostics != nullptr ? diagnostics->attention_schedule : "";
}

template <class Config>
std::string members_of(const Config& config) {
  return text("  static constexpr abi::attention::", in_source(config), ";\n");
}

template <class Config>
std::string members_of(const Config& config, const PassMods& mods, const std::string& schedule) {
  const detail::ModPlan* mod = mods.score();
  const ScoreCost cost = score_cost_of(config.variant, mod != nullptr ? std::max(cost_of(*mod), 1) : 0);
  return text(members_of(config), tables_in_source(tables_for(config, cost, schedule)),
              "  using ScoreMod = ", mod != nullptr ? "UserMod" : "NoScoreMod", ";\n");
}

std::string params_type(const char* plain, const PassMods& mods) {
  return mods.exist() ? text("WithMods<", plain, '>') : plain;
}

// These two print kernels/attention/layouts.hpp in CuTe's notation. A test has the compiler compare them.
std::string tile_layout(int rows, int columns) {
  return text("Sw<3,3,3> o (", rows, ",(64,", columns / kPanelColumns, ")):(64,(1,", rows * kPanelColumns,
              "))");
}
std::string accumulator_layout(int columns) {
  return text("((4,8,4),(2,2,", columns / 8, ")):((128,1,16),(64,8,512))");
}

/// The lanes of one section, between one and all of them.
int clamped(int64_t lanes, const Problem& problem) {
  return static_cast<int>(std::clamp<int64_t>(lanes, 1, int64_t{problem.batch} * problem.kv_heads));
}

}  // namespace

std::optional<std::string> fallback_reason(const Launcher& launcher, const Attention& call,
                                           const PassMods& mods) {
  if (launcher.context().force_general_path) return "the general path is forced";
  if (launcher.architecture() != kHopper)
    return text("the GPU is sm_", launcher.architecture(), ", not Hopper");
  if (!is_half(call.query.dtype)) return text("the dtype is ", call.query.dtype, ", not bfloat16 or float16");
  for (const int64_t size : {call.query.sizes[3], call.value.sizes[3]}) {
    if (size % 8 != 0 || size > kMaxHeadSize)
      return text("the head size ", size, " is not a multiple of 8 up to ", kMaxHeadSize);
  }
  if (call.attn_mask)
    return "there is an `attn_mask`; use `is_causal`, `window` or `cu_seqlens` if they can express it";
  if (static_cast<float>(call.scale.value_or(1)) <= 0) return "`scale` is not positive";
  if (call.softcap > kMaxSoftcap) return text("`softcap` is above ", kMaxSoftcap);
  if (const int cost = mods.score() != nullptr ? cost_of(*mods.score()) : 0; cost > kMaxInlinedCost)
    return text("`score_mod` takes ", cost, " operations for each score, which is more than ",
                kMaxInlinedCost);
  if (call.query.elements() == 0 || call.key.elements() == 0) return "there are no queries or no keys";
  return std::nullopt;
}

ForwardConfig forward_config(const Variant& variant) {
  // At 64 the exponentials take as long as the products, so a third group keeps both units busy.
  if (variant.head_size == 64) return {variant, 3, 128, 2, 3, 3, false, 1};
  if (variant.head_size == 128) return {variant, 2, 128, 1, 3, 2, true, 2};
  // The blocks of a cluster divide a tile's panels among them, which takes an even number.
  const int cluster = variant.head_size == 256 ? 2 : 1;
  const int block_keys = variant.value_size == 128 ? 128 : (variant.value_size == 192 ? 96 : 64);
  return {variant, 2, block_keys, 1, 2, 2, false, cluster};
}

BackwardConfig backward_config(const Variant& variant) {
  if (variant.head_size == 64) return {variant, 128, 128, 3, 2, 0};
  // A soft cap, dropout or a `score_mod` leaves no registers for V.
  const bool is_plain = !variant.has_softcap && !variant.has_dropout && !variant.has_score_mod;
  if (variant.head_size == 128) return {variant, 64, 128, 3, 3, is_plain ? 64 : 0};
  return {variant, 64, 64, variant.value_size == 128 ? 3 : 2, variant.head_size == 192 ? 2 : 1, 0};
}

ScoreCost score_cost_of(const Variant& variant, int mod_operations) {
  // A soft cap is a product and a tanh. Dropout hashes each score's position.
  constexpr int kSoftcapOperations = 2;
  constexpr int kDropoutOperations = 12;
  return score_cost(mod_operations + (variant.has_softcap ? kSoftcapOperations : 0) +
                    (variant.has_dropout ? kDropoutOperations : 0));
}

const Plan<ForwardConfig>& plan_forward(const Launcher& launcher, const Attention& call,
                                        const PassMods& mods) {
  static Memo<Plan<ForwardConfig>> plans;
  const Variant variant = variant_of(call, mods);
  const std::string schedule = schedule_name(launcher);
  return plans.get(key_of(variant, mods, schedule), [&]() -> Plan<ForwardConfig> {
    const ForwardConfig config = forward_config(variant);
    return {config,
            source_of("forward", params_type("ForwardParams", mods), members_of(config, mods, schedule),
                      config.threads(), config.shared_bytes(), config.cluster, mods.score()),
            text(describe(variant, schedule), ", ", config.groups * kGroupRows, " queries x ",
                 config.block_keys, " keys", config.cluster > 1 ? ", in pairs of blocks" : "", "; Q tile ",
                 tile_layout(kGroupRows, variant.head_size), "; K tile ",
                 tile_layout(config.block_keys, variant.head_size), "; V tile ",
                 tile_layout(config.block_keys, variant.value_size), "; S fragment ",
                 accumulator_layout(config.block_keys))};
  });
}

const Plan<BackwardConfig>& plan_backward(const Launcher& launcher, const Attention& call,
                                          const PassMods& mods) {
  static Memo<Plan<BackwardConfig>> plans;
  const Variant variant = variant_of(call, mods);
  const std::string schedule = schedule_name(launcher);
  return plans.get(key_of(variant, mods, schedule), [&]() -> Plan<BackwardConfig> {
    const BackwardConfig config = backward_config(variant);
    return {config,
            source_of("backward", params_type("BackwardParams", mods), members_of(config, mods, schedule),
                      BackwardConfig::threads(), config.shared_bytes(), 1, mods.score()),
            text(describe(variant, schedule), ", ", config.block_queries, " queries x ", config.block_keys,
                 " keys; Q tile ", tile_layout(config.block_queries, variant.head_size), "; K tile ",
                 tile_layout(config.block_keys, variant.head_size), "; dS tile ",
                 tile_layout(config.block_keys, config.block_queries), "; S fragment ",
                 accumulator_layout(config.block_queries))};
  });
}

const KernelSource& prepare_source(const Plan<BackwardConfig>& plan) {
  static Memo<KernelSource> sources;
  return sources.get(key_of(plan.config.variant), [&] {
    return source_of("backward_prepare", "PrepareParams", members_of(plan.config), kPrepareThreads, 0);
  });
}

int kv_parts(const Problem& problem, const BackwardConfig& config) {
  // Under a causal mask the longest item is twice the mean, so with far fewer than two for each SM it would
  // end alone.
  const int64_t items = int64_t{problem.batch} * problem.kv_heads * ceil_div(problem.keys, config.block_keys);
  int parts = 1;
  while (parts < problem.group && (problem.group % parts != 0 || items * parts < 3 * kDefaultSmCount / 2))
    ++parts;
  return parts;
}

Sections forward_sections(const Problem& problem) {
  constexpr int64_t kSectionBytes = 8 << 20;  // Of keys and values.
  const int64_t lane_bytes = int64_t{2} * problem.keys * (problem.head_size + problem.value_size);
  const int lanes = clamped(kSectionBytes / lane_bytes, problem);
  return {lanes, lanes};
}

Sections backward_sections(const Problem& problem, const BackwardConfig& config) {
  // A key block should start a few steps after the one below it, or it will wait for its turn at each piece
  // of dQ. Any later, and what that one read and wrote has left L2. Interleaving lanes sets this distance.
  constexpr int64_t kStepsApart = 3;
  const Sequence sequence = problem.member(0);
  // The sequences of a pack are interleaved too, so together they count as one. Going by head sets the
  // distance by itself.
  const int within_band = sequence.queries_of(problem.keys / 2, 1).size();
  // The host does not know what a `mask_mod` hides. Too few lanes cost far more than too many.
  const int queries = config.variant.has_mask_mod ? within_band / 3 : within_band;
  const int64_t steps = (int64_t{queries} / config.block_queries + 1) * problem.group;
  const int64_t wanted = config.goes_by_head(sequence) ? 0 : kStepsApart * kDefaultSmCount / steps;
  const int lanes = clamped(std::max<int64_t>(wanted, 2), problem);
  // The last section's longest items must start early enough for the short ones to fill the card beside them.
  // In a pack, their lengths differ more.
  const int items = abi::ceil_div(problem.keys, config.block_keys);
  const int waves = problem.table_size > 0 ? 4 : 2;
  return {lanes, std::max(lanes, waves * kDefaultSmCount / items)};
}

}  // namespace stretto::cuda::attention
