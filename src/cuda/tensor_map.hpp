// Encodes tensor maps, which describe a matrix or a tensor to TMA.
#pragma once

#include <optional>
#include <span>

#include "kernels/sm90/abi.hpp"
#include "kernels/sm90/sequence_map.hpp"
#include "stretto/matrix.hpp"
#include "stretto/tensor.hpp"

namespace stretto::cuda {

/// A third axis of matrices of one shape. `stride` is the elements from one to the next.
struct Stacked {
  int64_t count;
  int64_t stride;
};

/// If a row of the box is 32, 64 or 128 bytes, it gets the swizzle of that span. Reads outside the matrix
/// give zeros, and writes there are dropped.
abi::TensorMap tensor_map(const Matrix& matrix, int box_rows, int box_columns,
                          std::optional<Stacked> stack = std::nullopt);

struct MapAxis {
  int64_t size;
  int64_t pitch;  // In bytes.
  int box = 1;
};

/// The same for any axes. `outer` has those after that of the columns, and `box_rows` is the box of the
/// first.
abi::TensorMap tensor_map(void* data, DType dtype, int64_t columns, std::span<const MapAxis> outer,
                          int box_rows, int box_columns);

/// The bytes from one row to the next must be fewer than this in `sequence_map`.
constexpr int64_t kMaxSequencePitch = (int64_t{1} << 62) / (abi::kPackedRows / 4);

/// For boxes of `box_rows` x 128 bytes of a tensor with the axes batch, head, row and column.
abi::TensorMap heads_map(const Tensor& tensor, int box_rows);

/// Like `heads_map`, with the axes that kernels/sm90/sequence_map.hpp describes.
abi::TensorMap sequence_map(const Tensor& tensor, int box_rows, bool is_packed);

}  // namespace stretto::cuda
