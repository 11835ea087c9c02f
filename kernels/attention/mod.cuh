// What the generated code of a mod is written in. src/cuda/attention/mod_source.cpp writes a struct with the
// members of NoScoreMod, and this function:
//
//     static ModResult evaluate(const ModArguments&, const ModPoint&, float score, float gradient);
//
// A caller reads only the results that it needs, and the compiler drops the rest.
#pragma once

#include "kernels/attention/call_mods.hpp"
#include "kernels/attention/row_math.cuh"

namespace stretto::device::attention {

struct NoScoreMod {
  static constexpr bool kExists = false;
  static constexpr bool kCanFail = false;
  /// A kernel must then clamp the positions that pad its tiles.
  static constexpr bool kLoadsByPosition = false;
  /// The score's gradient is that of the value, as with any bias.
  static constexpr bool kPassesGradient = true;
  static constexpr int kTrainedLoads = 0;
  using Entry = int;  // Counts a table's elements.
  static constexpr int table_of(int /*trained_load*/) { return 0; }
};

template <class Params>
constexpr bool kHasMods = requires(Params params) {
  params.mods;
};

/// `params` must be part of a WithMods.
template <class Params>
STRETTO_DEVICE const CallMods& mods_of(const Params& params) {
  return static_cast<const WithMods<Params>&>(params).mods;
}

/// Where a block of queries lies in its sequence.
struct ModOrigin {
  /// The position of a score in the block. One that does not exist gets that of a neighbour, if it matters.
  template <class Mod>
  STRETTO_DEVICE ModPoint at(int query, int key) const {
    if constexpr (Mod::kLoadsByPosition) {
      query = min(query, last_query);
      key = min(key, last_key);
    }
    return {batch, head, first_query + query, key};
  }

  static STRETTO_DEVICE ModOrigin of(const Problem& problem, const Sequence& sequence, int head, int row) {
    return {problem.band.first_position(sequence.queries, sequence.keys) + row, sequence.batch, head,
            sequence.queries - 1 - row, max(sequence.keys - 1, 0)};
  }

  abi::Index first_query;
  int batch;
  int head;
  int last_query;  // It counts from the first, while keys count from the sequence's start.
  int last_key;
};

template <class Mod>
struct ModResult {
  float value;  // NaN if `bad` has a source.
  BadIndex bad;
  float grad_score;
  // For each load from a trained table, the entry and its gradient.
  typename Mod::Entry entries[abi::at_least_one(Mod::kTrainedLoads)];
  float gradients[abi::at_least_one(Mod::kTrainedLoads)];
};

/// No product is fused with a sum, so a score has the same bits in both passes and in every copy of the code.
template <class Base>
struct UnfusedMath : Base {
  static STRETTO_DEVICE float add(float x, float y) { return __fadd_rn(x, y); }
  static STRETTO_DEVICE float sub(float x, float y) { return __fsub_rn(x, y); }
  static STRETTO_DEVICE float mul(float x, float y) { return __fmul_rn(x, y); }
};

/// A conversion would take the unit that the softmax's exponentials need.
STRETTO_DEVICE float small_to_float(int x) {
  constexpr float kShift = 3.0F * kSmallInteger;
  return __fsub_rn(__int_as_float(__float_as_int(kShift) + x), kShift);
}

/// The narrow form of the function in kernels/common/integers.hpp.
STRETTO_DEVICE int floor_divide(int x, int y) {
  if (y == 0 || y == -1) return static_cast<int>(static_cast<unsigned>(x) * y);
  return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

/// The same for a positive `y`. It has no branch, so the compiler can share it between scores.
STRETTO_DEVICE int floor_divide(int x, int y, unsigned reciprocal) {
  const int sign = x >> 31;
  return static_cast<int>(__umulhi(static_cast<unsigned>(x ^ sign) << 1, reciprocal) >> (32 - __clz(y - 1))) ^
         sign;
}

STRETTO_DEVICE BadIndex either(BadIndex first, BadIndex second) {
  return first.source != BadIndex::None ? first : second;
}

STRETTO_DEVICE void report(BadIndex* fault, BadIndex bad) {
  if (fault != nullptr && bad.source != BadIndex::None)
    *reinterpret_cast<int4*>(fault) = reinterpret_cast<const int4&>(bad);
}

/// A place in a table, which is narrowed down one axis at a time.
template <class Offset>
struct TablePlace {
  template <bool kIsChecked, class Integer>
  STRETTO_DEVICE TablePlace at(int axis, Integer index) const {
    const int size = table.sizes[axis];
    BadIndex found = bad;
    if constexpr (kIsChecked) {
      const bool is_outside = index < -size || index >= size;
      if (is_outside && bad.source == BadIndex::None)
        found = {BadIndex::ScoreMod, static_cast<signed char>(number), static_cast<signed char>(axis), size,
                 index};
      index = is_outside ? 0 : index + (index < 0 ? size : 0);
    }
    const auto own = static_cast<Offset>(index);
    return {table,
            number,
            offset + own * static_cast<Offset>(table.strides[axis]),
            entry * size + own,
            found,
            is_empty || (kIsChecked && size == 0)};
  }

  /// A bad index reads entry zero of its axis. A made-up value could turn the gradient of a `where` into NaN.
  template <class Value, class Element>
  STRETTO_DEVICE Value read() const {
    if (is_empty) return 0;
    return static_cast<Value>(__ldg(static_cast<const Element*>(table.data) + offset));
  }

  const ModTable& table;
  int number;
  Offset offset = 0;
  Offset entry = 0;
  BadIndex bad = {};
  bool is_empty = false;
};

}  // namespace stretto::device::attention
