// Guesses the next tokens of each sequence. A guess is kept only if the model then draws that very token, so
// guesses change the speed and never the result.
#pragma once

#include <span>

#include "serve/scheduler.hpp"

namespace stretto::serve {

/// Guesses that a sequence goes on as it did when its last tokens occurred before.
void guess_from_repeats(Work& work);

/// Brings the draft model's cache up to the end of each work, and lets it draw the guesses. It draws with the
/// sequence's own noise, so a draft that has the model's distribution is always right.
void guess_with_draft(const Context& context, Model& draft, const Settings& settings, std::span<Work> works);

}  // namespace stretto::serve
