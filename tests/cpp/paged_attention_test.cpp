// Paged attention through the public headers, and the index arithmetic that the GPU's kernels share with the
// host. The Python tests hold the results to an fp64 reference.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "backend/diagnostics.hpp"
#include "backend/paged_attention.hpp"
#include "kernels/attention/paged_abi.hpp"
#include "operations.hpp"

namespace stretto::test {
namespace {

using abi::attention::Interval;
using abi::attention::KeyBlocks;
using abi::attention::kNoPage;
using abi::attention::PagedConfig;
using abi::attention::PagedItem;
using abi::attention::PagedProblem;
using abi::attention::PageFault;

TEST(PagedAttention, WritesEveryResultFromPagesOfAnyFormat) {
  const Operation plain(paged_decoding, DType::BFloat16, std::nullopt);
  const Operation rounded(paged_decoding, DType::BFloat16, DType::Fp8);
  plain.forward({});
  rounded.forward({});
  for_each_element(plain.result, [&](int64_t row, int64_t column) {
    EXPECT_NEAR(get(rounded.result, row, column), get(plain.result, row, column), 0.2);
  });
  EXPECT_NE(values_of(rounded.result), values_of(plain.result));
}

TEST(PagedAttention, PlansTheTunedKernelOnlyForHopper) {
  for (const int architecture : {80, 90}) {
    const Operation call(paged_decoding, DType::BFloat16, std::nullopt);
    detail::Diagnostics diagnostics{.tuning = {}, .architecture = architecture};
    const std::vector<detail::KernelReport>& kernels = diagnostics.dry_run.emplace();
    call.forward({.device = Device::Cuda, .diagnostics = &diagnostics});
    ASSERT_EQ(kernels.size(), 2);
    EXPECT_EQ(kernels[1].kind == "attention", architecture == 90);
    EXPECT_EQ(kernels[1].fallback_reason.empty(), architecture == 90);
  }
}

bool holds(Interval interval, int index) { return index >= interval.first && index <= interval.last; }

/// The tables of a random call, and a random configuration of the tuned kernel. Each table has an allocation
/// of exactly its size.
class RandomCall {
 public:
  static constexpr int kWidth = 7;

  explicit RandomCall(int seed) : random_(seed) {
    const int count = pick({1, 2, 9});
    const bool is_decoding = pick({0, 0, 1}) == 1;
    starts.resize(count + 1);
    lengths.resize(count);
    for (int request = 0; request < count; ++request) {
      lengths[request] = pick({0, 1, 63, 64, 65, 96, 128, 129, 300, kWidth * 64});
      const int queries = is_decoding ? 1 : pick({0, 1, 2, 16, 17, 70});
      starts[request + 1] =
          starts[request] + (lengths[request] > 0 ? std::min(queries, lengths[request]) : queries);
    }
    table.resize(static_cast<size_t>(count) * kWidth);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, random_);

    const int64_t kv_heads = pick({1, 2});
    const int64_t tokens = starts.back() + (is_decoding ? 0 : pick({0, 1, 40}));
    const Tensor pages = Tensor::contiguous(nullptr, DType::BFloat16, {std::ssize(table), kv_heads, 64, 8});
    PagedAttention call{
        .q = Tensor::contiguous(nullptr, pages.dtype, {tokens, kv_heads * pick({1, 4, 7, 71}), 8}),
        .k_pages = pages,
        .v_pages = pages,
        .page_table = Tensor::contiguous(table.data(), DType::Int32, {count, kWidth}),
        .lengths = Tensor::contiguous(lengths.data(), DType::Int32, {count}),
        .window_left = window};
    if (!is_decoding) call.query_starts = Tensor::contiguous(starts.data(), DType::Int32, {count + 1});
    problem = detail::problem_of(detail::PagedAttentionParams{call, {}, &fault});
    config.groups = pick({1, 2});
    config.block_keys = pick({64, 96, 128});
    config.splits_keys = parts > 1;
  }
  RandomCall(const RandomCall&) = delete;  // Its problem refers to it.

  int pick(std::initializer_list<int> choices) { return std::data(choices)[random_() % choices.size()]; }

  template <class Visit>
  void for_each_item(const Visit& visit) const {
    for (int ticket = 0; ticket < PagedItem::count(problem, config, parts); ++ticket) {
      const PagedItem item = PagedItem::of(problem, config, parts, ticket);
      if (item.tile.rows > 0) visit(item, item.key_blocks(config.block_keys));
    }
  }

