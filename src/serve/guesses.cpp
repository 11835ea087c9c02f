#include "serve/guesses.hpp"

#include <algorithm>
#include <utility>

#include "serve/batch_builder.hpp"

namespace stretto::serve {
namespace {

constexpr int kShortestRepeat = 2;
constexpr int kLongestRepeat = 4;

}  // namespace

void guess_from_repeats(Work& work) {
  if (work.max_guesses == 0) return;
  const std::span<const Token> tokens = work.sequence->tokens();
  const int size = count_of(tokens);
  int best_length = kShortestRepeat - 1;
  int best_end = 0;
  for (int end = size - 1; end > 0 && best_length < kLongestRepeat; --end) {
    int length = 0;
    while (length < std::min(end, kLongestRepeat) && tokens[end - 1 - length] == tokens[size - 1 - length])
      ++length;
    if (length <= best_length) continue;
    best_length = length;
    best_end = end;
  }
  if (best_end == 0) return;
  for (int guess = 0; guess < work.max_guesses; ++guess)
    work.guesses.push_back(tokens[best_end + guess % (size - best_end)]);
}

void guess_with_draft(const Context& context, Model& draft, const Settings& settings, std::span<Work> works) {
  std::vector<Work*> pending;
  for (Work& work : works) pending.push_back(&work);
  while (!pending.empty()) {
    BatchBuilder batch(settings);
    std::vector<Work*> guessing;
    for (Work* work : pending) {
      Sequence& sequence = *work->sequence;
      const int end = work->end + count_of(work->guesses);
      batch.add(sequence, work->guesses, std::exchange(sequence.cache.drafted, end), end);
      if (work->max_guesses == 0) continue;
      Draw draw = sequence.next_draw(work->guesses);
      draw.alternatives = 0;
      batch.draw_at(end - 1, std::move(draw));
      guessing.push_back(work);
    }
    const std::vector<Drawn> drawn = batch.start(context, draft).wait();
    pending.clear();
    for (size_t index = 0; index < guessing.size(); ++index) {
      if (!drawn[index].is_valid()) continue;
      Work* work = guessing[index];
      work->guesses.push_back(drawn[index].token);
      if (count_of(work->guesses) < work->max_guesses) pending.push_back(work);
    }
  }
}

}  // namespace stretto::serve
