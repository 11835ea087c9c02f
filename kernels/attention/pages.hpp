// A paged cache: its tables, the checks of their entries, and its FP8 format. Host and device code share this
// file.
#pragma once

#include "kernels/attention/problem.hpp"
#include "kernels/common/formats.hpp"

namespace stretto::abi::attention {

/// The keys of one page.
constexpr int kPageRows = 64;
/// Takes the place of a page that must not be read.
constexpr int kNoPage = -1;

/// A bad entry of a table. It had to be in [`min`, `max`].
struct PageFault {
  enum Source : int { None, QueryStart, Length, Page, Slot };

  Source source;
  int index;
  int column;  // Only in the page table.
  int value;
  Index min;
  Index max;
};

/// An entry of an int32 vector or matrix.
constexpr int entry_of(const View& table, int index, int column = 0) {
  return static_cast<const int*>(table.data)[table.offset(index, column, 0)];
}

/// Keys or values. Both views have the axes page, head and token, and only FP8 codes have scales.
struct Pages {
  View values;
  View scales;

  [[nodiscard]] constexpr bool are_quantized() const { return values.dtype == DType::Fp8; }
  [[nodiscard]] constexpr unsigned char& code(int page, int head, int row, int column) const {
    return static_cast<unsigned char*>(values.data)[values.offset(page, head, row, column)];
  }
  [[nodiscard]] constexpr float& scale(int page, int head, int row) const {
    return static_cast<float*>(scales.data)[scales.offset(page, head, row)];
  }
  /// What a code stands for, before that is rounded to the queries' dtype.
  [[nodiscard]] constexpr float dequantized(int page, int head, int row, int column) const {
    return from_e4m3(code(page, head, row, column)) * scale(page, head, row);
  }

  /// The scale of a row whose largest `magnitude_of` is `largest`. It is NaN unless the row is finite.
  static constexpr float scale_for(unsigned largest) {
    constexpr float kSmallestNormal = 0x1p-126F;
    if (largest >= kInfinityBits) return float_of(kNanBits);
    const float needed = float_of(largest) / kLargestE4M3;
    return needed < kSmallestNormal ? kSmallestNormal : needed;
  }
  static constexpr unsigned char code_for(float value, float scale) {
    return static_cast<unsigned char>(to_e4m3(value / scale));
  }
};

/// The tables of one call. Whatever they hold, the rows, keys and pages that this returns are in bounds.
///
/// The rows after the last request's count as one more request, which has no keys.
struct Requests {
  View page_table;
  View lengths;
  View query_starts;  // It has no data if each request has one query.
  int count;
  int tokens;
  int table_width;
  int pool_pages;
  PageFault* fault;

  [[nodiscard]] constexpr int first_query(int request) const {
    if (request > count) return tokens;
    return query_starts.data == nullptr ? request : min(max(entry_of(query_starts, request), 0), tokens);
  }

  /// A request's queries and keys, with its index for `batch`. A bad length counts as zero.
  [[nodiscard]] constexpr Sequence sequence(const Band& band, int request) const {
    const int first = first_query(request);
    const int queries = max(first_query(request + 1) - first, 0);
    const int length = request < count ? entry_of(lengths, request) : 0;
    Sequence found = band.sequence(first, queries, 0, holds(length, queries) ? length : 0);
    found.batch = request;
    return found;
  }

  /// Reports a bad start or length, and returns false if there is one. Call it for 0 to `count`.
  [[nodiscard]] constexpr bool check(int request) const {
    if (query_starts.data != nullptr) {
      const int start = entry_of(query_starts, request);
      const int lowest = request == 0 ? 0 : first_query(request - 1);
      const int highest = request == 0 ? 0 : tokens;
      if (start < lowest || start > highest) {
        *fault = {PageFault::QueryStart, request, 0, start, lowest, highest};
        return false;
      }
    }
    if (request == count) return true;
    const int queries = max(first_query(request + 1) - first_query(request), 0);
    const int length = entry_of(lengths, request);
    if (length == 0 || holds(length, queries)) return true;
    *fault = {PageFault::Length, request, 0, length, queries, Index{table_width} * kPageRows};
    return false;
  }

  /// The page in a `column` of a request's row of the table. It is kNoPage if that holds none of the keys
  /// `seen`, or if the entry is bad, which is reported.
  [[nodiscard]] constexpr int page(int request, int column, Interval seen) const {
    const Interval columns = seen.blocks(kPageRows);
    if (column < columns.first || column > columns.last) return kNoPage;
    const int found = entry_of(page_table, request, column);
    if (found >= 0 && found < pool_pages) return found;
    *fault = {PageFault::Page, request, column, found, 0, pool_pages - 1};
    return kNoPage;
  }

 private:
  [[nodiscard]] constexpr bool holds(int length, int queries) const {
    return length >= queries && length <= table_width * kPageRows;
  }
};

/// The keys, or the values, that `write_pages` stores.
struct WrittenRows {
  View from;  // Its axes are token, head and column.
  Pages to;
  int columns;
};

struct WritePagesParams {
  WrittenRows parts[2];
  int part_count;
  View slots;
  int tokens;
  int heads;
  int pool_pages;
  PageFault* fault;
  /// As in a decoding step, no earlier kernel writes the slots, and the next may start at once.
  bool starts_early = false;

  /// A token's slot. It is negative if the token is skipped, or if the slot is bad, which is reported.
  [[nodiscard]] constexpr int slot(int token) const {
    const int found = entry_of(slots, token);
    if (found < Index{pool_pages} * kPageRows) return found;
    *fault = {PageFault::Slot, token, 0, found, 0, Index{pool_pages} * kPageRows - 1};
    return -1;
  }
};

}  // namespace stretto::abi::attention
