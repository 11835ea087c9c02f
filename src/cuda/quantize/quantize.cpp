#include "backend/quantize.hpp"

#include <array>

#include "cuda/bindings.hpp"
#include "cuda/codegen.hpp"
#include "cuda/launcher.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {

using detail::QuantizeParams;

namespace {

constexpr int kVector = 8;
constexpr int64_t kBlocksPerSm = 32;

/// Caches a kernel's source for each combination of `choices`. `function` returns the name of the device
/// function to call.
template <class Function, class... Choices>
const KernelSource& source_for(const char* name, const char* header, const char* type,
                               const Function& function, Choices... choices) {
  static Memo<KernelSource> sources;
  std::string key;
  add_to_key(key, choices...);
  return sources.get(key,
                     [&] { return source_calling(name, header, type, function(), abi::kQuantizeThreads); });
}

/// Transposes the problem if that makes the source row-major. Selected rows cannot be transposed.
QuantizeParams by_rows(QuantizeParams params) {
  if (detail::row_pitch(params.from) || params.rows.sources || params.rows.count) return params;
  params.from = params.from.transposed();
  for (Matrix& to : params.to) to = to.transposed();
  return params;
}

/// Launches the tiled fast path if the parameters allow it, and returns whether it did.
bool quantize_tiles(Launcher& launcher, const QuantizeParams& params) {
  const Matrix& first = params.to.front();
  if (launcher.architecture() < kHopper || !is_half(params.from.dtype) || !aligned_pitch(params.from) ||
      (first.columns | params.stack.from_stride) % kVector != 0 || params.stack.count > kMaxGridY)
    return false;
  std::array<std::optional<abi::Fp8Operand>, 2> copies;
  for (const Matrix& to : params.to) {
    const bool is_columnwise = !detail::is_stored_by_rows(to);
    copies.at(is_columnwise ? 1 : 0) =
        detail::fp8_operand_of(is_columnwise ? to.transposed() : to, params.stack.to_stride);
    if (!copies.at(is_columnwise ? 1 : 0)) return false;
  }

  const bool square_blocks = first.scales.rows.block == first.scales.columns.block;
  const auto function = [&] {
    return text("QuantizeTilesKernel<", name_in_source(params.from.dtype), ", ", name_in_source(first.dtype),
                ", ", square_blocks, ", ", copies[0].has_value(), ", ", copies[1].has_value(), ">::run");
  };
  const KernelSource& source =
      source_for("quantize_tiles", "quantize/quantize_tiles", "TileQuantization", function, params.from.dtype,
                 first.dtype, square_blocks, copies[0].has_value(), copies[1].has_value());
  launcher.launch(source, "a block for each tile",
                  {ceil_div(first.rows, abi::kQuantizeTile) * ceil_div(first.columns, abi::kQuantizeTile),
                   params.stack.count},
                  abi::TileQuantization{
                      detail::strided(params.from, params.stack.from_stride), detail::choice_of(params.rows),
                      static_cast<int>(first.rows), static_cast<int>(first.columns),
                      copies[0].value_or(abi::Fp8Operand{}), copies[1].value_or(abi::Fp8Operand{})});
  return true;
}

bool is_in_vectors(const abi::Dequantization& params) {
  const auto is_aligned = [](const abi::Strided& matrices) {
    return matrices.column_stride == 1 && reinterpret_cast<uintptr_t>(matrices.data) % kAlignmentBytes == 0 &&
           (matrices.row_stride | matrices.matrix_stride) % kVector == 0;
  };
  return is_aligned(params.codes) && is_aligned(params.values) &&
         (params.columns | params.first_column | params.block_columns) % kVector == 0;
}

int64_t blocks_for(const Launcher& launcher, int64_t threads) {
  return std::min(ceil_div(threads, abi::kQuantizeThreads), kBlocksPerSm * launcher.sm_count());
}

}  // namespace

void launch(Launcher& launcher, const QuantizeParams& params) {
  if (quantize_tiles(launcher, by_rows(params))) return;
  const auto function = [&] { return text("quantize<", name_in_source(params.from.dtype), ">"); };
  const KernelSource& source =
      source_for("quantize", "quantize/quantize", "Quantization", function, params.from.dtype);
  for (const Matrix& to : params.to) {
    const int64_t blocks = params.stack.count * ceil_div(to.rows, to.scales.rows.block) *
                           ceil_div(to.columns, to.scales.columns.block);
    launcher.launch(source, "a warp for each block", {blocks_for(launcher, blocks * abi::kWarpLanes)},
                    detail::quantization_of(params, to));
  }
}

void launch(Launcher& launcher, const detail::ScaleSearchParams& params) {
  static Memo<KernelSource> sources;
  abi::ScaleSearch search = detail::search_of(params);
  // A warp's threads have adjacent rows, so they then read adjacent errors.
  search.errors.row_stride = 1;
  search.errors.column_stride = search.rows;
  const bool has_factor = params.factor.has_value();
  std::string key;
  add_to_key(key, search.values.dtype, has_factor);
  const KernelSource& source = sources.get(key, [&] {
    return source_calling("search_scales", "quantize/search", "ScaleSearch",
                          text("search_scales<", name_in_source(search.values.dtype), ", ", has_factor, ">"),
                          abi::kSearchThreads);
  });
  launcher.launch(source, "a thread for each row",
                  {ceil_div(int64_t{search.matrices} * search.rows, abi::kSearchThreads)}, search);
}

void launch(Launcher& launcher, const detail::DequantizeParams& params) {
  const abi::Dequantization dequantization = detail::dequantization_of(params);
  const int vector = is_in_vectors(dequantization) ? kVector : 1;
  const auto function = [&] {
    return text("dequantize<", name_in_source(params.to.dtype), ", ", name_in_source(params.from.dtype), ", ",
                vector, ">");
  };
  launcher.launch(source_for("dequantize", "quantize/quantize", "Dequantization", function, params.to.dtype,
                             params.from.dtype, vector),
                  "a thread for each vector of a row",
                  {blocks_for(launcher, params.stack.count * params.to.rows * params.to.columns / vector)},
                  dequantization);
}

}  // namespace stretto::cuda
