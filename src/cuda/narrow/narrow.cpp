#include "cuda/narrow/narrow.hpp"

#include <algorithm>
#include <array>

#include "cuda/bindings.hpp"
#include "cuda/gemm/formats.hpp"
#include "cuda/tensor_map.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"

namespace stretto::cuda::narrow {

using abi::narrow::Config;
using abi::narrow::kOctet;
using detail::KernelCall;

namespace {

// abi::narrow::Term describes the axes of these two maps.

abi::TensorMap map_of_tokens(const Matrix& a, const Config& config, int depth) {
  const int k = config.block_k();
  const std::array outer = {MapAxis{a.rows, aligned_pitch(a).value()},
                            MapAxis{depth > 1 ? a.columns / k : 1, abi::kSwizzleBytes, depth}};
  return tensor_map(a.data, a.dtype, depth > 1 ? k : a.columns, outer, config.rows, k);
}

abi::TensorMap map_of_weights(const Matrix& b, const Config& config, int depth) {
  const int k = config.block_k();
  const int64_t pitch = aligned_pitch(b).value();
  const std::array flat = {MapAxis{b.rows, pitch}, MapAxis{1, pitch}, MapAxis{1, pitch}};
  if (depth == 1) return tensor_map(b.data, b.dtype, b.columns, flat, config.box, k);
  const std::array deep = {MapAxis{kOctet, pitch}, MapAxis{b.columns / k, abi::kSwizzleBytes, depth},
                           MapAxis{b.rows / kOctet, kOctet * pitch, config.box / kOctet}};
  return tensor_map(b.data, b.dtype, k, deep, kOctet, k);
}

bool has_settled_weights(const Product& product, const detail::Decoding& decoding) {
  return std::ranges::all_of(product.terms, [&](const Term& term) {
    return std::ranges::all_of(term.b, [&](const Matrix& b) { return decoding.is_settled(b.data); });
  });
}

}  // namespace

const Plan* plan_for(const Launcher& launcher, const KernelCall& call, const abi::GemmConfig& trained) {
  if (detail::decoding_of(launcher.context()) == nullptr || !can_run(call, trained)) return nullptr;
  static Memo<std::optional<Plan>> plans;
  const bool is_exact = detail::is_exact(launcher.context());
  std::string key = key_of(call);
  add_to_key(key, call.rows, trained.dtype, trained.tile_width, launcher.sm_count(), is_exact);
  for (const Term& term : call.product->terms) {
    add_to_key(key, term.a.columns, term.b.size());
    for (const Matrix& b : term.b) add_to_key(key, b.rows);
  }
  const std::optional<Plan>& found =
      plans.get(key, [&] { return plan(call, trained, launcher.sm_count(), is_exact); });
  return found ? &*found : nullptr;
}

void run(Launcher& launcher, const KernelCall& call, const Plan& plan,
         const std::vector<detail::Buffer>& partials) {
  const Kernel* kernel = launcher.load(plan.source, plan.description);
  if (kernel == nullptr) return;
  abi::narrow::Shape shape = plan.shape;
  shape.has_settled_weights = has_settled_weights(*call.product, *detail::decoding_of(launcher.context()));
  std::vector<abi::TensorMap> maps;
  for (int index = 0; index < plan.config.terms; ++index) {
    const Term& term = call.product->terms[index];
    const int depth = shape.terms[index].depth;
    maps.push_back(map_of_tokens(term.a, plan.config, depth));
    for (const Matrix& b : term.b) maps.push_back(map_of_weights(b, plan.config, depth));
  }
  std::vector<abi::Binding> bindings = bindings_of(call, partials);
  std::vector<abi::Fp8Operand> scales = fp8_operands_of(call);
  std::array<void*, 4> arguments = {maps.data(), bindings.data(), &shape, scales.data()};
  kernel->launch(launcher.stream(), {plan.blocks}, arguments);
}

}  // namespace stretto::cuda::narrow
