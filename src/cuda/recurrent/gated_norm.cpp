// Launches the tuned kernel for the gated norm of one head, which runs on any card.
#include <bit>

#include "backend/recurrent.hpp"
#include "cuda/codegen.hpp"
#include "cuda/recurrent/plan.hpp"
#include "kernels/recurrent/gated_norm_abi.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

bool takes(const Launcher& launcher, const detail::HeadNormParams& params) {
  constexpr int kAlignment = 16;
  constexpr int kMinColumns = 32;
  const GatedNorm& call = params.call;
  const auto has_vectors = [&](const std::optional<Matrix>& matrix) {
    return !matrix || (matrix->dtype == call.x.dtype && matrix->column_stride == 1 &&
                       matrix->row_stride % kNormColumns == 0 &&
                       reinterpret_cast<uintptr_t>(matrix->data) % kAlignment == 0);
  };
  const int64_t columns = call.x.columns;
  const std::optional<Matrix>& grad_weight = params.gradients.weight;
  return !launcher.context().force_general_path && is_half(call.x.dtype) && call.norm_before_gate &&
         call.x.rows > 0 && call.group_size.value_or(columns) == columns && columns % kNormColumns == 0 &&
         columns >= kMinColumns && columns <= int64_t{abi::kWarpLanes} * kNormColumns &&
         is_floating(call.weight.dtype) && (!grad_weight || is_floating(grad_weight->dtype)) &&
         std::ranges::all_of(
             std::initializer_list<std::optional<Matrix>>{call.x, call.z, params.y, params.gradients.x,
                                                          params.gradients.z},
             has_vectors);
}

const KernelSource& source_for(const GatedNormConfig& config) {
  static Memo<KernelSource> sources;
  std::string key;
  add_to_key(key, config.dtype, config.lanes, config.is_silu, config.is_backward);
  return sources.get(key, [&] {
    constexpr int kResident = 3;
    return recurrent::source_of(config.is_backward ? "gated_norm_backward" : "gated_norm", "gated_norm",
                                "GatedNormParams",
                                text("HeadNorm<GatedNormConfig{stretto::", name_in_source(config.dtype), ", ",
                                     config.lanes, ", ", config.is_silu, ", ", config.is_backward, "}>::run"),
                                kNormThreads, kResident, 0);
  });
}

NormRows rows_of(const std::optional<Matrix>& matrix) {
  return matrix ? NormRows{matrix->data, matrix->row_stride} : NormRows{};
}

abi::View view_of_row(const Matrix& row) { return {row.data, row.column_stride, 0, 0, 0, row.dtype}; }

}  // namespace

bool launch(Launcher& launcher, const detail::HeadNormParams& params) {
  if (!takes(launcher, params)) return false;
  const GatedNorm& call = params.call;
  const auto columns = static_cast<int>(call.x.columns);
  const GatedNormConfig config{call.x.dtype,
                               static_cast<int>(std::bit_ceil(static_cast<unsigned>(columns / kNormColumns))),
                               call.gate == Gate::Silu, params.is_backward};
  // The count changes the rounding of the weight's gradient, so it does not depend on the card.
  constexpr int64_t kMaxBlocks = int64_t{6} * kDefaultSmCount;
  const int64_t blocks = std::min(ceil_div(call.x.rows, config.rows_of_block()),
                                  params.is_backward ? kMaxBlocks : 16 * kMaxBlocks);
  const detail::Buffer sums =
      params.is_backward ? launcher.allocate(DType::Float32, blocks * columns, 1) : detail::Buffer{};
  launcher.launch(
      source_for(config), text(config.lanes, " threads a row"), {blocks},
      GatedNormParams{call.x.rows, columns, static_cast<float>(call.eps), view_of_row(call.weight),
                      rows_of(call.x), rows_of(call.z), rows_of(params.y), rows_of(params.gradients.x),
                      rows_of(params.gradients.z), static_cast<float*>(sums.data)});
  if (const std::optional<Matrix>& weight = params.gradients.weight) {
    const GradBias work{static_cast<const float*>(sums.data), blocks, columns, 1, 1, view_of_row(*weight)};
    launch(launcher, detail::RecurrentWorkParams{work, columns});
  }
  return true;
}

}  // namespace stretto::cuda
