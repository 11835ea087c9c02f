// The references for kernels/quantize/.
#include "backend/quantize.hpp"

#include <algorithm>

#include "cpu/elements.hpp"

namespace stretto::cpu {

void launch(Host /*host*/, const detail::QuantizeParams& params) {
  for (const Matrix& to : params.to) {
    const abi::Quantization quantization = detail::quantization_of(params, to);
    for (int64_t block = 0; block < quantization.blocks(); ++block) {
      const abi::Coordinates corner = quantization.corner_of(block);
      quantization.write<SingleElements>(corner, quantization.largest_in<SingleElements>(corner, 0, 1), 0, 1);
    }
  }
}

void launch(Host /*host*/, const detail::ScaleSearchParams& params) {
  constexpr int kLanes = abi::ScaleSearch::kCandidates;
  constexpr int kBand = 32;  // So many rows use a block's columns of the factor while those are in the cache.
  const abi::ScaleSearch search = detail::search_of(params);
  const int64_t rows = int64_t{search.matrices} * search.rows;
  for (int64_t first = 0; first < rows; first += kBand) {
    for (int column = search.last_block(); column >= 0; column -= abi::kNvFp4Block) {
      for (int64_t row = first; row < std::min(first + kBand, rows); ++row) {
        const abi::Coordinates corner{static_cast<int>(row / search.rows),
                                      static_cast<int>(row % search.rows), column};
        search.factor != nullptr ? search.quantize<SingleElements, true, kLanes>(corner)
                                 : search.quantize<SingleElements, false, kLanes>(corner);
      }
    }
  }
}

void launch(Host /*host*/, const detail::DequantizeParams& params) {
  const abi::Dequantization dequantization = detail::dequantization_of(params);
  for (int matrix = 0; matrix < dequantization.matrices; ++matrix) {
    for (int row = 0; row < dequantization.rows; ++row) {
      for (int column = 0; column < dequantization.columns; ++column)
        dequantization.dequantize<SingleElements>({matrix, row, column});
    }
  }
}

}  // namespace stretto::cpu
