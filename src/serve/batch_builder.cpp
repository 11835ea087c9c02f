#include "serve/batch_builder.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/text.hpp"

namespace stretto::serve {
namespace {

/// Models and compilers treat a single token as a case of its own, which a second row spares them.
constexpr size_t kMinRows = 2;
/// With a padded table at least this wide, most requests never need another graph.
constexpr size_t kMinPaddedPages = 64;

}  // namespace

void BatchBuilder::add(const Sequence& sequence, std::span<const Token> guesses, int first, int end) {
  for (int position = first; position < end; ++position) {
    const int guess = position - sequence.size();
    batch_.tokens.push_back(guess < 0 ? sequence.tokens()[position] : guesses[guess]);
    batch_.positions.push_back(position);
    batch_.slots.push_back(sequence.cache.pages[position / kPageTokens] * kPageTokens +
                           position % kPageTokens);
  }
  batch_.query_starts.push_back(count_of(batch_.tokens));
  batch_.lengths.push_back(end);
  batch_.states.push_back(sequence.cache.state);
  batch_.adapter = sequence.request().adapter;
  sequences_.push_back(&sequence);
}

void BatchBuilder::draw_at(int position, Draw draw) {
  batch_.outputs.push_back(count_of(batch_.tokens) - (batch_.lengths.back() - position));
  const Sequence* sequence = sequences_.back();
  if (!draw.token && sequence->request().constraint) constrained_.emplace_back(draws_.size(), sequence);
  draws_.push_back(std::move(draw));
}

void BatchBuilder::finish() {
  size_t rows = std::max(batch_.tokens.size(), kMinRows);
  size_t requests = sequences_.size();
  size_t outputs = std::max<size_t>(draws_.size(), 1);
  auto width = static_cast<size_t>(ceil_div(std::ranges::max(batch_.lengths), kPageTokens));
  batch_.is_padded = settings_.pads_small_steps && std::cmp_less_equal(rows, settings_.small_step_tokens);
  if (batch_.is_padded) {
    rows = requests = outputs = std::bit_ceil(rows);
    width = std::bit_ceil(std::max(width, kMinPaddedPages));
  }
  batch_.tokens.resize(rows, 0);
  batch_.positions.resize(rows, 0);
  batch_.slots.resize(rows, -1);
  batch_.query_starts.resize(requests + 1, int32_t{batch_.query_starts.back()});
  batch_.lengths.resize(requests, 0);
  batch_.states.resize(requests, 0);
  batch_.outputs.resize(outputs, 0);
  batch_.page_table.resize(requests * width, 0);
  for (size_t request = 0; request < sequences_.size(); ++request) {
    std::copy_n(sequences_[request]->cache.pages.begin(), ceil_div(batch_.lengths[request], kPageTokens),
                &batch_.page_table[request * width]);
  }
}

PendingDraws BatchBuilder::start(const Context& context, Model& model,
                                 std::function<void(int32_t*)> fill_tokens) {
  batch_.fill_tokens = std::move(fill_tokens);
  finish();
  Logits logits = model.forward(batch_);
  require(logits.x.rows == count_of(batch_.outputs), "The model returned ", logits.x.rows, " rows for ",
          batch_.outputs.size(), " outputs.");
  require(logits.weight.rows == settings_.vocabulary, "The model returned logits for ", logits.weight.rows,
          " tokens, but `vocabulary` is ", settings_.vocabulary,
          ". After resizing a model, make a new engine.");
  for (const auto& [draw, sequence] : constrained_) {
    const Request& request = sequence->request();
    draws_[draw].allowed = request.constraint(sequence->tokens().subspan(request.prompt.size()));
  }
  logits.x = logits.x.row_range(0, count_of(draws_));
  return {context, logits, draws_};
}

}  // namespace stretto::serve
