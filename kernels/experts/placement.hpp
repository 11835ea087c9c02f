// Decides where on a stack of saved activations a pass's rows go, if they fit. Host and device code share
// this.
//
// The stack has no state of its own. Each pass gets a ticket, and starts from that of the pass below it. So a
// backward pass that never runs leaks nothing, and a captured graph can replay from any state.
#pragma once

#include "kernels/abi.hpp"

namespace stretto::abi {

struct Ticket {
  long long top;        // The bytes in use, with this pass.
  long long first_row;  // Negative if the rows did not fit.
  long long rows;
};

struct Placement {
  const Ticket* below;  // Null at the bottom.
  Ticket* ticket;
  bool is_new;  // Otherwise the ticket is only read.
  long long row_bytes;
  int stack_rows;
  int pass_rows;
  const int* row_count;

  Index* places;   // Each row's row of the stack, or one past its end.
  int* kept_rows;  // One of these two is zero.
  int* lost_rows;

  /// `workers` share the work.
  constexpr void carry_out(int worker, int workers) const {
    const Ticket found = is_new ? issue() : *ticket;
    const bool is_kept = found.first_row >= 0;
    for (int row = worker; row < pass_rows; row += workers)
      places[row] = is_kept ? found.first_row + row : stack_rows;
    if (worker > 0) return;
    if (is_new) *ticket = found;
    // A call that has failed has no rows, whatever its forward pass had.
    *kept_rows = is_kept && found.rows == *row_count ? *row_count : 0;
    *lost_rows = *row_count - *kept_rows;
  }

 private:
  [[nodiscard]] constexpr Ticket issue() const {
    const long long top = below == nullptr ? 0 : below->top;
    const long long first_row = (top + row_bytes - 1) / row_bytes;
    const long long end_row = first_row + *row_count;
    if (*row_count == 0) return {top, 0, 0};
    if (end_row > stack_rows) return {top, -1, *row_count};
    return {end_row * row_bytes, first_row, *row_count};
  }
};

}  // namespace stretto::abi
