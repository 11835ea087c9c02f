// What the host and the kernel of gated_norm.cuh share.
#pragma once

#include "kernels/recurrent/sequences.hpp"

namespace stretto::abi::recurrent {

/// The columns that a thread takes.
constexpr int kNormColumns = 8;
constexpr int kNormThreads = 256;

struct GatedNormConfig {
  DType dtype;
  int lanes;  // Of a row. It is a power of two, and at most a warp's.
  bool is_silu;
  bool is_backward;

  [[nodiscard]] constexpr int rows_at_once() const { return is_backward ? 2 : 4; }
  [[nodiscard]] constexpr int rows_of_block() const { return kNormThreads / lanes * rows_at_once(); }
};

/// Rows of 16-bit values that are contiguous and aligned to 16 bytes. An absent result has no data.
struct NormRows {
  void* data;
  Index stride;
};

struct GatedNormParams {
  Index rows;
  int columns;
  float eps;
  View weight;
  NormRows x;
  NormRows z;
  NormRows y;  // In the backward pass, its gradient.
  NormRows grad_x;
  NormRows grad_z;
  float* weight_sums;  // [block, column]
};

}  // namespace stretto::abi::recurrent
