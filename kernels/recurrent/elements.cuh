// Predicated accesses to single elements of global memory. With branches, each would wait for the one before.
#pragma once

#include "kernels/common/math.cuh"
#include "kernels/common/view.hpp"

namespace stretto::device::recurrent {

STRETTO_DEVICE float load_if(bool condition, const float* address) {
  float value = 0;
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %1, 0;\n@p ld.global.f32 %0, [%2];\n}"
               : "+f"(value)
               : "r"(int{condition}), "l"(address));
  return value;
}

STRETTO_DEVICE void store_if(bool condition, float* address, float value) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.f32 [%1], %2;\n}" ::"r"(int{condition}),
               "l"(address), "f"(value));
}

STRETTO_DEVICE uint2 load_if(bool condition, const uint2* address) {
  uint2 value = {};
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %2, 0;\n@p ld.global.v2.b32 {%0, %1}, [%3];\n}"
               : "+r"(value.x), "+r"(value.y)
               : "r"(int{condition}), "l"(address));
  return value;
}

STRETTO_DEVICE uint4 load_if(bool condition, const uint4* address) {
  uint4 value = {};
  asm volatile("{\n.reg .pred p;\nsetp.ne.s32 p, %4, 0;\n@p ld.global.v4.b32 {%0, %1, %2, %3}, [%5];\n}"
               : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)
               : "r"(int{condition}), "l"(address));
  return value;
}

STRETTO_DEVICE void store_if(bool condition, uint4* address, uint4 value) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.s32 p, %0, 0;\n@p st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}" ::"r"(
          int{condition}),
      "l"(address), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

/// Starts copying an element to shared memory, or else a zero.
STRETTO_DEVICE void start_copy_if(bool condition, const float* from, float* to) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                   static_cast<unsigned>(__cvta_generic_to_shared(to))),
               "l"(from), "r"(condition ? 4 : 0)
               : "memory");
}
STRETTO_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Starts loading the sector of 32 bytes around an element of a floating dtype into L2.
STRETTO_DEVICE void prefetch(const abi::View& view, abi::Index offset) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(view.data) +
                                                offset * (view.dtype == DType::Float32 ? 4 : 2)));
}

/// An element of any floating dtype, whose load nothing waits for until `value` is called.
class PendingElement {
 public:
  PendingElement() = default;
  /// It is zero if the view is absent, or unless it `exists`.
  STRETTO_DEVICE PendingElement(const abi::View& view, abi::Index offset, bool exists = true)
      : dtype_(view.dtype) {
    const int bytes = dtype_ == DType::Float32 ? 4 : 2;
    asm volatile(
        "{\n.reg .pred p, q;\nsetp.eq.s32 p, %2, 4;\nsetp.eq.s32 q, %2, 2;\n@p ld.global.b32 %0, [%3];\n"
        "@q ld.global.u16 %1, [%3];\n}"
        : "+r"(wide_), "+r"(narrow_)
        : "r"(exists && view.data != nullptr ? bytes : 0),
          "l"(static_cast<const char*>(view.data) + offset * bytes));
  }

  STRETTO_DEVICE float value() const {
    unsigned bits = narrow_;
    asm volatile("" : "+r"(bits));  // Otherwise the compiler moves the conversion up to the load.
    return dtype_ == DType::Float16 ? unpack<DType::Float16>(bits).x : __uint_as_float(wide_ | bits << 16);
  }

 private:
  DType dtype_ = DType::Float32;
  unsigned wide_ = 0;
  unsigned narrow_ = 0;
};

}  // namespace stretto::device::recurrent
