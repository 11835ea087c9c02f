// How paged attention divides its queries into tiles, with no list and no help from the host. Host and device
// code share this file.
#pragma once

#include "kernels/attention/pages.hpp"

namespace stretto::abi::attention {

/// Consecutive rows of one request, for any one KV head. A request has a row for each query of each head that
/// shares the KV head, and the heads come first, so that a tile spans few positions.
struct PagedTile {
  Sequence sequence;
  int group;
  int first_row;
  int rows;  // Zero for a tile that does not exist.
  /// If a request's keys are divided among several blocks, the rows see only these.
  Interval part_of_keys = {0, 0x7fffffff};

  /// Counts from the request's first query.
  [[nodiscard]] constexpr int query_of(int row) const { return (first_row + row) / group; }
  [[nodiscard]] constexpr int token_of(int row) const { return sequence.query_start + query_of(row); }
  [[nodiscard]] constexpr int head_of(int kv_head, int row) const {
    return kv_head * group + (first_row + row) % group;
  }

  /// The keys that one row sees. A row that does not exist sees none.
  [[nodiscard]] constexpr Interval keys_of(int row) const {
    if (row >= rows) return {0, -1};
    const Interval seen = sequence.keys_of(query_of(row), 1);
    return {max(seen.first, part_of_keys.first), min(seen.last, part_of_keys.last)};
  }
  /// The keys that any row sees, and those that all rows see.
  [[nodiscard]] constexpr Interval keys() const { return {keys_of(0).first, keys_of(max(rows - 1, 0)).last}; }
  [[nodiscard]] constexpr Interval common_keys() const {
    return {keys_of(max(rows - 1, 0)).first, keys_of(0).last};
  }

  /// Up to `count` of the rows, from `first` on.
  [[nodiscard]] constexpr PagedTile part(int first, int count) const {
    return {sequence, group, first_row + first, min(max(rows - first, 0), count), part_of_keys};
  }
};

/// The sizes, options and tensors of one call.
struct PagedProblem {
  Problem problem;  // A batch of one with all the queries. Its `keys` is the most that a request can have.
  Requests requests;
  View query;  // Its axes are token, head and column.
  Pages key;
  Pages value;
  void* out;
  float* lse;

  /// Where a row lies in `out` and `lse`.
  [[nodiscard]] constexpr Index row_index(const PagedTile& tile, int kv_head, int row) const {
    return Index{tile.token_of(row)} * problem.heads + tile.head_of(kv_head, row);
  }

  /// How many tiles of `tile_rows` have a number. Each request starts a new tile, so some do not exist.
  [[nodiscard]] constexpr int tiles(int tile_rows) const {
    if (requests.query_starts.data == nullptr) return requests.count * ceil_div(problem.group, tile_rows);
    return first_tile(requests.count + 1, tile_rows);
  }

  [[nodiscard]] constexpr PagedTile tile(int number, int tile_rows) const {
    if (requests.query_starts.data == nullptr) {
      const int each = ceil_div(problem.group, tile_rows);
      return tile_of(number / each, number % each, tile_rows);
    }
    int low = 0;
    for (int high = requests.count + 1; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (first_tile(middle, tile_rows) <= number ? low : high) = middle;
    }
    return tile_of(low, max(number - first_tile(low, tile_rows), 0), tile_rows);
  }

 private:
  [[nodiscard]] constexpr int first_tile(int request, int tile_rows) const {
    return requests.first_query(request) * problem.group / tile_rows + request;
  }

  [[nodiscard]] constexpr PagedTile tile_of(int request, int index, int tile_rows) const {
    const Sequence sequence = requests.sequence(problem.band, request);
    const PagedTile whole{sequence, problem.group, 0, sequence.queries * problem.group};
    return whole.part(index * tile_rows, tile_rows);
  }
};

}  // namespace stretto::abi::attention
