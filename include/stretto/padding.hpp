// Takes the tokens out of a padded batch, so that layers can run on them alone, and puts their results back.
//
// The batch has T rows, of which N are tokens and the rest are padding.
#pragma once

#include "stretto/context.hpp"
#include "stretto/operation.hpp"

namespace stretto {

/// Where the tokens lie. All three are int64 and contiguous.
struct Padding {
  Matrix tokens;   // N x 1: the row of each token
  Matrix skipped;  // (T - N) x 1: the other rows
  Matrix places;   // T x 1: each row's index among the tokens, or -1
};

/// Copies the rows of the tokens.
struct Unpad {
  Matrix x;  // T x H
  Padding padding;
};

struct UnpadOutputs {
  Matrix y;  // N x H
};

struct UnpadGradients {
  Matrix x;
};

UnpadOutputs allocate_outputs(const Unpad& call, const Allocator& allocate);
void forward(const Context& context, const Unpad& call, const UnpadOutputs& outputs);
/// It reads only the shape of x.
void backward(const Context& context, const Unpad& call, const UnpadOutputs& outputs, const Matrix& d_y,
              const UnpadGradients& gradients);

/// Copies each token back to its row.
struct Repad {
  Matrix x;  // N x H
  Padding padding;
  /// T x H. The padding gets its rows of this, or else zeros. It has no gradient.
  std::optional<Matrix> fill = std::nullopt;
  /// Whether the padding's rows stand in for results that were not computed. A gradient that reaches one of
  /// them then makes that of x NaN, and throws std::invalid_argument: on the CPU at once, and on a GPU from
  /// `check` or a later call.
  bool forbids_gradient = false;
};

struct RepadOutputs {
  Matrix y;  // T x H
};

struct RepadGradients {
  Matrix x;
};

RepadOutputs allocate_outputs(const Repad& call, const Allocator& allocate);
void forward(const Context& context, const Repad& call, const RepadOutputs& outputs);
/// It reads only the shape of x, and no `fill`.
void backward(const Context& context, const Repad& call, const RepadOutputs& outputs, const Matrix& d_y,
              const RepadGradients& gradients);

}  // namespace stretto
