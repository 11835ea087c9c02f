#include "serve/page_pool.hpp"

#include <utility>

#include "support/arithmetic.hpp"

namespace stretto::serve {

Page PagePool::allocate() {
  Page page = kNoPage;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (count_of(entries_) < size_) {
    page = count_of(entries_);
    entries_.emplace_back();
  } else {
    page = unheld_.front();
    unheld_.pop_front();
    tree_.erase(std::exchange(entries_[page].in_tree, std::nullopt).value());
  }
  entries_[page].holders = 1;
  ++used_;
  return page;
}

void PagePool::hold(Page page) {
  Entry& entry = entries_[page];
  if (entry.holders++ > 0) return;
  unheld_.erase(entry.in_unheld);
  ++used_;
}

void PagePool::release(Page page) {
  Entry& entry = entries_[page];
  if (--entry.holders > 0) return;
  --used_;
  if (entry.in_tree) {
    entry.in_unheld = unheld_.insert(unheld_.end(), page);
  } else {
    free_.push_back(page);
  }
}

std::optional<Page> PagePool::find(const PageKey& key) const {
  const auto found = tree_.find(key);
  return found == tree_.end() ? std::nullopt : std::optional(found->second);
}

void PagePool::publish(Page page, PageKey key) {
  entries_[page].in_tree = tree_.emplace(std::move(key), page).first;
}

}  // namespace stretto::serve
