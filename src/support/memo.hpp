#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <unordered_map>

namespace stretto {

/// A thread-safe table whose entries are made once and never move. Different keys are made in parallel,
/// and an entry whose making threw is tried again by the next caller.
template <class Entry>
class Memo {
 public:
  template <class Make>
  Entry& get(const std::string& key, const Make& make) {
    Slot& slot = find(key);
    const std::lock_guard lock(slot.mutex);
    if (!slot.entry)
      slot.entry.reset(new Entry(make()));  // NOLINT(modernize-make-unique): Entry may not move.
    return *slot.entry;
  }

 private:
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Entry> entry;
  };

  Slot& find(const std::string& key) {
    const std::lock_guard lock(mutex_);
    return slots_[key];
  }

  std::mutex mutex_;
  std::unordered_map<std::string, Slot> slots_;
};

/// Appends the bytes of scalars to a Memo key.
template <class... Parts>
void add_to_key(std::string& key, const Parts&... parts) {
  static_assert((std::is_scalar_v<Parts> && ...), "a struct may hold padding");
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a pointer's own bytes are meant.
  (key.append(reinterpret_cast<const char*>(&parts), sizeof(Parts)), ...);
}

}  // namespace stretto
