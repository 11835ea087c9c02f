// Hands out the cache's pages, and finds the full pages that hold a given prefix.
//
// Published pages form a tree, whose keys are the tokens themselves, so no hash can collide. Whoever holds a
// page holds its ancestors too, and releases it before them. So the least recently released page is always a
// leaf, and no key outlives the parent that it names.
#pragma once

#include <array>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "stretto/serve.hpp"

namespace stretto::serve {

using Page = int32_t;
constexpr Page kNoPage = -1;

struct PageKey {
  Page parent = kNoPage;
  /// These two are set only for a first page.
  int adapter = 0;
  std::string cache_key;
  std::array<Token, kPageTokens> tokens = {};

  auto operator<=>(const PageKey&) const = default;
};

class PagePool {
 public:
  explicit PagePool(int64_t pages) : size_(pages) {}

  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t used() const { return used_; }
  [[nodiscard]] int64_t cached() const { return static_cast<int64_t>(unheld_.size()); }
  [[nodiscard]] int64_t available() const { return size_ - used_; }

  /// A page must be available. Cached pages are taken last.
  Page allocate();
  void hold(Page page);
  void release(Page page);
  [[nodiscard]] bool is_held(Page page) const { return entries_[page].holders > 0; }

  [[nodiscard]] std::optional<Page> find(const PageKey& key) const;
  /// Lets others find a page that is held. No page may have that key yet.
  void publish(Page page, PageKey key);

 private:
  using Tree = std::map<PageKey, Page>;

  struct Entry {
    int holders = 0;
    std::optional<Tree::iterator> in_tree;
    std::list<Page>::iterator in_unheld;
  };

  int64_t size_;
  int64_t used_ = 0;
  /// It grows as pages are first used, so a large cache costs nothing until then.
  std::vector<Entry> entries_;
  std::vector<Page> free_;
  /// The published pages that nobody holds, from the least recently used on.
  std::list<Page> unheld_;
  Tree tree_;
};

}  // namespace stretto::serve
