// The device implementation of each elementwise operation in src/program/ops.hpp, under the same name, and
// helpers for reductions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/common/abi.hpp"

#define STRETTO_DEVICE __device__ __forceinline__

namespace stretto::device {

struct PreciseMath {
  static STRETTO_DEVICE float neg(float x) { return -x; }
  static STRETTO_DEVICE float abs(float x) { return fabsf(x); }
  static STRETTO_DEVICE float exp(float x) { return expf(x); }
  static STRETTO_DEVICE float exp2(float x) { return exp2f(x); }
  static STRETTO_DEVICE float expm1(float x) { return expm1f(x); }
  static STRETTO_DEVICE float log(float x) { return logf(x); }
  static STRETTO_DEVICE float log2(float x) { return log2f(x); }
  static STRETTO_DEVICE float log1p(float x) { return log1pf(x); }
  static STRETTO_DEVICE float sqrt(float x) { return sqrtf(x); }
  static STRETTO_DEVICE float rsqrt(float x) { return rsqrtf(x); }
  static STRETTO_DEVICE float reciprocal(float x) { return 1.0F / x; }
  static STRETTO_DEVICE float tanh(float x) { return tanhf(x); }
  static STRETTO_DEVICE float erf(float x) { return erff(x); }
  static STRETTO_DEVICE float sin(float x) { return sinf(x); }
  static STRETTO_DEVICE float cos(float x) { return cosf(x); }
  static STRETTO_DEVICE float sigmoid(float x) { return 1.0F / (1.0F + expf(-x)); }
  static STRETTO_DEVICE float relu(float x) { return maximum(x, 0.0F); }
  /// Converting a pair is faster than converting one value, and the pair's upper half is already laid out as
  /// an fp32.
  static STRETTO_DEVICE float round_bfloat16(float x) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(0.0F, x);
    return reinterpret_cast<const float&>(pair);
  }
  static STRETTO_DEVICE float round_float16(float x) { return __half2float(__float2half_rn(x)); }
  static STRETTO_DEVICE float floor(float x) { return floorf(x); }
  static STRETTO_DEVICE float round(float x) { return rintf(x); }
  static STRETTO_DEVICE float detach(float x) { return x; }

  static STRETTO_DEVICE float first_bfloat16(float word) {
    return __uint_as_float(__float_as_uint(word) << 16);
  }
  static STRETTO_DEVICE float second_bfloat16(float word) {
    return __uint_as_float(__float_as_uint(word) & 0xffff0000U);
  }
  static STRETTO_DEVICE float first_float16(float word) {
    return __low2float(reinterpret_cast<const __half2&>(word));
  }
  static STRETTO_DEVICE float second_float16(float word) {
    return __high2float(reinterpret_cast<const __half2&>(word));
  }
  static STRETTO_DEVICE float pack_bfloat16(float first, float second) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const float&>(pair);
  }
  static STRETTO_DEVICE float pack_float16(float first, float second) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const float&>(pair);
  }

  static STRETTO_DEVICE float add(float x, float y) { return x + y; }
  static STRETTO_DEVICE float sub(float x, float y) { return x - y; }
  static STRETTO_DEVICE float mul(float x, float y) { return x * y; }
  static STRETTO_DEVICE float div(float x, float y) { return x / y; }
  static STRETTO_DEVICE float pow(float x, float y) { return powf(x, y); }
  static STRETTO_DEVICE float lt(float x, float y) { return x < y ? 1.0F : 0.0F; }
  static STRETTO_DEVICE float le(float x, float y) { return x <= y ? 1.0F : 0.0F; }
  static STRETTO_DEVICE float eq(float x, float y) { return x == y ? 1.0F : 0.0F; }
  static STRETTO_DEVICE float ne(float x, float y) { return x != y ? 1.0F : 0.0F; }
  static STRETTO_DEVICE float where(float condition, float x, float y) { return condition != 0.0F ? x : y; }

  // Unlike fmaxf and fminf these keep a NaN, as PyTorch does.
  static STRETTO_DEVICE float maximum(float x, float y) {
#if __CUDA_ARCH__ >= 800
    float larger;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(x), "f"(y));
    return larger;
#else
    return x > y || x != x ? x : y;
#endif
  }
  static STRETTO_DEVICE float minimum(float x, float y) { return -maximum(-x, -y); }
};

/// Approximations for GEMM epilogues, whose operands have only 16 bits. They are a few fp32 ulps less
/// accurate, and have no slow paths to unroll. tanh.approx is not used, because its 11 bits of accuracy would
/// show in a gradient.
struct FastMath : PreciseMath {
  static STRETTO_DEVICE float exp(float x) {
    constexpr float kLog2E = 1.4426950408889634F;
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * kLog2E));
    return power;
  }
  static STRETTO_DEVICE float reciprocal(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
  }
  static STRETTO_DEVICE float sigmoid(float x) { return reciprocal(1.0F + exp(-x)); }
  static STRETTO_DEVICE float div(float x, float y) {
    float quotient;
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(x), "f"(y));
    return quotient;
  }
  static STRETTO_DEVICE float sqrt(float x) {
    float root;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(root) : "f"(x));
    return root;
  }
  static STRETTO_DEVICE float sin(float x) { return __sinf(within_one_turn(x)); }
  static STRETTO_DEVICE float cos(float x) { return __cosf(within_one_turn(x)); }

 private:
  static STRETTO_DEVICE float within_one_turn(float angle) {
    constexpr float kTurnHead = 6.2831854820251465F;
    constexpr float kTurnTail = -1.7484555314695172e-07F;
    const float turns = rintf(angle * (1.0F / kTurnHead));
    return fmaf(-turns, kTurnTail, fmaf(-turns, kTurnHead, angle));
  }
};

template <Combine kCombine>
STRETTO_DEVICE float identity() {
  const float infinity = __int_as_float(0x7f800000);
  return kCombine == Combine::Sum ? 0.0F : (kCombine == Combine::Max ? -infinity : infinity);
}

template <Combine kCombine>
STRETTO_DEVICE float combine(float x, float y) {
  if constexpr (kCombine == Combine::Sum) {
    return x + y;
  } else if constexpr (kCombine == Combine::Max) {
    return PreciseMath::maximum(x, y);
  } else {
    return PreciseMath::minimum(x, y);
  }
}

/// Rounds two values to 16 bits and packs them into one register, with the first in the low half.
template <DType kDType>
STRETTO_DEVICE unsigned pack(float first, float second) {
  if constexpr (kDType == DType::BFloat16) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const unsigned&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const unsigned&>(pair);
  }
}

template <DType kDType>
STRETTO_DEVICE float2 unpack(unsigned pair) {
  if constexpr (kDType == DType::BFloat16) {
    return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U));
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

constexpr unsigned kAllLanes = 0xffffffffU;

/// The mask of the aligned group of `kCount` lanes that contains this thread.
template <int kCount>
STRETTO_DEVICE unsigned own_lanes() {
  return kAllLanes >> (abi::kWarpLanes - kCount) << (threadIdx.x % abi::kWarpLanes / kCount * kCount);
}

/// A butterfly reduction over the lanes whose indices differ only in the bits with values in [kFirstBit,
/// kEndBit).
template <Combine kCombine, int kFirstBit, int kEndBit>
STRETTO_DEVICE float combine_lanes(float value, unsigned lanes = kAllLanes) {
#pragma unroll
  for (int bit = kFirstBit; bit < kEndBit; bit *= 2) {
    value = combine<kCombine>(value, __shfl_xor_sync(lanes, value, bit));
  }
  return value;
}

}  // namespace stretto::device
