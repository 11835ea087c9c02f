// Odd polynomials of a batch of matrices, evaluated on their Gram matrices. See docs/muon.md.
#pragma once

#include <span>
#include <vector>

#include "ops/engine.hpp"

namespace stretto::detail {

/// One step, which takes a singular value s to a s + b s^3 + c s^5.
struct Quintic {
  double a;
  double b;
  double c;
};

/// Steps that share one Gram matrix. With one step in each, this is the plain iteration.
using Segment = std::span<const Quintic>;

/// The fewest segments that are stable in fp16, and of those the most even.
std::vector<Segment> stable_segments(std::span<const Quintic> steps);

/// Matrices of one shape, one below the other.
struct Stack {
  Matrix all;
  int64_t count = 1;

  [[nodiscard]] Shape each() const { return {all.rows / count, all.columns}; }
  [[nodiscard]] Stack range(int64_t first, int64_t members) const {
    return {all.row_range(first * each().rows, members * each().rows), members};
  }
};

/// Holds `count` matrices, padded with zeros to what a batched GEMM takes.
class NewtonSchulz {
 public:
  /// Stored matrices are this many times their value, or most of their elements would be subnormal in fp16.
  static constexpr double kScale = 256;

  NewtonSchulz(Engine& engine, DType dtype, Shape each, int64_t count);

  /// An upper bound on the scratch memory for each matrix.
  static int64_t bytes_each(const Engine& engine, DType dtype, Shape each);

  /// Calls `write(taken, place)` until it has been given room for all of `members` from number `first` on.
  /// `place` is for those from `first + taken` on, which must be written with a norm of at most kScale.
  template <class Write>
  void load(int64_t first, int64_t members, const Write& write) {
    const int64_t step = padded_.rows == each_.rows ? members : 1;
    for (int64_t taken = 0; taken < members; taken += step)
      write(taken,
            Stack{member(x_, first + taken).row_range(0, step * each_.rows).column_range(0, each_.columns),
                  step});
  }

  /// All but the last product.
  void iterate(const std::vector<Segment>& segments);

  /// The last product for the matrices from number `first` on. The accumulator of `program` is kScale times
  /// their result. Its operands are `out` as it was, if `reads_out`, and then `numbers`.
  void finish(const Program& program, int64_t first, const Stack& out, bool reads_out,
              const std::vector<Operand>& numbers);

 private:
  [[nodiscard]] bool is_tall() const { return each_.rows > each_.columns; }
  [[nodiscard]] Matrix member(const Matrix& stack, int64_t index) const {
    return Stack{stack, count_}.range(index, 1).all;
  }
  /// The factor times the matrix, cut to `shape`.
  [[nodiscard]] Product factor_times_x(int64_t index, Shape shape) const;
  void find_factor(Segment steps);
  void run_symmetric(const Program& program, const Matrix& left, const Matrix& right,
                     const std::vector<Operand>& operands, const std::vector<Result>& results);
  Buffer allocate_squares();

  Engine& engine_;
  DType dtype_;
  Shape each_;
  Shape padded_;
  int64_t count_;
  int64_t side_;
  Buffer x_;
  Buffer factor_;    // Q, transposed.
  Buffer diagonal_;  // For each row of a member, its number.
};

}  // namespace stretto::detail
