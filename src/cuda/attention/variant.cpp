#include "cuda/attention/variant.hpp"

#include <algorithm>

#include "cuda/attention/mod_source.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda::attention {

Variant variant_of(const Attention& call, const PassMods& mods) {
  const auto head = static_cast<int>(round_up(call.query.sizes[3], kPanelColumns));
  const auto value = static_cast<int>(round_up(call.value.sizes[3], kPanelColumns));
  const int size = std::max(head, value);
  return {call.query.dtype,
          size,
          head == 192 && value <= 128 ? 128 : size,
          call.softcap.has_value(),
          call.dropout_p > 0,
          mods.score() != nullptr,
          call.mask_mod.has_value(),
          mods.stores_maxima()};
}

std::string key_of(const Variant& variant) {
  std::string key;
  add_to_key(key, variant.dtype, variant.head_size, variant.value_size, variant.has_softcap,
             variant.has_dropout, variant.has_score_mod, variant.has_mask_mod, variant.stores_maxima);
  return key;
}

std::string in_source(const Variant& variant) {
  return text("{", name_in_source(variant.dtype), ", ", variant.head_size, ", ", variant.value_size, ", ",
              variant.has_softcap, ", ", variant.has_dropout, ", ", variant.has_score_mod, ", ",
              variant.has_mask_mod, ", ", variant.stores_maxima, "}");
}

std::string describe(const Variant& variant, const std::string& schedule) {
  return text(variant.dtype, " heads of ", variant.head_size, "/", variant.value_size,
              variant.has_softcap ? ", soft cap" : "", variant.has_dropout ? ", dropout" : "",
              variant.has_score_mod ? ", score_mod" : "", variant.has_mask_mod ? ", mask_mod" : "",
              schedule.empty() ? "" : text(", ", schedule, " schedule"));
}

KernelSource source_of(const char* name, const std::string& params_type, const std::string& members,
                       int threads, int shared_bytes, int cluster, const detail::ModPlan* mod) {
  const bool is_persistent = shared_bytes > 0;
  return {
      .name = text("stretto_attention_", name),
      .text = text("#include <kernels/attention/", name, ".cuh>\n\nusing namespace stretto;\n",
                   "using namespace stretto::device;\nusing namespace stretto::device::attention;\n\n",
                   mod != nullptr ? mod_struct("UserMod", *mod, Math::Fast) + '\n' : "", "struct Pass {\n",
                   members, "};\n\n", "extern \"C\" __global__ void __launch_bounds__(", threads,
                   is_persistent ? ", 1" : "", ") stretto_attention_", name, "(const __grid_constant__ ",
                   params_type, " params) {\n  ", name, "<Pass>(params);\n}\n"),
      .threads = threads,
      .shared_bytes = shared_bytes,
      .cluster = cluster > 1 ? cluster : 0,
      .kind = is_persistent ? "attention" : "map"};
}

}  // namespace stretto::cuda::attention
