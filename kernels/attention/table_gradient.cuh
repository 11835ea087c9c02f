// The gradients of the tables that a `score_mod` reads. See TableSum for why they repeat bit for bit.
#pragma once

#include "kernels/attention/general_tiles.cuh"
#include "kernels/attention/mod.cuh"
#include "kernels/common/launch.cuh"

namespace stretto::device::attention {

constexpr int kMantissaBits = 23;
constexpr unsigned kInfinityBits = 0x7f800000U;

STRETTO_DEVICE unsigned* largest_term(const TableSum& sum) { return reinterpret_cast<unsigned*>(sum.words); }

/// The biased exponent of a float whose last bit is the unit of limb zero.
STRETTO_DEVICE int lowest_exponent(const TableSum& sum) {
  if (sum.limbs == TableSum::kAllLimbs) return 1;
  return max(static_cast<int>(__ldcg(largest_term(sum)) >> kMantissaBits) - TableSum::kLimbBits, 1);
}

STRETTO_DEVICE void add_term(const TableSum& sum, abi::Index entry, float term) {
  using Word = abi::integers::Bits;
  const unsigned magnitude = __float_as_uint(term) & ~(1U << 31);
  if (sum.limbs == 0 || magnitude >= kInfinityBits) {
    if (magnitude > __ldcg(largest_term(sum))) atomicMax(largest_term(sum), magnitude);
    return;
  }
  const int exponent = max(static_cast<int>(magnitude >> kMantissaBits), 1);
  const unsigned mantissa = magnitude - ((exponent - 1) << kMantissaBits);
  const int place = exponent - lowest_exponent(sum);
  const int limb = max(place, 0) / TableSum::kLimbBits;
  const Word shifted =
      place < 0 ? mantissa >> min(-place, 31) : Word{mantissa} << place % TableSum::kLimbBits;
  auto* word = reinterpret_cast<Word*>(sum.words + 1 + limb * sum.entries + entry);
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    const Word digit = shifted >> part * TableSum::kLimbBits & ((1U << TableSum::kLimbBits) - 1);
    if (digit != 0) atomicAdd(word + part * sum.entries, term < 0.0F ? 0 - digit : digit);
  }
}

/// One thread's terms from up to `kScores` scores. Consecutive terms for one entry are first summed in a
/// register, which spares most atomics where the entry follows the head or a bucket of distances.
template <class Mod, int kScores>
class TableTerms {
  static constexpr int kLoads = Mod::kTrainedLoads;
  // With few loads, the loop over them is unrolled, and finished sums wait in local memory. That keeps the
  // long code of `add_term` out of the caller's unrolled loop over scores.
  static constexpr bool kAreFew = kLoads <= 4;
  static constexpr int kUnroll = kAreFew ? abi::at_least_one(kLoads) : 1;

 public:
  struct Term {
    typename Mod::Entry entry;
    float sum;
  };
  /// The caller owns this, so that the rest of the object can stay in registers.
  using Waiting = Term[kUnroll][kAreFew ? kScores : 1];

  STRETTO_DEVICE TableTerms(const CallMods& mods, Waiting& waiting) : mods_(mods), waiting_(waiting) {}

  STRETTO_DEVICE void add(const ModResult<Mod>& result, bool counts = true) {
#pragma unroll kUnroll
    for (int load = 0; load < kLoads; ++load) {
      Term& own = running_[load];
      const bool ends = counts && result.entries[load] != own.entry;
      if (ends && own.sum != 0.0F) {
        if constexpr (kAreFew) {
          waiting_[load][waiting_counts_[load]++] = own;
        } else {
          flush(load, own);
        }
      }
      if (ends) own = {result.entries[load], 0.0F};
      own.sum += counts ? result.gradients[load] : 0.0F;
    }
  }

  /// The whole warp must call this.
  STRETTO_DEVICE void finish() {
#pragma unroll kUnroll
    for (int load = 0; load < kLoads; ++load) {
      Term last = running_[load];
      if (__all_sync(kAllLanes, last.entry == __shfl_sync(kAllLanes, last.entry, 0))) {
        last.sum = combine_lanes<Combine::Sum, 1, abi::kWarpLanes>(last.sum);
        if (threadIdx.x % abi::kWarpLanes != 0) last.sum = 0.0F;
      }
#pragma unroll 1
      for (int left = kAreFew ? waiting_counts_[load] : 0; left >= 0; --left)
        flush(load, left > 0 ? waiting_[load][left - 1] : Term(last));
      __syncwarp();
    }
  }

 private:
  STRETTO_DEVICE void flush(int load, Term term) const {
    if (term.sum != 0.0F) add_term(mods_.sums[Mod::table_of(load)], term.entry, term.sum);
  }

  const CallMods& mods_;
  Waiting& waiting_;
  int waiting_counts_[kUnroll] = {};
  Term running_[abi::at_least_one(kLoads)] = {};
};

/// Each thread rounds one entry. One term that is not finite makes the whole gradient NaN.
STRETTO_DEVICE void finish_table_gradient(const TableSumParams& params) {
  constexpr int kUnitOfExponentZero = -150;
  wait_for_earlier_kernels();
  const TableSum& sum = params.sum;
  const abi::Index entry = abi::Index{blockIdx.x} * kGeneralThreads + threadIdx.x;
  if (entry >= sum.entries) return;
  double total = 0;
  for (int limb = sum.limbs - 1; limb >= 0; --limb)
    total =
        total * (1 << TableSum::kLimbBits) + static_cast<double>(sum.words[1 + limb * sum.entries + entry]);
  const auto rounded = static_cast<float>(ldexp(total, lowest_exponent(sum) + kUnitOfExponentZero));
  const View gradient{.data = params.gradient.data, .dtype = params.dtype};
  store_element(gradient, params.gradient.offset_of(entry),
                *largest_term(sum) < kInfinityBits ? rounded : __uint_as_float(~0U));
}

}  // namespace stretto::device::attention
