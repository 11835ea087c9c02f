// The sequences of a call of linear attention.
//
// The general path of this family is written once, for the host and the device. A piece of work is a struct
// with `at<Elements>(index)`, which a kernel calls in one thread for each index. `Elements` loads and stores
// the elements of a View, singly or in runs of adjacent columns. A View's axes here are [batch, token, head,
// column].
#pragma once

#include "kernels/common/view.hpp"

namespace stretto::abi::recurrent {

constexpr int kThreads = 128;
constexpr int kChunkTokens = 64;
/// It is added to a query's or a key's sum of squares.
constexpr float kNormEps = 1e-6F;

template <class Work>
struct ForEach {
  Work work;
  Index count;
};

/// The tokens from `first` to before `end`, in one member of the batch.
struct Span {
  int batch;
  int first;
  int end;
};

/// Some tokens of a sequence, from `first` on. A slot that no chunk uses has none.
struct Chunk {
  Span span;
  int first;

  [[nodiscard]] constexpr int tokens() const { return span.end - first; }
};

struct Sequences {
  const int* starts;  // The boundaries, once they have been checked. It is null unless sequences are packed.
  int count;
  int tokens;

  [[nodiscard]] constexpr Span span(int sequence) const {
    return starts == nullptr ? Span{sequence, 0, tokens} : Span{0, starts[sequence], starts[sequence + 1]};
  }

  /// The sequences, and in a pack one more that stands for the tokens outside all of them.
  [[nodiscard]] constexpr Index with_outside() const { return Index{count} + (starts != nullptr ? 1 : 0); }
  [[nodiscard]] constexpr int tokens_outside() const { return starts[0] + tokens - starts[count]; }
  [[nodiscard]] constexpr int outside(int index) const {
    return index < starts[0] ? index : index - starts[0] + starts[count];
  }

  /// The sequence that holds a token, or -1.
  [[nodiscard]] constexpr int find(int batch, int token) const {
    if (starts == nullptr) return batch;
    if (token < starts[0] || token >= starts[count]) return -1;
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (starts[middle] <= token ? low : high) = middle;
    }
    return low;
  }

  /// A sequence's chunks have adjacent slots. In a pack, each sequence may leave one unused.
  [[nodiscard]] constexpr Index slots(bool is_packed) const {
    return is_packed ? Index{tokens / kChunkTokens} + count : Index{count} * ceil_div(tokens, kChunkTokens);
  }
  [[nodiscard]] constexpr Index first_slot(int sequence) const {
    if (starts != nullptr) return Index{starts[sequence] / kChunkTokens} + sequence;
    return Index{sequence} * ceil_div(tokens, kChunkTokens);
  }
  [[nodiscard]] constexpr Chunk chunk_in(int slot) const {
    int sequence = starts != nullptr ? 0 : slot / ceil_div(tokens, kChunkTokens);
    for (int high = starts != nullptr ? count : 0; high - sequence > 1;) {
      const int middle = sequence + (high - sequence) / 2;
      (first_slot(middle) <= slot ? sequence : high) = middle;
    }
    const Span own = span(sequence);
    const Index first = own.first + (slot - first_slot(sequence)) * kChunkTokens;
    return {own, first >= own.first && first < own.end ? static_cast<int>(first) : own.end};
  }
};

/// Copies valid boundaries, and makes every sequence empty if one is not. It is one thread's work.
struct CheckBoundaries {
  static constexpr const char* kName = "CheckBoundaries";

  Boundaries given;
  int* starts;
  BoundaryFault* fault;  // May be null.

  template <class Elements>
  void at(Index /*index*/) const {
    bool are_valid = true;
    for (int i = 0; i < given.count && are_valid; ++i) {
      are_valid = given.at(i) >= given.at(i - 1) && given.at(i) <= given.total;
      if (!are_valid && fault != nullptr) *fault = {1, i, given.at(i), given.at(i - 1), given.total};
    }
    for (int i = 0; i < given.count; ++i) starts[i] = are_valid ? static_cast<int>(given.at(i)) : 0;
  }
};

/// For each boundary of a pack. It counts rows in place of tokens.
struct CountRows {
  static constexpr const char* kName = "CountRows";

  const int* starts;
  int rank;
  int* in_rows;

  template <class Elements>
  void at(Index index) const {
    in_rows[index] = starts[index] * rank;
  }
};

/// Reads and writes tensors that may be absent. An absent one reads as zero.
template <class Elements>
struct Optional {
  static float load(const View& view, int first, int second = 0, int third = 0, int fourth = 0) {
    return view.data != nullptr ? Elements::load(view, view.offset(first, second, third, fourth)) : 0.0F;
  }
  static float load_if(bool exists, const View& view, int first, int second = 0, int third = 0) {
    return exists ? load(view, first, second, third) : 0.0F;
  }
  static void store(float value, const View& view, int first, int second = 0, int third = 0, int fourth = 0) {
    if (view.data != nullptr) Elements::store(view, view.offset(first, second, third, fourth), value);
  }
};

}  // namespace stretto::abi::recurrent
