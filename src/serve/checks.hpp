// The checks of an engine's settings. stretto/serve.hpp declares that of a request.
#pragma once

#include "stretto/serve.hpp"

namespace stretto::serve {

void check(const Settings& settings);

}  // namespace stretto::serve
