// Runs a program on the caller's memory, as a GEMM's epilogue or on its own.
#pragma once

#include <optional>
#include <vector>

#include "stretto/context.hpp"
#include "stretto/matrix.hpp"
#include "stretto/program.hpp"

namespace stretto {

// NOLINTBEGIN(google-explicit-constructor): a call lists its operands and results in plain braces.

/// What a program's operand is bound to. An absent operand is zero, and the work that it feeds is dropped.
struct Operand {
  Operand(std::nullopt_t /*absent*/) {}
  Operand(const Matrix& values) : matrix(values) {}
  Operand(const std::optional<Matrix>& values) : matrix(values) {}
  /// A number may stand for any operand. Changing it compiles nothing.
  Operand(double value) : number(static_cast<float>(value)) {}

  /// A smaller matrix, repeated to fill the problem. Its columns must divide the problem's.
  static Operand repeating(const Matrix& values) {
    Operand operand(values);
    operand.repeats = true;
    return operand;
  }

  /// Row i is row `rows[i]` of `values`, or zeros if there is none. `rows` is M x 1, int64 and contiguous.
  static Operand gathered(const std::optional<Matrix>& values, const Matrix& rows) {
    Operand operand(values);
    operand.indices = rows;
    return operand;
  }

  std::optional<Matrix> matrix;
  std::optional<float> number;
  std::optional<Matrix> indices;
  bool repeats = false;
};

/// Where a program's result goes. An absent result is not computed. Results must not overlap operands.
struct Result {
  Result(std::nullopt_t /*absent*/) {}
  Result(const Matrix& target, Store how = Store::Overwrite) : matrix(target), store(how) {}
  Result(const std::optional<Matrix>& target, Store how = Store::Overwrite) : matrix(target), store(how) {}

  /// The memory between the rows of `target` may be overwritten too. A fused GEMM writes whole units of
  /// 16 bytes, so only with this does a width in between stay off the general path.
  static Result padded(const std::optional<Matrix>& target) {
    Result result(target);
    result.owns_padding = true;
    return result;
  }

  /// Row i's value goes to column `columns[i]` of row i of `target`, if there is one. Of a result with a
  /// value for each element, row i goes to that row instead.
  static Result scattered(const Matrix& target, const Matrix& columns) {
    Result result(target);
    result.indices = columns;
    return result;
  }

  std::optional<Matrix> matrix;
  Store store = Store::Overwrite;
  std::optional<Matrix> indices;
  bool owns_padding = false;
  /// For Stretto's own operations: copies of a tile result in a low-precision format, one along each axis at
  /// most. They need no `matrix`.
  std::vector<Matrix> quantized;
};

// NOLINTEND(google-explicit-constructor)

/// `a` (M x K) times the transpose of each of `b` (N x K). A program with several accumulators divides
/// `b` evenly among them. The matrices of one accumulator lie side by side along N.
struct Term {
  Matrix a;
  std::vector<Matrix> b;
};

/// A sum of terms, which may differ in K alone.
struct Product {
  std::vector<Term> terms;
  /// An int32 on the device that shortens M. Rows past it stay out of reductions and their results are
  /// unspecified, except that a count of zero leaves all per-row and tile results as they were.
  std::optional<Matrix> row_count = std::nullopt;
  /// An int32 on the device that shortens the K of a single term. What lies past it is never read.
  std::optional<Matrix> depth_count = std::nullopt;
};

struct Shape {
  int64_t rows;
  int64_t columns;
};

/// Multiplies, then runs `program` on the accumulators. A warm call generates no code and does not wait
/// for the device, unless a count on the device has to take the general path.
void run(const Context& context, const Program& program, const Product& product,
         const std::vector<Operand>& operands, const std::vector<Result>& results);

/// Runs a program that has no accumulators.
void run(const Context& context, const Program& program, Shape shape, const std::vector<Operand>& operands,
         const std::vector<Result>& results);

}  // namespace stretto
