// The parts of the operations' interface that only a C++ caller can reach, and the mistakes that it can make.
#include <gtest/gtest.h>

#include <map>

#include "arena.hpp"
#include "stretto/stretto.hpp"

namespace stretto::test {
namespace {

constexpr DType kF32 = DType::Float32;
const Context kCpu;

testing::AssertionResult is_refused(const std::function<void()>& call, const std::string& words) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return testing::AssertionResult(std::string(error.what()).find(words) != std::string::npos)
           << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class Arguments : public testing::Test {
 protected:
  Arena arena;
  Allocator allocate = arena.allocator();
  Matrix x = arena.random(kF32, 7, 16);
  Matrix weight = arena.random(kF32, 24, 16);
  LmHead head{x, weight, arena.indices(7, 1, 24)};
  Matrix one = arena.random(kF32, 1, 1);
};

TEST_F(Arguments, ShapesNeedNoMemoryAndNameTheTokens) {
  head.x.data = head.weight.data = head.target.data = nullptr;
  std::map<std::string, std::array<int64_t, 4>> found;
  allocate_outputs(CrossEntropy{.head = head, .trains_x = true}, [&](const OutputSpec& spec) {
    found[spec.name] = {spec.rows, spec.columns, spec.rows_per_token, spec.columns_per_token};
    return nullptr;
  });
  EXPECT_EQ(found, (decltype(found){{"loss", {1, 1, 0, 0}},
                                    {"count", {1, 1, 0, 0}},
                                    {"statistics", {3, 7, 0, 1}},
                                    {"early_x", {7, 16, 1, 0}}}));
}

TEST_F(Arguments, OutputsOfOtherArgumentsAreRefused) {
  CrossEntropy loss{head};
  const CrossEntropyOutputs outputs = allocate_outputs(loss, allocate);
  loss.trains_weight = true;
  EXPECT_TRUE(is_refused([&] { forward(kCpu, loss, outputs); }, "`early_weight` is absent"));
  loss = {{x.row_range(0, 5), weight, head.target.row_range(0, 5)}};
  EXPECT_TRUE(is_refused([&] { forward(kCpu, loss, outputs); }, "`statistics` is 3 x 7"));
  EXPECT_TRUE(std::isnan(get(outputs.loss, 0, 0)));
}

TEST_F(Arguments, GradientsMustFitTheirArguments) {
  const CrossEntropy loss{.head = head, .trains_x = true};
  const CrossEntropyOutputs outputs = allocate_outputs(loss, allocate);
  forward(kCpu, loss, outputs);
  const auto asking_for = [&](const LmHeadGradients& gradients) {
    return [&, gradients] { backward(kCpu, loss, outputs, one, gradients); };
  };
  EXPECT_TRUE(is_refused(asking_for({.x = arena.poisoned(kF32, 7, 15)}), "`x` is 7 x 15"));
  EXPECT_TRUE(is_refused(asking_for({.x = arena.poisoned(kF32, 16, 7).transposed()}), "must be contiguous"));
  EXPECT_TRUE(is_refused(asking_for({.bias = arena.poisoned(kF32, 1, 24)}), "`bias`, which is absent"));
  EXPECT_TRUE(is_refused(asking_for({.weight = arena.poisoned(kF32, 24, 16)}), "`trains_weight`"));
}

TEST_F(Arguments, ABackwardPassThatWasNotAnnouncedIsRefused) {
  const Linear linear{x, {weight}, Program::trace("sine", [](Accumulator product) { return sin(product); })};
  const LinearOutputs outputs = allocate_outputs(linear, allocate);
  forward(kCpu, linear, outputs);
  const LinearGradients gradients{arena.poisoned(kF32, 7, 16)};
  EXPECT_TRUE(is_refused([&] { backward(kCpu, linear, outputs, {outputs.results[0]}, gradients); },
                         "`trains_x_or_weights`"));

  const Matrix table = arena.random(kF32, 7, 8);
  const BeforeAttention half{x, std::nullopt, {weight}, {weight}, {weight}, table, table};
  const BeforeAttentionOutputs qkv = allocate_outputs(half, allocate);
  EXPECT_TRUE(is_refused([&] { backward(kCpu, half, qkv, {}, {gradients.x}); }, "`training`"));
}

TEST_F(Arguments, TheListOfTheWeightsGradientsMayBeLeftOut) {
  const Linear linear{.x = x,
                      .weights = {weight},
                      .epilogue = Program::trace("twice", [](Accumulator product) { return 2 * product; }),
                      .trains_x_or_weights = true};
  const LinearOutputs outputs = allocate_outputs(linear, allocate);
  forward(kCpu, linear, outputs);
  const Matrix upstream = arena.random(kF32, 7, 24);
  const Matrix d_x = arena.poisoned(kF32, 7, 16);
  backward(kCpu, linear, outputs, {upstream}, {d_x});
  EXPECT_NEAR(get(d_x, 6, 15), 2 * product_at(upstream, weight.transposed(), 6, 15), 1e-4);
}

TEST_F(Arguments, ARepeatingOperandHasTheRightGradientOrNone) {
  const Program add = Program::trace("add", [](Accumulator product, Tile table) { return product + table; });
  const Matrix upstream = arena.random(kF32, 6, 24);
  const auto gradient_of = [&](int64_t rows, int64_t columns) {
    const Linear linear{.x = x.row_range(0, 6),
                        .weights = {weight},
                        .epilogue = add,
                        .operands = {Operand::repeating(arena.random(kF32, rows, columns))},
                        .trains_operands = {true}};
    const LinearOutputs outputs = allocate_outputs(linear, allocate);
    forward(kCpu, linear, outputs);
    const Matrix gradient = arena.poisoned(kF32, rows, columns);
    backward(kCpu, linear, outputs, {upstream}, {.operands = {gradient}});
    return gradient;
  };
  EXPECT_NEAR(get(gradient_of(3, 24), 1, 5), get(upstream, 1, 5) + get(upstream, 4, 5), 1e-6);
  for (const Shape shape : {Shape{4, 24}, Shape{9, 24}, Shape{3, 12}})
    EXPECT_TRUE(is_refused([&] { gradient_of(shape.rows, shape.columns); }, "its rows must divide M"));
}

TEST_F(Arguments, AResultWithFewerBitsThanAnnouncedIsNotDifferentiated) {
  const Linear linear{.x = x,
                      .weights = {weight},
                      .epilogue = Program::trace("tanh", [](Accumulator product) { return tanh(product); }),
                      .trains_x_or_weights = true};
  const LinearOutputs outputs{{arena.poisoned(DType::BFloat16, 7, 24)}};
  forward(kCpu, linear, outputs);
  const LinearGradients gradients{arena.poisoned(kF32, 7, 16)};
  EXPECT_TRUE(is_refused([&] { backward(kCpu, linear, outputs, {outputs.results[0]}, gradients); },
                         "`result_dtypes`"));
}

TEST_F(Arguments, TheDTypeOfTheResidualsGradientChangesNoOtherGradient) {
  const Matrix square = weight.row_range(0, 16);
  const AfterAttention half{.attention = x,
                            .residual = x,
                            .w_out = {square},
                            .gain = std::nullopt,
                            .w_gate = {square},
                            .w_up = {square},
                            .w_down = {square},
                            .training = true};
  const AfterAttentionOutputs outputs = allocate_outputs(half, allocate);
  forward(kCpu, half, outputs);
  const auto gradients_with = [&](DType dtype) {
    const Matrix d_attention = arena.poisoned(kF32, 7, 16);
    const Matrix d_residual = arena.poisoned(dtype, 7, 16);
    backward(kCpu, half, outputs, x, {d_attention, d_residual});
    return std::pair(values_of(d_attention), get(d_residual, 6, 15));
  };
  const auto wide = gradients_with(kF32);
  const auto narrow = gradients_with(DType::BFloat16);
  EXPECT_EQ(narrow.first, wide.first);
  EXPECT_NEAR(narrow.second, wide.second, std::abs(wide.second) / 256);
}

TEST_F(Arguments, AQuantizedViewThatCannotBeReadIsRefused) {
  const Quantize quantize{MatrixStack::row_major(weight.data, kF32, 2, 12, 16), DType::NvFp4};
  Quantized stored = allocate_outputs(quantize, allocate);
  forward(kCpu, quantize, stored);
  const Matrix codes = stored.weights().first;
  const auto dequantized = [&](const Matrix& view) {
    const Matrix values = arena.poisoned(kF32, view.rows, view.columns);
    dequantize(kCpu, {view}, {values});
    return values;
  };
  const auto multiplying = [&](const Matrix& view) {
    return [&, view] {
      const Linear linear{x.column_range(0, view.columns), {view}};
      forward(kCpu, linear, allocate_outputs(linear, allocate));
    };
  };
  EXPECT_EQ(values_of(dequantized(codes.column_range(1, 15).column_range(1, 8))),
            values_of(dequantized(codes).column_range(2, 8)));
  EXPECT_TRUE(is_refused([&] { dequantized(codes.column_range(1, 8)); }, "middle of a byte"));
  EXPECT_TRUE(is_refused(multiplying(codes.column_range(1, 8)), "middle of a byte"));
  EXPECT_TRUE(is_refused(multiplying(Matrix::row_major(weight.data, DType::Fp8, 24, 16)), "has no scales"));
  stored.outer = x.row_range(0, 2).column_range(0, 1);
  EXPECT_TRUE(is_refused([&] { static_cast<void>(stored.weights()); }, "`outer`"));
}

TEST_F(Arguments, SearchedScalesLowerTheError) {
  const auto error_of = [&](const Quantize& quantize) {
    const Quantized stored = allocate_outputs(quantize, allocate);
    forward(kCpu, quantize, stored);
    const Matrix values = arena.poisoned(kF32, quantize.tensor.first.rows, quantize.tensor.first.columns);
    dequantize(kCpu, stored.weights(), {values});
    double sum = 0;
    for_each_element(values, [&](int64_t row, int64_t column) {
      sum += std::pow(get(values, row, column) - get(quantize.tensor.first, row, column), 2);
    });
    return sum;
  };
  const MatrixStack ragged = MatrixStack::row_major(weight.data, kF32, 1, 10, 37);
  const Matrix identity = arena.poisoned(kF32, 37, 37);
  for_each_element(identity,
                   [&](int64_t row, int64_t column) { set(identity, row, column, row == column ? 1 : 0); });
  Quantize call{.tensor = ragged, .format = DType::NvFp4};
  const double usual = error_of(call);
  call.search = true;
  const double searched = error_of(call);
  EXPECT_LT(searched, usual);
  call.factor = identity;
  EXPECT_EQ(error_of(call), searched);
  call.factor = identity.row_range(0, 36);
  EXPECT_TRUE(is_refused([&] { error_of(call); }, "`factor`"));
}

TEST_F(Arguments, ABadLabelIsThrown) {
  set(head.target, 3, 0, 24);
  const CrossEntropy loss{head};
  EXPECT_THROW(forward(kCpu, loss, allocate_outputs(loss, allocate)), std::out_of_range);
}

TEST_F(Arguments, QuantizedWeightsMultiplyAsTheirValuesDo) {
  for (const DType format : {DType::Fp8, DType::MxFp8, DType::NvFp4}) {
    const Quantize quantize{{weight}, format};
    const Quantized stored = allocate_outputs(quantize, allocate);
    forward(kCpu, quantize, stored);
    const Matrix values = arena.poisoned(kF32, 24, 16);
    dequantize(kCpu, stored.weights(), {values});
    for_each_element(values, [&](int64_t row, int64_t column) {
      const double exact = get(weight, row, column);
      EXPECT_NEAR(get(values, row, column), exact,
                  format == DType::NvFp4 ? 0.6 : std::abs(exact) / 15 + 1e-4);
    });

    const Linear linear{x, {stored.weights().first}};
    const LinearOutputs outputs = allocate_outputs(linear, allocate);
    forward(kCpu, linear, outputs);
    for_each_element(outputs.results[0], [&](int64_t row, int64_t column) {
      EXPECT_NEAR(get(outputs.results[0], row, column), product_at(x, values, row, column), 1e-4);
    });
  }
}

TEST_F(Arguments, AStepOfMuonMovesEachPartAlongItsPolarFactor) {
  const Muon muon{.lr = 0.5, .momentum = 0, .polar = {.dtype = kF32}, .split_rows = {20, 4}};
  const Matrix gradient = arena.random(kF32, 24, 16);
  const std::vector<double> before = values_of(weight);
  muon_step(kCpu, muon, {{{weight}, {gradient}, {arena.random(kF32, 24, 16)}}});

  for (const auto& [first, rows, scaling] : {std::tuple(0, 20, std::sqrt(1.25)), std::tuple(20, 4, 1.0)}) {
    const Polar polar{{gradient.row_range(first, rows)}, muon.polar};
    const PolarOutputs direction = allocate_outputs(polar, allocate);
    forward(kCpu, polar, direction);
    for (int64_t i = 0; i < int64_t{rows} * 16; ++i) {
      const double moved =
          0.95 * before[int64_t{first} * 16 + i] - 0.5 * scaling * get(direction.factors, i / 16, i % 16);
      EXPECT_NEAR(get(weight, first + i / 16, i % 16), moved, 1e-5);
    }
  }
}

TEST_F(Arguments, AStepOfMuonChangesNothingIfAnyArgumentIsBad) {
  const std::vector<double> before = values_of(weight);
  const MuonParameter good{{weight}, {arena.random(kF32, 24, 16)}, {arena.random(kF32, 24, 16)}};
  EXPECT_TRUE(is_refused([&] { muon_step(kCpu, {}, {good, {{x}, {x}, {one}}}); }, "`buffer` is 1 x 1 x 1"));
  EXPECT_TRUE(is_refused([&] { muon_step(kCpu, {.splits = 5}, {good}); }, "`splits` is 5"));
  EXPECT_TRUE(is_refused([&] { muon_step(kCpu, {.lr = -1.0}, {good}); }, "`lr`"));
  EXPECT_EQ(values_of(weight), before);
}

}  // namespace
}  // namespace stretto::test