  /// These two go by the definition.
  [[nodiscard]] int request_of(int token) const {
    return static_cast<int>(std::ranges::upper_bound(starts, token) - starts.begin()) - 1;
  }
  [[nodiscard]] Interval keys_of(int token) const {
    const int request = request_of(token);
    if (request == std::ssize(lengths) || lengths[request] == 0) return {0, -1};
    const int position = lengths[request] - (starts[request + 1] - token);
    return {std::max(position - window, 0), position};
  }

 private:
  std::mt19937 random_;

 public:
  int window = pick({0, 63, 64, 200, 1 << 30, 1 << 30});
  int parts = pick({1, 1, 2, 5});
  std::vector<int> starts;
  std::vector<int> lengths;
  std::vector<int> table;
  PageFault fault{};
  PagedProblem problem{};
  PagedConfig config{};
};

/// Follows one row through an item's blocks as the kernel does, and returns how many keys it meets.
int keys_met(const RandomCall& call, const PagedItem& item, const KeyBlocks& blocks, int row, int token) {
  const int block_keys = call.config.block_keys;
  const Interval expected = call.keys_of(token);
  const Interval mask = item.tile.keys_of(row);
  int met = 0;
  for (int key = blocks.first_key; key < blocks.first_key + blocks.count * block_keys; ++key) {
    if (!holds(blocks.unmasked, (key - blocks.first_key) / block_keys) && !holds(mask, key)) continue;
    const int page = blocks.page_of(call.problem.requests, key - key % call.config.box_rows());
    if (!holds(expected, key) || !holds(blocks.live, key) ||
        page != call.table.at(call.request_of(token) * RandomCall::kWidth + key / 64))
      return -1000;
    ++met;
  }
  return met;
}

TEST(PagedItems, EachRowMeetsEachOfItsKeysOnceInItsPage) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    const RandomCall call(seed);
    const int heads = call.problem.problem.heads;
    const int rows = call.problem.problem.queries * heads;
    std::vector<int> stores(static_cast<size_t>(rows) * call.parts);
    std::vector<int> keys(rows);
    const int step = rows / 100 + 1;  // Following every row of a large call would take too long.
    call.for_each_item([&](const PagedItem& item, const KeyBlocks& blocks) {
      ASSERT_TRUE(blocks.count > 0 && blocks.first_key % call.config.block_keys == 0);
      for (int row = 0; row < call.config.tile_rows(); ++row) {
        const int index = item.result_index(call.problem, row);
        if (index < 0) continue;
        ++stores.at(index);
        ASSERT_EQ(index % heads / call.problem.problem.group, blocks.kv_head);
        if (index % rows % step == 0)
          keys[index % rows] += keys_met(call, item, blocks, row, index % rows / heads);
      }
    });
    ASSERT_EQ(std::ranges::count(stores, 1), std::ssize(stores));
    for (int row = 0; row < rows; row += step) ASSERT_EQ(keys[row], call.keys_of(row / heads).size()) << row;
    ASSERT_EQ(call.fault.source, PageFault::None);
  }
}

TEST(PagedItems, StayInBoundsWhateverTheTablesHold) {
  constexpr int kMin = std::numeric_limits<int>::min();
  constexpr int kMax = std::numeric_limits<int>::max();
  int faults = 0;
  for (int seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    RandomCall call(seed);
    for (std::vector<int>* entries : {&call.starts, &call.lengths, &call.table}) {
      for (int& entry : *entries)
        entry = call.pick({0, 0, 0, 1}) == 0 ? entry : call.pick({kMin, -1, 3, 449, kMax});
    }
    const abi::attention::Requests& requests = call.problem.requests;
    for (int request = 0; request <= requests.count; ++request) static_cast<void>(requests.check(request));
    call.for_each_item([&](const PagedItem& item, const KeyBlocks& blocks) {
      ASSERT_TRUE(item.tile.token_of(0) >= 0 && item.tile.token_of(item.tile.rows - 1) < requests.tokens);
      ASSERT_TRUE(blocks.live.size() == 0 || blocks.live.last < RandomCall::kWidth * 64);
      for (int key = 0; key < blocks.count * call.config.block_keys; key += call.config.box_rows())
        ASSERT_TRUE(
            holds({kNoPage, requests.pool_pages - 1}, blocks.page_of(requests, blocks.first_key + key)));
    });
    faults += call.fault.source != PageFault::None ? 1 : 0;
  }
  EXPECT_GT(faults, 300);
}

}  // namespace
}  // namespace stretto::test
