// The gated norm of one head, with the gate after the norm. Part of a warp takes each row.
#pragma once

#include "kernels/common/launch.cuh"
#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/gated_norm_abi.hpp"

namespace stretto::device::recurrent {

using namespace abi::recurrent;

template <GatedNormConfig kConfig>
class HeadNorm {
 public:
  static STRETTO_DEVICE void run(const GatedNormParams& params) {
    wait_for_earlier_kernels();
    HeadNorm norm(params);
    for (abi::Index first = abi::Index{blockIdx.x} * kConfig.rows_of_block(); first < params.rows;
         first += abi::Index{gridDim.x} * kConfig.rows_of_block())
      norm.take_rows(first + threadIdx.x / kConfig.lanes);
    if constexpr (kConfig.is_backward) norm.store_weight_sums();
  }

 private:
  static constexpr int kRowsApart = kNormThreads / kConfig.lanes;
  using Columns = float[kNormColumns];

  STRETTO_DEVICE explicit HeadNorm(const GatedNormParams& params)
      : params_(params), column_(static_cast<int>(threadIdx.x % kConfig.lanes) * kNormColumns) {
#pragma unroll
    for (int i = 0; i < kNormColumns; ++i)
      weights_[i] =
          PendingElement(params.weight, params.weight.offset(column_ + i, 0, 0), column_ < params.columns)
              .value();
  }

  STRETTO_DEVICE bool exists(abi::Index row) const { return row < params_.rows && column_ < params_.columns; }
  STRETTO_DEVICE uint4* address(const NormRows& rows, abi::Index row) const {
    return reinterpret_cast<uint4*>(static_cast<char*>(rows.data) +
                                    (row * rows.stride + column_) * size_of(kConfig.dtype));
  }
  static STRETTO_DEVICE float entry(const uint4& words, int i) {
    const float2 pair = unpack<kConfig.dtype>((&words.x)[i / 2]);
    return i % 2 == 0 ? pair.x : pair.y;
  }
  STRETTO_DEVICE void store(const NormRows& rows, abi::Index row, const Columns& values) const {
    const auto word = [&](int i) { return pack<kConfig.dtype>(values[2 * i], values[2 * i + 1]); };
    store_if(exists(row) && rows.data != nullptr, address(rows, row), {word(0), word(1), word(2), word(3)});
  }
  STRETTO_DEVICE float mean_over_row(float own) const {
    return combine_lanes<Combine::Sum, 1, kConfig.lanes>(own) *
           FastMath::reciprocal(static_cast<float>(params_.columns));
  }

  STRETTO_DEVICE void take_rows(abi::Index first) {
    uint4 x[kConfig.rows_at_once()];
    uint4 z[kConfig.rows_at_once()];
    uint4 upstream[kConfig.rows_at_once()] = {};
#pragma unroll
    for (int i = 0; i < kConfig.rows_at_once(); ++i) {
      const abi::Index row = first + i * kRowsApart;
      x[i] = load_if(exists(row), address(params_.x, row));
      z[i] = load_if(exists(row), address(params_.z, row));
      if constexpr (kConfig.is_backward) upstream[i] = load_if(exists(row), address(params_.y, row));
    }
#pragma unroll
    for (int i = 0; i < kConfig.rows_at_once(); ++i)
      take_row(first + i * kRowsApart, x[i], z[i], upstream[i]);
  }

  STRETTO_DEVICE void take_row(abi::Index row, const uint4& x, const uint4& z, const uint4& upstream) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kNormColumns; ++i) squares = fmaf(entry(x, i), entry(x, i), squares);
    const float mean_square = mean_over_row(squares);
    // Without an eps, a row past the end would add a NaN to the sums.
    const float scale = row < params_.rows ? rsqrtf(mean_square + params_.eps) : 0.0F;
    Columns results;
    Columns grad_z;
    float along = 0;
#pragma unroll
    for (int i = 0; i < kNormColumns; ++i) {
      const float unit = entry(x, i) * scale;
      const float open = FastMath::sigmoid(entry(z, i));
      const float gate = kConfig.is_silu ? entry(z, i) * open : open;
      if constexpr (kConfig.is_backward) {
        const float weighed = entry(upstream, i) * weights_[i];
        grad_z[i] = weighed * unit * fmaf(gate, 1 - open, kConfig.is_silu ? open : 0.0F);
        weight_sums_[i] = fmaf(entry(upstream, i) * gate, unit, weight_sums_[i]);
        results[i] = weighed * gate;
        along = fmaf(results[i], unit, along);
      } else {
        results[i] = unit * weights_[i] * gate;
      }
    }
    if constexpr (kConfig.is_backward) {
      along = mean_over_row(along);
#pragma unroll
      for (int i = 0; i < kNormColumns; ++i) results[i] = (results[i] - entry(x, i) * scale * along) * scale;
      store(params_.grad_z, row, grad_z);
    }
    store(kConfig.is_backward ? params_.grad_x : params_.y, row, results);
  }

  STRETTO_DEVICE void store_weight_sums() const {
    __shared__ float sums[kRowsApart][kConfig.lanes * kNormColumns];
#pragma unroll
    for (int i = 0; i < kNormColumns; ++i) sums[threadIdx.x / kConfig.lanes][column_ + i] = weight_sums_[i];
    __syncthreads();
    if (threadIdx.x >= params_.columns) return;
    float total = 0;
    for (const auto& row : sums) total += row[threadIdx.x];
    params_.weight_sums[abi::Index{blockIdx.x} * params_.columns + threadIdx.x] = total;
  }

  const GatedNormParams& params_;
  int column_;
  Columns weights_;
  Columns weight_sums_ = {};
};

}  // namespace stretto::device::recurrent
