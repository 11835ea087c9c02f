#pragma once

#include "backend/backend.hpp"

namespace stretto::cuda {

/// Keeps the context's device current for as long as the back end exists.
std::unique_ptr<detail::Backend> make_backend(const Context& context);

}  // namespace stretto::cuda
