// The only text of a user's that reaches generated code: a program's name and its custom expressions.
#pragma once

#include <string>

namespace stretto::detail {

/// A name becomes the end of its kernels' names.
void require_name(const std::string& name);

/// Only a single expression may pass: no statement, string, comment or directive.
void require_expression(const std::string& expression);

/// For a message: in quotes, on one line of ASCII, and cut short if it is long.
std::string in_quotes(const std::string& given);

}  // namespace stretto::detail
