// What an inference engine tells the back end about the calls of its steps.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <utility>
#include <vector>

namespace stretto::detail {

/// Up to this many rows, a product's time goes into reading its weights, and other kernels' into their
/// launch.
constexpr int64_t kFewRows = 256;

/// Calls with few rows then take kernels that are made for those, and that let the next kernel start early.
/// No result changes. Such kernels depend on the number of rows, which is why training does without them.
class Decoding {
 public:
  /// The first address of an allocation, and the one past its last.
  using Range = std::pair<uintptr_t, uintptr_t>;

  /// No kernel of the step writes to the `settled` memory, nor any that is still running when the step
  /// starts. The same goes for the tables and the slots of a paged cache.
  explicit Decoding(const std::vector<Range>& settled = {}) : ends_(settled.begin(), settled.end()) {}

  [[nodiscard]] bool is_settled(const void* data) const {
    const auto address = reinterpret_cast<uintptr_t>(data);
    const auto after = ends_.upper_bound(address);
    return after != ends_.begin() && address < std::prev(after)->second;
  }

 private:
  std::map<uintptr_t, uintptr_t> ends_;
};

}  // namespace stretto::detail
