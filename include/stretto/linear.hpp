// A GEMM with your own epilogue. `linear` is the short way, and `Linear` also has a derived backward pass.
#pragma once

#include <array>
#include <utility>

#include "stretto/operation.hpp"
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

/// The epilogue that returns its one accumulator unchanged.
Program no_epilogue();

/// `results = epilogue(x * transpose(weight) for each weight, operands)`. With `w_out` it is an MLP: the
/// epilogue has one result, which is multiplied by the transpose of `w_out`.
///
/// A `pick` out of range throws std::out_of_range: on the CPU at once, and on a GPU from `check` or a later
/// call.
struct Linear {
  Matrix x;  // M x K
  /// An N x K matrix for each of the epilogue's accumulators. A quantized one gets no gradient.
  std::vector<Matrix> weights;
  Program epilogue = no_epilogue();
  std::vector<Operand> operands = {};  // NOLINT(*-member-init)
  std::optional<Matrix> w_out = std::nullopt;
  Precision precision = std::nullopt;
  /// Either none, or one for each result. By default an M x N result has the dtype of x, and others are fp32.
  std::vector<DType> result_dtypes = {};  // NOLINT(*-member-init)

  /// Which gradients `backward` will be asked for. The forward pass keeps only what those need.
  bool trains_x_or_weights = false;
  std::vector<bool> trains_operands = {};  // NOLINT(*-member-init)
  bool trains_w_out = false;
  /// The backward pass may read an M x N result that is fp32 or has the dtype of x, instead of computing it
  /// again. This marks the results that it must not read, because they are stored with too few bits.
  std::vector<bool> inexact_results = {};  // NOLINT(*-member-init)
};

struct LinearOutputs {
  std::vector<Matrix> results;
  /// Either none, or an entry for each weight, which is present if the backward pass reads that product.
  std::vector<std::optional<Matrix>> accumulators = {};  // NOLINT(*-member-init)
};

struct LinearGradients {
  std::optional<Matrix> x = std::nullopt;
  /// Each list has either no entries, or one for each weight or operand. A gathered operand has no gradient.
  /// One that repeats has a gradient only if its rows divide M, and it has one row or all N columns.
  std::vector<std::optional<Matrix>> weights = {};   // NOLINT(*-member-init)
  std::vector<std::optional<Matrix>> operands = {};  // NOLINT(*-member-init)
  std::optional<Matrix> w_out = std::nullopt;
  /// Either no entries, or M x N memory in the dtype of x for each weight, which the pass may overwrite in
  /// place of scratch memory. If no other backward pass will follow, pass the forward pass's `accumulators`.
  std::vector<std::optional<Matrix>> spare = {};  // NOLINT(*-member-init)
};

LinearOutputs allocate_outputs(const Linear& call, const Allocator& allocate);
void forward(const Context& context, const Linear& call, const LinearOutputs& outputs);
/// `d_results` has an entry for each result, and an absent one is zero.
void backward(const Context& context, const Linear& call, const LinearOutputs& outputs,
              const std::vector<std::optional<Matrix>>& d_results, const LinearGradients& gradients);

}  // namespace stretto
