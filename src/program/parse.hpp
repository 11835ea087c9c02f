// The text format in which a front end passes a traced program to C++.
#pragma once

#include <string>

#include "stretto/attention_mods.hpp"
#include "stretto/program.hpp"

namespace stretto::detail {

/// Each line defines the next value, numbered from 0, and the last lists the results:
///
///     accumulator
///     per_column
///     add 0 1
///     mean 2 row
///     return 2 3
///
/// Parameters are `accumulator`, `number`, `per_row`, `per_column` and `tile`. Functions have the names
/// of stretto/value.hpp and src/program/ops.hpp, and take an axis (`row`, `column` or a head size) last.
/// `constant` takes a decimal number. `custom` is followed by its expression and derivatives, after tabs.
///
/// A line whose name starts with `integer_` calls a function of src/program/integer.hpp, and may define an
/// integer. `upstream V` stands for the gradient of V, and `with_gradient V X G U` is as Op::WithGradient.
const Program& parse(const std::string& source);

/// A mod has the parameters `score`, `batch`, `head`, `query`, `key`, `number` and `index_number`. `load T I
/// J` reads table number T at the integers I and J, and `integer_load` reads an integer. It returns one
/// value.
const Mod& parse_mod(const std::string& source);

}  // namespace stretto::detail
