// The inference engine: continuous batching over a paged cache, with chunked prefill, a prefix cache,
// preemption and speculation. The caller supplies the model and owns the pages' memory.
//
// If the model gives a token the same bits in any batch, then so does the engine. A request's tokens and
// log-probabilities then depend on nothing but that request.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "stretto/sampling.hpp"

namespace stretto::serve {

constexpr int kPageTokens = 64;

using Token = int32_t;
using RequestId = int64_t;

struct Request {
  std::vector<Token> prompt;
  int64_t max_tokens = 256;
  Distribution distribution = {};
  /// The random numbers depend on these two and on the prompt. Give each copy of a prompt its own `sample`.
  uint64_t seed = 0;
  uint64_t sample = 0;
  std::vector<Token> stop_token_ids = {};   // NOLINT(*-member-init)
  std::map<Token, double> logit_bias = {};  // NOLINT(*-member-init)
  /// These two are subtracted from the logit of a token that has been generated: once, and once for each
  /// time.
  double presence_penalty = 0;
  double frequency_penalty = 0;
  /// Applies as in Adjustment to every token so far, those of the prompt included.
  double repetition_penalty = 1;
  /// Is given the tokens generated so far, and returns Draw::allowed for the next, as a grammar would. It is
  /// called for each token while the model runs, and again if that step fails. Such a request gets no
  /// guesses.
  std::function<std::vector<uint32_t>(std::span<const Token>)> constraint = nullptr;
  /// How many of the likeliest tokens to list beside each token.
  int64_t top_logprobs = 0;
  /// Also reports the log-probability of each of the prompt's tokens after the first.
  bool scores_prompt = false;
  /// Is passed on to the model, which may choose a LoRA adapter by it. All requests of a batch have the same.
  int adapter = 0;
  /// Requests share cached pages only if they agree in this and in their adapter.
  std::string cache_key = {};  // NOLINT(*-member-init)
};

/// `Invalid` means that the model gave NaN or infinity, or that every token was forbidden.
enum class Finish { Stop, Length, Invalid };

/// What one step has added to a request. After a `finish`, the engine has forgotten the request.
struct Update {
  RequestId request = 0;
  std::vector<Drawn> prompt_tokens = {};  // NOLINT(*-member-init)
  std::vector<Drawn> tokens = {};         // NOLINT(*-member-init)
  std::optional<Finish> finish = std::nullopt;
};

/// The tokens of one forward pass, packed into one row. The tables are those of `write_pages` and
/// `paged_attention`. A token of padding has a negative slot, and a request of padding has a length of zero.
struct Batch {
  /// These three have an entry for each token.
  std::vector<int32_t> tokens;
  std::vector<int32_t> positions;
  std::vector<int32_t> slots;
  /// This has one entry more than there are requests.
  std::vector<int32_t> query_starts;
  std::vector<int32_t> lengths;
  /// Where each request keeps its recurrent state: a place from 1 to `step_requests`, or 0 for padding. The
  /// lowest free place is taken first. A request whose length equals its tokens here must start from a zero
  /// state.
  std::vector<int32_t> states;
  /// It is row-major, with a row for each request.
  std::vector<int32_t> page_table;
  /// The rows whose logits are wanted. There is at least one.
  std::vector<int32_t> outputs;
  int adapter = 0;
  /// Its sizes have been rounded up to one of a few shapes, each of which is worth a CUDA graph.
  bool is_padded = false;
  /// It is set only with Settings::runs_ahead, while the device is still drawing the tokens. The model must
  /// then copy `tokens` to the device, and call this with their address before it reads them.
  std::function<void(int32_t*)> fill_tokens = nullptr;
};

class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  /// Queues a forward pass on the stream of the step's context. Each layer must write all the batch's keys
  /// and values before it attends. The result has a row for each of `batch.outputs`, and must stay valid
  /// until the next call.
  virtual Logits forward(const Batch& batch) = 0;
};

struct Settings {
  int64_t vocabulary = 0;
  /// The most tokens that a prompt and its completion may have together.
  int64_t max_length = 0;
  /// The pages of the cache. A draft model needs a cache of its own with as many.
  int64_t pages = 0;
  /// The most tokens and the most requests of one step.
  int64_t step_tokens = 2048;
  int64_t step_requests = 256;
  /// How many tokens to guess ahead for each request. Guesses never take a step past `small_step_tokens`.
  int64_t speculate = 0;
  /// Up to this many tokens, a step's time goes into reading the weights.
  int64_t small_step_tokens = 256;
  /// Pads the batches of such steps. See Batch::is_padded.
  bool pads_small_steps = false;
  /// The model has recurrent states beside its pages. Those cannot go back to an earlier token, so requests
  /// share no pages, and `speculate` must be zero.
  bool has_states = false;
  /// While all requests are decoding, queues each step before it waits for the tokens of the one before. See
  /// Batch::fill_tokens. No result changes. Speculation, penalties and constraints rule it out.
  bool runs_ahead = false;
};

struct Statistics {
  /// The pages and the requests at this moment. A cached page belongs to no request, and is given up on
  /// demand.
  int64_t used_pages = 0;
  int64_t cached_pages = 0;
  int64_t running = 0;
  int64_t waiting = 0;
  /// The rest are totals.
  int64_t steps = 0;
  int64_t computed_tokens = 0;
  int64_t reused_tokens = 0;
  int64_t generated_tokens = 0;
  int64_t preemptions = 0;
  int64_t guesses = 0;
  int64_t accepted_guesses = 0;
};

/// Throws std::invalid_argument if a request is invalid, or if it could not finish even with the cache to
/// itself. Otherwise it returns how many pages the request needs by its end.
int64_t check(const Request& request, const Settings& settings);

/// It is not thread-safe.
class Engine {
 public:
  explicit Engine(const Settings& settings);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Checks a request and queues it. Requests start in the order in which they were added.
  RequestId add(Request request);
  /// Forgets a request and frees its pages. It does nothing if the request has finished.
  void cancel(RequestId request);

  /// Runs one batch, and waits for any draws. A step on another stream must wait for this one's stream.
  /// Guesses come from `draft`, or without one from repeats within each request. If a model throws, the cache
  /// is emptied and no request is lost.
  std::vector<Update> step(const Context& context, Model& model, Model* draft = nullptr);

  /// Empties the cache and gives it a new size, which every unfinished request must fit. Those requests
  /// compute their pages again. Call it when the weights or the cache's memory have changed.
  void reset_cache(int64_t pages);

  [[nodiscard]] Statistics statistics() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace stretto::serve
