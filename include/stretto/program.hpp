// A program: a few lines of maths, traced once, that runs as a GEMM's epilogue or on its own.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "stretto/value.hpp"

namespace stretto {

using Values = std::vector<Value>;

namespace detail {
class ProgramState;
Value declare_accumulator();
Value declare_operand(Extent extent);

inline Values as_values(Value value) { return {value}; }
inline Values as_values(Values values) { return values; }
template <class... Parts>
Values as_values(const std::tuple<Parts...>& values) {
  return std::apply([](const auto&... value) { return Values{value...}; }, values);
}
}  // namespace detail

/// The parameter types of a traced function. They say what each parameter stands for.
struct Accumulator : Value {
  Accumulator() : Value(detail::declare_accumulator()) {}
};
template <Extent kExtent>
struct OperandOf : Value {
  OperandOf() : Value(detail::declare_operand(kExtent)) {}
};
using Number = OperandOf<Extent::Number>;
using PerRow = OperandOf<Extent::PerRow>;
using PerColumn = OperandOf<Extent::PerColumn>;
using Tile = OperandOf<Extent::Tile>;

/// Knows no sizes, dtypes or device: those come with each call. Cheap to copy and safe to share between
/// threads.
class Program {
 public:
  /// Traces a function of Accumulator, Number, PerRow, PerColumn and Tile parameters that returns a
  /// Value, or several as Values or a tuple. Kernels are named after `name`, which must be an identifier.
  template <class Function>
  static Program trace(const std::string& name, Function function) {
    return trace_parameters(name, std::function{std::move(function)});
  }

  /// Traces a function that declares its own parameters, by constructing them in order.
  static Program build(const std::string& name, const std::function<Values()>& function);

  [[nodiscard]] int accumulators() const;
  [[nodiscard]] const std::vector<Extent>& operands() const;
  [[nodiscard]] const std::vector<Extent>& results() const;

 private:
  friend class detail::ProgramState;
  explicit Program(detail::ProgramState* state) : state_(state) {}

  template <class Returned, class... Parameters>
  static Program trace_parameters(const std::string& name,
                                  const std::function<Returned(Parameters...)>& function) {
    // Braces construct the parameters from left to right.
    return build(name, [&] { return detail::as_values(std::apply(function, std::tuple{Parameters{}...})); });
  }

  detail::ProgramState* state_;  // Equal programs share one state, which lives as long as the process.
};

}  // namespace stretto
