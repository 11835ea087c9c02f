// The short way to a fused GEMM: the epilogue is a generic lambda, as it is a plain function in Python.
#pragma once

#include <array>
#include <utility>

#include "stretto/run.hpp"

namespace stretto {

namespace detail {
/// Declares the accumulators, then each operand with the extent that its shape implies.
Values declare_parameters(int accumulators, const std::vector<Operand>& operands);
}  // namespace detail

/// `results = epilogue(x * transpose(weight) for each weight, operands...)`.
///
/// `x` is M x K and each weight N x K. An operand is a number, or a matrix of 1 x 1, M x 1, 1 x N or M x N.
/// The lambda is traced on every call, and compiled whenever it traces differently. So pass numbers that
/// change as operands, rather than capturing them.
template <size_t kWeights, class Epilogue, class... Operands>
void linear(const Context& context, const Matrix& x, const std::array<Matrix, kWeights>& weights,
            const Epilogue& epilogue, const std::vector<Result>& results, const Operands&... operands) {
  const std::vector<Operand> bound = {Operand(operands)...};
  const Program program = Program::build("epilogue", [&] {
    const Values parameters = detail::declare_parameters(kWeights, bound);
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return detail::as_values(epilogue(parameters[kIndex]...));
    }
    (std::make_index_sequence<kWeights + sizeof...(Operands)>());
  });
  run(context, program, Product{{{x, {weights.begin(), weights.end()}}}}, bound, results);
}

template <class Epilogue, class... Operands>
void linear(const Context& context, const Matrix& x, const Matrix& weight, const Epilogue& epilogue,
            const std::vector<Result>& results, const Operands&... operands) {
  linear(context, x, std::array{weight}, epilogue, results, operands...);
}

}  // namespace stretto
