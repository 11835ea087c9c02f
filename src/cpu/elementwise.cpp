#include "cpu/elementwise.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "cpu/elements.hpp"
#include "kernels/common/integers.hpp"
#include "support/text.hpp"

namespace stretto::cpu {

using detail::Op;

void elementwise(const detail::Node& node, const Arguments& arguments, float* out, int64_t count) {
  const float* first = arguments[0];
  const float* second = arguments[1];
  const auto unary = [&](auto function) { std::transform(first, first + count, out, function); };
  const auto binary = [&](auto function) { std::transform(first, first + count, second, out, function); };
  switch (node.op) {
    case Op::Neg: return unary(std::negate<>());
    case Op::Abs: return unary([](float x) { return std::fabs(x); });
    case Op::Exp: return unary([](float x) { return std::exp(x); });
    case Op::Exp2: return unary([](float x) { return std::exp2(x); });
    case Op::Expm1: return unary([](float x) { return std::expm1(x); });
    case Op::Log: return unary([](float x) { return std::log(x); });
    case Op::Log2: return unary([](float x) { return std::log2(x); });
    case Op::Log1p: return unary([](float x) { return std::log1p(x); });
    case Op::Sqrt: return unary([](float x) { return std::sqrt(x); });
    case Op::Reciprocal: return unary([](float x) { return 1 / x; });
    case Op::Rsqrt: return unary([](float x) { return 1 / std::sqrt(x); });
    case Op::Tanh: return unary([](float x) { return std::tanh(double{x}); });
    case Op::Erf: return unary([](float x) { return std::erf(x); });
    case Op::Sin: return unary([](float x) { return std::sin(x); });
    case Op::Cos: return unary([](float x) { return std::cos(x); });
    case Op::Sigmoid: return unary([](float x) { return 1 / (1 + std::exp(-x)); });
    case Op::Relu: return unary([](float x) { return larger(x, 0); });
    case Op::RoundBFloat16: return unary([](float x) { return round_to(DType::BFloat16, x); });
    case Op::RoundFloat16: return unary([](float x) { return round_to(DType::Float16, x); });
    case Op::Floor: return unary([](float x) { return std::floor(x); });
    case Op::Round: return unary([](float x) { return std::nearbyint(x); });
    case Op::Detach: return unary(std::identity());
    case Op::FirstBFloat16: return unary([](float x) { return unpacked(DType::BFloat16, x, 0); });
    case Op::SecondBFloat16: return unary([](float x) { return unpacked(DType::BFloat16, x, 1); });
    case Op::PackBFloat16: return binary([](float x, float y) { return packed(DType::BFloat16, x, y); });
    case Op::FirstFloat16: return unary([](float x) { return unpacked(DType::Float16, x, 0); });
    case Op::SecondFloat16: return unary([](float x) { return unpacked(DType::Float16, x, 1); });
    case Op::PackFloat16: return binary([](float x, float y) { return packed(DType::Float16, x, y); });
    case Op::Add: return binary(std::plus<>());
    case Op::Sub: return binary(std::minus<>());
    case Op::Mul: return binary(std::multiplies<>());
    case Op::Div: return binary(std::divides<>());
    case Op::Pow: return binary([](float x, float y) { return std::pow(x, y); });
    case Op::Maximum: return binary([](float x, float y) { return larger(x, y); });
    case Op::Minimum: return binary([](float x, float y) { return smaller(x, y); });
    case Op::Less: return binary(std::less<>());
    case Op::LessEqual: return binary(std::less_equal<>());
    case Op::Equal: return binary(std::equal_to<>());
    case Op::NotEqual: return binary(std::not_equal_to<>());
    case Op::Where: {
      const float* third = arguments[2];
      for (int64_t i = 0; i < count; ++i) out[i] = first[i] != 0 ? second[i] : third[i];
      return;
    }
    case Op::Integer: {
      // A node's unused arguments are node 0, and its function ignores them.
      const float* third = arguments[2];
      const float* fourth = arguments[3];
      for (int64_t i = 0; i < count; ++i)
        out[i] = abi::integer_function(node.index, first[i], second[i], third[i], fourth[i]);
      return;
    }
    default:
      throw std::logic_error(text("the CPU back end has no operation number ", static_cast<int>(node.op)));
  }
}

void refuse_customs(const std::vector<CustomOp>& customs) {
  if (customs.empty()) return;
  refuse("the custom operation \"", customs.front().expression,
         "\" is CUDA code, but the tensors are on the ",
         "CPU. Move them to a GPU, or in Python give the operation a `cpu` function.");
}

}  // namespace stretto::cpu
