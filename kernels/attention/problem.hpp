// What every attention kernel and the CPU reference agree on: tensors, sequences, which keys a query sees,
// how a softmax ends, and which probabilities dropout keeps. Host and device code share this file.
#pragma once

#include "kernels/common/view.hpp"

namespace stretto::abi::attention {

using abi::Boundaries;
using abi::BoundaryFault;
using abi::View;

// NOLINTBEGIN(modernize-use-std-numbers): device code has no <numbers>.
constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;
// NOLINTEND(modernize-use-std-numbers)

constexpr int min(int x, int y) { return x < y ? x : y; }
constexpr int max(int x, int y) { return x > y ? x : y; }

/// The indices from `first` to `last`, both included. It is empty if `last` is the smaller.
struct Interval {
  int first;
  int last;

  [[nodiscard]] constexpr int size() const { return max(last - first + 1, 0); }
  /// The blocks of `width` indices that hold any of these.
  [[nodiscard]] constexpr Interval blocks(int width) const {
    return last < first ? Interval{0, -1} : Interval{first / width, last / width};
  }
};

/// One member of a batch, or one sequence of a pack. Query i sees keys i + `lowest` to i + `highest`, where
/// both count from the sequence's own start.
struct Sequence {
  int batch;
  int query_start;
  int queries;
  int key_start;
  int keys;
  int lowest;
  int highest;

  /// The keys that any query of the `count` from `first` on sees.
  [[nodiscard]] constexpr Interval keys_of(int first, int count) const {
    return {max(first + lowest, 0), min(min(first + count, queries) - 1 + highest, keys - 1)};
  }
  /// The queries that see any key of the `count` from `first` on.
  [[nodiscard]] constexpr Interval queries_of(int first, int count) const {
    return {max(first - highest, 0), min(min(first + count, keys) - 1 - lowest, queries - 1)};
  }
};

/// Causality and windows: a query at position p sees keys p - `left` to p + `right`.
struct Band {
  static constexpr Index kUnbounded = Index{1} << 60;

  Index left;
  Index right;
  Index query_offset;  // The position of the first query.
  bool aligns_ends;    // Instead, the last query has the position of the last key.

  /// The position of a sequence's first query.
  [[nodiscard]] constexpr Index first_position(int queries, int keys) const {
    return aligns_ends ? keys - queries : query_offset;
  }

  [[nodiscard]] constexpr Sequence sequence(int query_start, int queries, int key_start, int keys) const {
    const Index offset = first_position(queries, keys);
    const auto clamped = [&](Index x) {
      return static_cast<int>(x < -queries ? -queries : x > keys ? keys : x);
    };
    return {0, query_start, queries, key_start, keys, clamped(offset - left), clamped(offset + right)};
  }
};

struct Packing {
  Boundaries queries;
  Boundaries keys;

  /// Whether both boundaries at `index` are in order. If not, fills in `fault` unless that is null.
  constexpr bool check(int index, BoundaryFault* fault) const {
    for (int argument = 1; argument <= 2; ++argument) {
      const Boundaries& axis = argument == 1 ? queries : keys;
      if (axis.at(index) >= axis.at(index - 1) && axis.at(index) <= axis.total) continue;
      if (fault != nullptr) *fault = {argument, index, axis.at(index), axis.at(index - 1), axis.total};
      return false;
    }
    return true;
  }

  /// An entry of the table of sequences. The first and the last hold the rows outside all sequences, which
  /// see nothing. If the boundaries are not valid, the last holds all rows.
  [[nodiscard]] constexpr Sequence sequence(const Band& band, int index, bool are_valid) const {
    const auto at = [are_valid](const Boundaries& axis, int boundary) {
      return are_valid || boundary >= axis.count ? static_cast<int>(axis.at(boundary)) : 0;
    };
    Sequence found = band.sequence(at(queries, index - 1), at(queries, index) - at(queries, index - 1),
                                   at(keys, index - 1), at(keys, index) - at(keys, index - 1));
    if (index == 0 || index == queries.count) found.lowest = found.highest = -found.queries;
    return found;
  }
};

/// What the forward pass saves of a row. A probability is exp2((score - `offset`) * scale - `log_sum`). The
/// offset is zero unless the scores are so large that `log_sum` could not hold their maximum to the last bit.
struct alignas(8) RowStatistics {
  float offset;
  float log_sum;  // Positive infinity for a row that sees nothing.
};

/// From this exponent on, a row's maximum is subtracted before the scores are scaled.
constexpr float kHugeExponent = 1024.0F;

/// Dropout hashes its seed with the batch, the head, the query's row and the key, so that every pass makes
/// the same choice in any order.
struct Dropout {
  const Index* seed;   // On the device, so that each replay of a CUDA graph can have its own.
  unsigned threshold;  // Smaller hashes are dropped.
  float rescale;       // 1 / (1 - p), or zero if p is one.

  static constexpr unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x7feb352dU;
    x = (x ^ x >> 15) * 0x846ca68bU;
    return x ^ x >> 16;
  }
  [[nodiscard]] constexpr unsigned head_hash(int batch, int head) const {
    const auto bits = static_cast<unsigned long long>(*seed);  // NOLINT(google-runtime-int)
    return mix(mix(mix(static_cast<unsigned>(bits)) + batch + static_cast<unsigned>(bits >> 32)) + head);
  }
  static constexpr unsigned row_hash(unsigned head_hash, int row) {
    return mix(head_hash + row * 0x85ebca6bU);
  }
  [[nodiscard]] constexpr bool keeps(unsigned row_hash, int key) const {
    return mix(row_hash + key * 0x9e3779b9U) >= threshold;
  }
};

/// The sizes and options of one call.
struct Problem {
  int batch;
  int heads;
  int kv_heads;
  int group;  // The heads that share a KV head.
  int queries;
  int keys;
  int head_size;
  int value_size;
  float scale;
  float softcap;  // Zero for none.
  Band band;
  Dropout dropout;
  View sinks;  // The first axis counts heads.

  // Packed sequences have a table, which also lists the rows before the first sequence and after the last.
  const Sequence* table;
  int table_size;

  /// Where a row lies in a dense [batch, head, query] array.
  [[nodiscard]] constexpr Index row_index(int batch_index, int head, int row) const {
    return (Index{batch_index} * heads + head) * queries + row;
  }

  [[nodiscard]] constexpr Sequence member(int batch_index) const {
    Sequence sequence = band.sequence(0, queries, 0, keys);
    sequence.batch = batch_index;
    return sequence;
  }

  /// The last entry of the table for which `start_of` gives at most `target`.
  template <class StartOf>
  [[nodiscard]] constexpr int find(int target, StartOf start_of) const {
    int low = 0;
    for (int high = table_size; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (start_of(middle) <= target ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace stretto::abi::attention
