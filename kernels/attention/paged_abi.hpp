// What the host tells the tuned kernel of paged attention, and the work items that its blocks take. Host and
// device code share this file.
#pragma once

#include "kernels/attention/abi.hpp"
#include "kernels/attention/paged_tiles.hpp"

namespace stretto::abi::attention {

/// What a consumer needs to know of one row.
struct alignas(16) PagedRow {
  Interval keys;
  int index;  // Among the rows of the results. It is negative if the row does not exist.
  float sink;
};

/// The planner may be one item ahead of the consumers.
constexpr int kPagedQueueStages = 2;

struct PagedConfig {
  Variant variant;
  int groups;  // Consumer warp groups.
  int block_keys;
  bool holds_query;  // In registers.
  /// As in MLA, the values are the keys' first columns. The groups then share 64 rows and divide those
  /// columns.
  bool is_latent;
  bool splits_keys;  // An item takes a part of its tile's keys, and stores its results in fp32.
  /// Each thread uses only the first of its two rows, which halves both the tile and the softmax's time.
  bool halves_rows;
  int query_stages;
  int key_stages;
  int value_stages;
  int code_stages;  // Of FP8 keys and of FP8 values, before they are widened. Zero for a cache of 16 bits.

  [[nodiscard]] constexpr bool widens() const { return code_stages > 0; }
  /// The rows of the products, of which a tile takes all or half.
  [[nodiscard]] constexpr int places() const { return is_latent ? kGroupRows : groups * kGroupRows; }
  [[nodiscard]] constexpr int tile_rows() const { return places() / (halves_rows ? 2 : 1); }
  [[nodiscard]] constexpr int place_of(int row) const { return halves_rows ? row + row / 8 * 8 : row; }
  [[nodiscard]] constexpr int own_columns() const { return variant.value_size / (is_latent ? groups : 1); }
  /// A block of keys is loaded in boxes of this many, each of which lies in one page.
  [[nodiscard]] constexpr int box_rows() const {
    return block_keys % kPageRows == 0 ? kPageRows : kPageRows / 2;
  }
  [[nodiscard]] constexpr int producer_groups() const { return widens() ? 2 : 1; }
  [[nodiscard]] constexpr int threads() const { return (producer_groups() + groups) * kWarpGroupThreads; }
  [[nodiscard]] constexpr int shared_bytes() const {
    constexpr int kRowBytes = sizeof(PagedRow);
    return 2 * (query_stages * places() + key_stages * block_keys) * variant.head_size +
           2 * value_stages * block_keys * variant.value_size +
           code_stages * block_keys * (variant.head_size + variant.value_size + 2 * size_of(DType::Float32)) +
           kPagedQueueStages * places() * kRowBytes + 4 * groups * kStagingBytes + kControlBytes;
  }
};

/// The blocks of keys that one item meets. As in training, they count from the request's first key and run
/// upward, so a row's sums are formed in the same order.
struct KeyBlocks {
  int count;  // Zero once no item is left.
  int first_key;
  int request;
  int kv_head;
  Interval live;      // The keys that any row sees. The memory of the others may hold anything.
  Interval unmasked;  // The blocks, counted from the first, whose every key each row sees.

  /// The page of a key of these blocks, or kNoPage.
  [[nodiscard]] constexpr int page_of(const Requests& requests, int key) const {
    return requests.page(request, key / kPageRows, live);
  }
};

/// One tile of one KV head, with one part of its keys.
struct PagedItem {
  PagedTile tile;
  int kv_head;
  int part;

  /// Later tiles of a request take longer, so they come first.
  static constexpr PagedItem of(const PagedProblem& call, const PagedConfig& config, int parts, int ticket) {
    const int kv_heads = call.problem.kv_heads;
    const int number = call.tiles(config.tile_rows()) - 1 - ticket / parts / kv_heads;
    PagedItem item{call.tile(number, config.tile_rows()), ticket / parts % kv_heads, ticket % parts};
    if (config.splits_keys) {
      const Interval blocks = item.tile.keys().blocks(config.block_keys);
      const int each = ceil_div(blocks.size(), parts);
      const int first = blocks.first + item.part * each;
      item.tile.part_of_keys = {first * config.block_keys, (first + each) * config.block_keys - 1};
    }
    return item;
  }
  static constexpr Index count(const PagedProblem& call, const PagedConfig& config, int parts) {
    return Index{call.tiles(config.tile_rows())} * call.problem.kv_heads * parts;
  }

  [[nodiscard]] constexpr KeyBlocks key_blocks(int block_keys) const {
    const Interval blocks = tile.keys().blocks(block_keys);
    const int first_key = blocks.first * block_keys;
    const Interval common = tile.common_keys();
    // An item that sees nothing takes one masked block, so that the loop has no special case.
    return {max(blocks.size(), 1),
            first_key,
            tile.sequence.batch,
            kv_head,
            tile.keys(),
            {ceil_div(max(common.first - first_key, 0), block_keys),
             max(common.last + 1 - first_key, 0) / block_keys - 1}};
  }

  /// The results of each part follow those of the part before.
  [[nodiscard]] constexpr int result_index(const PagedProblem& call, int row) const {
    if (row >= tile.rows) return -1;
    return part * call.problem.queries * call.problem.heads +
           static_cast<int>(call.row_index(tile, kv_head, row));
  }
};

/// The tensor maps have the axes column, row, head and page. An FP8 cache needs none.
struct PagedParams {
  TensorMap key;
  TensorMap value;
  PagedProblem call;  // If keys are split, its results are those of the parts.
  unsigned* tickets;  // Zero before and after a launch.
  int parts;
  /// As in a decoding step, no earlier kernel writes the tables or the sinks. A block then plans its first
  /// item before it waits for those kernels, and fetches this many blocks of that item's keys and values into
  /// L2.
  bool plans_early;
  int prefetched_blocks;
};

/// Joins the results of the parts, which are dense arrays of [part, row] and [part, row, column] in fp32.
struct MergeParams {
  const float* part_outs;
  const float* part_lses;
  View out;  // It is dense.
  float* lse;
  int parts;
  int rows;
  int columns;
};

}  // namespace stretto::abi::attention
