// The public interface on the CPU, against loops in fp64.
#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <thread>

#include "arena.hpp"
#include "stretto/stretto.hpp"

namespace stretto::test {
namespace {

constexpr DType kF32 = DType::Float32;
const Context kCpu;

/// Each element may be off by its rounding, and by fp32's in the terms that made it.
void expect_near(const Matrix& found, const std::function<double(int64_t, int64_t)>& expected) {
  const double rounding = found.dtype == DType::BFloat16 ? 0x1p-8 : 0x1p-20;
  int64_t wrong = 0;
  for_each_element(found, [&](int64_t row, int64_t column) {
    const double exact = expected(row, column);
    wrong += std::abs(get(found, row, column) - exact) <= rounding * std::abs(exact) + 1e-5 ? 0 : 1;
  });
  EXPECT_EQ(wrong, 0) << "of " << found.rows << " x " << found.columns << " elements";
}

double sum_of(int64_t count, const std::function<double(int64_t)>& term) {
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += term(i);
  return total;
}

void check_residual_norm(const Context& context, DType dtype, int64_t m, int64_t n, int64_t k) {
  Arena arena;
  const Matrix x = arena.random(dtype, m, k);
  const Matrix w = arena.random(dtype, k, n, 0.2).transposed();
  const Matrix residual = arena.random(dtype, m, n + 3).column_range(3, n);
  const Matrix gain = arena.random(kF32, 1, n);
  const Matrix scaled = arena.poisoned(dtype, m, n);
  const Matrix mean_square = arena.poisoned(kF32, m, 1);
  const Matrix column_sum = arena.poisoned(kF32, 1, n);
  const auto epilogue = [](Value product, Value residual, Value gain, Value half) {
    const Value h = product * half + residual;
    return std::tuple{h * gain, mean(h * h), sum(h, Axis::column())};
  };
  linear(context, x, w, epilogue, {scaled, mean_square, column_sum}, residual, gain, 0.5);

  const auto h = [&](int64_t i, int64_t j) { return product_at(x, w, i, j) / 2 + get(residual, i, j); };
  expect_near(scaled, [&](int64_t i, int64_t j) { return h(i, j) * get(gain, 0, j); });
  expect_near(mean_square, [&](int64_t i, int64_t) {
    return sum_of(n, [&](int64_t j) { return h(i, j) * h(i, j); }) / static_cast<double>(n);
  });
  expect_near(column_sum, [&](int64_t, int64_t j) { return sum_of(m, [&](int64_t i) { return h(i, j); }); });
}

TEST(Linear, GivesTheRightAnswerForRaggedAndEmptySizes) {
  for (const auto [m, n, k] : {std::array{1, 1, 1}, {0, 8, 8}, {5, 9, 0}, {131, 17, 5}, {3, 401, 7}}) {
    for (const DType dtype : {kF32, DType::BFloat16}) {
      check_residual_norm(kCpu, dtype, m, n, k);
      check_residual_norm({.force_general_path = true}, dtype, m, n, k);
    }
  }
}

TEST(Linear, RunsOnSeveralThreadsAtOnce) {
  std::vector<std::jthread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back(check_residual_norm, kCpu, kF32, 20 + i, 24, 8);
}

TEST(Run, SumsTermsAlongKAndAddsToItsResult) {
  Arena arena;
  const Term first{arena.random(kF32, 9, 5), {arena.random(kF32, 8, 5), arena.random(kF32, 3, 5)}};
  const Term second{arena.random(kF32, 9, 2), {arena.random(kF32, 8, 2), arena.random(kF32, 3, 2)}};
  const Matrix out = arena.random(kF32, 9, 11);
  const std::vector<double> before = values_of(out);
  run(kCpu, Program::trace("twice", [](Accumulator z) { return 2 * z; }), Product{{first, second}}, {},
      {{out, Store::Add}});
  expect_near(out, [&](int64_t i, int64_t j) {
    const auto z = [&](const Term& term) { return product_at(term.a, term.b[j / 8], i, j % 8); };
    return before[i * 11 + j] + 2 * (z(first) + z(second));
  });
}

TEST(Run, GathersRowsAndGivesZerosOutOfRange) {
  Arena arena;
  const Matrix table = arena.random(kF32, 4, 6);
  const Matrix rows = arena.indices(20, 1, 6);
  set(rows, 0, 0, -1);
  const Matrix out = arena.poisoned(kF32, 20, 6);
  run(kCpu, Program::trace("normalised", [](Tile x) { return softmax(x); }), Shape{20, 6},
      {Operand::gathered(table, rows)}, {out});
  expect_near(out, [&](int64_t i, int64_t j) {
    const auto row = static_cast<int64_t>(get(rows, i, 0));
    const auto weight = [&](int64_t at) { return row >= 0 && row < 4 ? std::exp(get(table, row, at)) : 1; };
    return weight(j) / sum_of(6, weight);
  });
}

TEST(Run, DropoutKeepsItsShareAndFollowsItsSeed) {
  Arena arena;
  const Program program =
      Program::trace("dropped", [](Number seed, Tile x) { return dropout(x, 0.25, seed); });
  const Matrix seed = arena.indices(1, 1, 1);
  const auto dropped = [&](double value) {
    set(seed, 0, 0, value);
    const Matrix out = arena.poisoned(kF32, 100, 100);
    run(kCpu, program, Shape{100, 100}, {seed, 0.75}, {out});
    return values_of(out);
  };
  const std::vector<double> found = dropped(1);
  const auto zeros = std::count(found.begin(), found.end(), 0.0);
  EXPECT_NEAR(static_cast<double>(zeros), 2500, 200);
  EXPECT_EQ(std::count(found.begin(), found.end(), 1.0), 10000 - zeros);
  EXPECT_EQ(dropped(1), found);
  EXPECT_NE(dropped(2), found);
}

TEST(Run, RefusesBadArgumentsBeforeItWrites) {
  Arena arena;
  const Matrix x = arena.random(kF32, 4, 8);
  const Matrix out = arena.random(kF32, 4, 4);
  const std::vector<double> before = values_of(out);
  const Program program = Program::trace("biased", [](Accumulator z, PerColumn bias) { return z + bias; });
  const std::vector<std::function<void()>> calls = {
      [&] {
        run(kCpu, program, Product{{{x, {x.column_range(0, 7)}}}}, {1.0}, {out});
      },
      [&] {
        run(kCpu, program, Product{{{x, {x}}}}, {x.row_range(0, 1)}, {out});
      },
      [&] {
        run(kCpu, program, Product{{{x, {x}}}}, {}, {out});
      },
      [&] {
        run(kCpu, program, Product{{{x, {x}}}}, {1.0}, {out.row_range(0, 3)});
      },
      [&] { run(kCpu, program, Product{}, {1.0}, {out}); },
      [&] {
        run(kCpu, program, Shape{4, 4}, {1.0}, {out});
      },
      [&] { Program::trace("not a name", [](Tile z) { return z; }); },
      [&] { Program::trace("line\nbreak", [](Tile z) { return z; }); },
      [&] { Program::trace(std::string(1025, 'a'), [](Tile z) { return z; }); },
      [&] { Program::trace("statement", [](Tile z) {
              return custom({"x; y", {}}, {z});
            }); },
  };
  for (const std::function<void()>& call : calls)
    EXPECT_THROW(call(), std::invalid_argument) << "call " << &call - calls.data();
  EXPECT_EQ(values_of(out), before);
}

}  // namespace
}  // namespace stretto::test
