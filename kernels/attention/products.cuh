// Products of whole tiles with wgmma. Each call starts one group of instructions and returns at once.
#pragma once

#include "kernels/attention/tiles.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace stretto::device::attention {

constexpr int kWgmmaK = wgmma_k(DType::BFloat16);

/// One thread's share of 64 rows in fp32.
template <int kColumns>
struct Accumulator {
  static constexpr int kRegisters = kColumns / 2;
  static constexpr int kOwnColumns = kColumns / 4;

  /// Leaves the values undefined, without the warning that a copy of them would otherwise get.
  STRETTO_DEVICE Accumulator() {}

  /// `row` is one of the thread's two, and `column` counts its own columns.
  STRETTO_DEVICE float& operator()(int row, int column) {
    return at[RegisterLayout<kColumns>{}(row, column)];
  }

  /// Where such an element lies in the 64 rows.
  static STRETTO_DEVICE int row_of(int row) { return place(row, 0) % kGroupRows; }
  static STRETTO_DEVICE int column_of(int column) { return place(0, column) / kGroupRows; }

  /// Keeps the compiler from moving accesses across a wait.
  STRETTO_DEVICE void fence() {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) cute::warpgroup_fence_operand(at[i]);
  }
  STRETTO_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) at[i] = 0.0F;
  }

  float at[kRegisters];

 private:
  static STRETTO_DEVICE unsigned place(int row, int column) {
    return AccumulatorLayout<kColumns>{}(static_cast<unsigned>(thread_in_group()),
                                         RegisterLayout<kColumns>{}(row, column));
  }
};

/// One thread's share of 64 rows in 16 bits, as the left operand of a product.
template <int kColumns>
struct Operand {
  STRETTO_DEVICE void fence() {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) cute::warpgroup_fence_operand(at[i]);
  }

  unsigned at[kColumns / 4];
};

/// A tile in shared memory as an operand. With Major::K the sum runs along its rows, and otherwise down its
/// columns.
template <class T, gmma::Major kMajor>
class SharedOperand {
 public:
  STRETTO_DEVICE SharedOperand(unsigned address, int row, int column)
      : start_((address + T::offset(row, column)) / 16 | kPanelStride << 16) {
    // Otherwise the descriptors of a tile that stays in place are all computed before the loop, and spilled.
    asm volatile("" : "+r"(start_));
  }

  STRETTO_DEVICE uint64_t descriptor(int k) const {
    const unsigned low = start_ + (kMajor == gmma::Major::K ? T::offset(0, k) : T::offset(k, 0)) / 16;
    constexpr uint64_t kHigh = T::offset(8, 0) / 16 | static_cast<unsigned>(gmma::LayoutType::B128) << 30;
    return kHigh << 32 | low;
  }

 private:
  static constexpr unsigned kPanelStride = kMajor == gmma::Major::K ? 1 : T::offset(0, kPanelColumns) / 16;

  unsigned start_;
};

/// In a cluster, the high bits of an address in shared memory hold the block's rank. A descriptor has no room
/// for them.
template <int kCluster>
STRETTO_DEVICE unsigned address_in_block(const void* pointer) {
  if constexpr (kCluster == 1) return shared_address(pointer);
  const char* base = dynamic_shared_memory();
  return shared_address(base) % (1U << 18) + static_cast<unsigned>(static_cast<const char*>(pointer) - base);
}

template <int kCluster = 1, class T>
STRETTO_DEVICE SharedOperand<T, gmma::Major::K> along_rows(const T& tile, int first_row = 0) {
  return {address_in_block<kCluster>(&tile), first_row, 0};
}
template <int kCluster = 1, class T>
STRETTO_DEVICE SharedOperand<T, gmma::Major::MN> down_columns(const T& tile, int first_column = 0) {
  return {address_in_block<kCluster>(&tile), 0, first_column};
}

template <DType kDType, int kWidth, class A, gmma::Major kA, class B, gmma::Major kB>
STRETTO_DEVICE void start_slice(Accumulator<kWidth>& sum, const SharedOperand<A, kA>& a,
                                const SharedOperand<B, kB>& b, int k, bool overwrites) {
  wgmma<kDType, kWidth, kA == gmma::Major::K, kB == gmma::Major::K>(a.descriptor(k), b.descriptor(k), sum.at,
                                                                    overwrites);
}

template <DType kDType, int kWidth, int kK, class B, gmma::Major kB>
STRETTO_DEVICE void start_slice(Accumulator<kWidth>& sum, const Operand<kK>& a, const SharedOperand<B, kB>& b,
                                int k, bool overwrites) {
  wgmma_from_registers<kDType, kWidth, kB == gmma::Major::K>(a.at + k / 4, b.descriptor(k), sum.at,
                                                             overwrites);
}

/// A left operand of which the first `kHeld` columns are also in registers.
template <int kHeld, class Shared>
struct PartlyHeld {
  const Operand<kHeld>& held;
  Shared whole;
};

template <DType kDType, int kWidth, int kHeld, class Shared, class B>
STRETTO_DEVICE void start_slice(Accumulator<kWidth>& sum, const PartlyHeld<kHeld, Shared>& a, const B& b,
                                int k, bool overwrites) {
  if (k < kHeld) {
    start_slice<kDType>(sum, a.held, b, k, overwrites);
  } else {
    start_slice<kDType>(sum, a.whole, b, k, overwrites);
  }
}

/// Starts `sum` = `a` `b`, or with `adds` `sum` += `a` `b`, where each element is a sum of `kK` terms.
template <DType kDType, int kK, int kWidth, class A, class B>
STRETTO_DEVICE void start_product(Accumulator<kWidth>& sum, const A& a, const B& b, bool adds) {
  sum.fence();
  wgmma_begin();
#pragma unroll
  for (int k = 0; k < kK; k += kWgmmaK) start_slice<kDType>(sum, a, b, k, !adds && k == 0);
  wgmma_commit();
}

/// An accumulator for a product that overwrites it.
template <int kWidth>
STRETTO_DEVICE Accumulator<kWidth> fresh_accumulator() {
  Accumulator<kWidth> sum;
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
  // If these values are undefined, such compilers wait for each wgmma before they start the next.
  sum.clear();
#endif
  return sum;
}

/// Keeps the compiler from moving accesses to a product's registers above the wait for it.
template <class... Registers>
STRETTO_DEVICE void fence_registers(Registers&... registers) {
  (registers.fence(), ...);
}

}  // namespace stretto::device::attention
