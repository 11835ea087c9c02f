// Evaluates a kernel's graph on the CPU, one segment of a row at a time.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.hpp"

namespace stretto::cpu {

float combine(Combine combine, float x, float y);

class Interpreter {
 public:
  Interpreter(const detail::KernelCall& call, int64_t max_columns);

  /// Computes every node for `count` columns of a row, and stores the results. A row reduction covers only
  /// those columns, and a column reduction only this row. `accumulators` point at the values of
  /// `first_column`.
  void run(int64_t row, int64_t first_column, int64_t count, std::span<const float* const> accumulators);

  /// A node's value at each column of the latest segment.
  [[nodiscard]] const float* values(int node) const { return &values_[node * width_]; }

 private:
  float* values(int node) { return &values_[node * width_]; }

  void evaluate(const detail::Node& node, float* out, int64_t count);
  void load(const detail::Bound& operand, Extent extent, float* out, int64_t count) const;
  void reduce(const detail::Node& node, float* out) const;
  void store(const detail::Bound& result, const detail::Output& output) const;

  const detail::KernelCall& call_;
  const detail::Graph& graph_;
  int64_t width_;
  /// A value that is constant along the row is repeated, so no loop has to broadcast.
  std::vector<float> values_;

  int64_t row_ = 0;
  int64_t first_column_ = 0;
  int64_t count_ = 0;
  std::span<const float* const> accumulators_;
};

}  // namespace stretto::cpu
