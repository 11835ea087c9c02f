// Points in streams that the host can wait for, without waiting for the work that was queued after them.
#pragma once

#include "stretto/context.hpp"

namespace stretto::cuda {

/// Marks the end of the work that is queued on the context's stream, in place of the stream's last mark. In a
/// graph, each replay makes the mark again.
void mark_stream(const Context& context);

/// Waits until every stream has reached its mark.
void wait_for_marks();

}  // namespace stretto::cuda
