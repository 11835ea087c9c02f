// The `sample` function of stretto/sampling.hpp. It runs the two kernels of TokenLogprobs, with the sampler
// between them. The first also stores the logits, and the sampler gives the second its token's logit.
#include "stretto/sampling.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <utility>

#include "backend/diagnostics.hpp"
#include "backend/sampling.hpp"
#include "engine/fault.hpp"
#include "ops/arguments.hpp"
#include "ops/loss/lm_head.hpp"
#include "ops/loss/softmax_statistics.hpp"
#include "support/arithmetic.hpp"

namespace stretto {
namespace detail {

/// What the host must remember of a draw to read its row of results.
// NOLINTNEXTLINE(misc-use-internal-linkage): PendingDraws, which is public, holds these.
struct Asked {
  double temperature;
  int64_t alternatives;
};

namespace {

namespace kernel = abi::sampling;

/// This many rows' logits exist at once.
constexpr int64_t kChunkRows = 256;

/// The columns of the fp32 matrix that is read back. The alternatives' pairs follow the others.
enum Column { kToken, kTargetGap, kLogTotal, kAlternatives };

void check_logits(const Logits& logits, size_t draws) {
  const Matrix labels = Matrix::row_major(nullptr, DType::Int64, logits.x.rows, 1);
  check_lm_head({.x = logits.x,
                 .weight = logits.weight,
                 .target = labels,
                 .bias = logits.bias,
                 .softcap = logits.softcap});
  require(logits.scale >= 1e-6 && logits.scale <= 1e6, "The logits' `scale` is ", logits.scale,
          ", but must be from 1e-6 to 1e6.");
  require(std::cmp_equal(draws, logits.x.rows), "There are ", draws, " draws, but `x` is ", logits.x,
          ". Give one for each row.");
}

void check_draw(const Draw& draw, int64_t vocabulary) {
  check(draw.distribution);
  const int32_t token = draw.token.value_or(0);
  require(token >= 0 && token < vocabulary, "`token` is ", token, ", but must be from 0 to ", vocabulary - 1,
          ".");
  require(draw.alternatives >= 0 && draw.alternatives <= kMaxAlternatives, "`alternatives` is ",
          draw.alternatives, ", but must be from 0 to ", kMaxAlternatives, ".");
  const int64_t words = ceil_div(vocabulary, kernel::kWordBits);
  require(draw.allowed.empty() || count_of(draw.allowed) == words, "`allowed` has ", draw.allowed.size(),
          " words, but must have ", words, ", with a bit for each token.");
  int32_t previous = -1;
  for (const Adjustment& change : draw.adjustments) {
    require(change.token > previous && change.token < vocabulary, "`adjustments` has token ", change.token,
            " after ", previous, ", but they must rise, from 0 to at most ", vocabulary - 1, ".");
    previous = change.token;
  }
}

double temperature_of(const Draw& draw) {
  return draw.distribution.temperature == 0 ? 1 : draw.distribution.temperature;
}

/// The draws in the form that the kernels read.
struct Tables {
  Tables(const Logits& logits, std::span<const Draw> draws) {
    for (const Draw& draw : draws) add(logits, draw);
  }

  void add(const Logits& logits, const Draw& draw) {
    const Distribution& from = draw.distribution;
    const int64_t vocabulary = logits.weight.rows;
    rows.push_back(
        {.seed = draw.seed,
         .position = draw.position,
         .token = draw.token.value_or(kernel::kNoToken),
         .inverse_temperature = from.temperature == 0 ? 0 : static_cast<float>(1 / from.temperature),
         .top_k = static_cast<int>(from.top_k < vocabulary ? from.top_k : 0),
         .top_p = static_cast<float>(from.top_p),
         .log_min_p = static_cast<float>(std::log(from.min_p)),
         .first_adjustment = count_of(adjustments),
         .adjustments = count_of(draw.adjustments),
         .alternatives = static_cast<int>(std::min(draw.alternatives, vocabulary)),
         .first_allowed_word = draw.allowed.empty() ? -1 : count_of(allowed),
         .gain = 1});
    allowed.insert(allowed.end(), draw.allowed.begin(), draw.allowed.end());
    for (const Adjustment& change : draw.adjustments)
      adjustments.push_back({change.token, change.bias, change.repetition, change.penalty});
    // A scale is a smaller cap and a lower temperature. This rounds as TokenLogprobs does when given those.
    const double cap = logits.softcap ? *logits.softcap / logits.scale : 1;
    rows.back().gain = static_cast<float>(cap / (temperature_of(draw) / logits.scale));
  }

  std::vector<kernel::Row> rows;
  std::vector<kernel::Adjustment> adjustments;
  std::vector<uint32_t> allowed;
};

kernel::Floats floats_of(const Matrix& matrix) {
  return {static_cast<float*>(matrix.data), matrix.row_stride};
}

/// Queues the kernels that fill `found`.
void launch(Engine& engine, const Logits& logits, const Tables& tables, const Matrix& found) {
  static const BlockwiseProgram plain = softmax_statistics(false, true);
  static const BlockwiseProgram capped = softmax_statistics(true, true);
  const BlockwiseProgram& program = logits.softcap ? capped : plain;
  const double inverse_cap = logits.softcap ? 1 / (*logits.softcap / logits.scale) : 1;
  const int64_t count = logits.x.rows;
  const int64_t vocabulary = logits.weight.rows;

  const Buffer rows = engine.upload(tables.rows);
  const Buffer adjustments = engine.upload(tables.adjustments);
  const Buffer allowed = engine.upload(tables.allowed);
  // Each upload is a gap in the stream, so the gains come with the rows.
  constexpr int64_t kRowFloats = sizeof(kernel::Row) / sizeof(float);
  const Matrix gains = Matrix::row_major(rows.data, DType::Float32, count, kRowFloats)
                           .column_range(offsetof(kernel::Row, gain) / sizeof(float), 1);
  const int64_t padded = round_up(vocabulary, kernel::kGroupTokens);
  const Buffer raw = engine.allocate(DType::Float32, count, padded);
  const Buffer adjusted = engine.allocate(
      DType::Float32, tables.adjustments.empty() && tables.allowed.empty() ? 0 : count, padded);
  const auto column = [&](Column which) { return found.column_range(which, 1); };

  const std::vector<Buffer> blocks =
      engine.reduce_blocks(program, product(engine.packed(logits.x.dtype, logits.x), {logits.weight}),
                           {logits.bias, double{kernel::kNoToken}, inverse_cap, gains},
                           {Result::padded(raw.column_range(0, vocabulary))});
  engine.launch(SampleParams{{.rows = static_cast<const kernel::Row*>(rows.data),
                              .adjustments = static_cast<const kernel::Adjustment*>(adjustments.data),
                              .allowed = static_cast<const unsigned*>(allowed.data),
                              .vocabulary = static_cast<int>(vocabulary),
                              .inverse_cap = logits.softcap ? static_cast<float>(inverse_cap) : 0,
                              .factor = static_cast<float>(logits.softcap.value_or(logits.scale)),
                              .raw = floats_of(raw),
                              .adjusted = floats_of(adjusted),
                              .tokens = floats_of(column(kToken)),
                              .raw_of_tokens = floats_of(blocks[kRawTargetReduction]),
                              .alternatives = floats_of(column(kAlternatives))},
                             count});
  engine.combine_blocks(program, blocks, {inverse_cap, gains},
                        {std::nullopt, column(kTargetGap), column(kLogTotal), std::nullopt, std::nullopt});
}

Drawn drawn_from(const float* found, Asked asked) {
  Drawn drawn{{static_cast<int32_t>(found[kToken]), found[kTargetGap] - found[kLogTotal]}};
  if (std::isnan(drawn.logprob)) drawn.token = kernel::kNoToken;
  const float* pair = found + kAlternatives;
  for (int place = 0; drawn.is_valid() && place < asked.alternatives; ++place, pair += 2) {
    const auto token = static_cast<int32_t>(pair[0]);
    const auto logprob = static_cast<float>(pair[1] / asked.temperature - found[kLogTotal]);
    drawn.alternatives.push_back({token, token == drawn.token ? drawn.logprob : logprob});
  }
  return drawn;
}

}  // namespace
}  // namespace detail

void check(const Distribution& distribution) {
  const auto [temperature, top_k, top_p, min_p] = distribution;
  require(temperature == 0 || (temperature >= 1e-30 && temperature <= 1e30), "`temperature` is ", temperature,
          ", but must be from 1e-30 to 1e30, or 0 for the likeliest token.");
  require(top_k >= 0, "`top_k` is ", top_k, ", but must be positive, or 0 to keep every token.");
  require(top_p > 0 && top_p <= 1, "`top_p` is ", top_p, ", but must be above 0 and at most 1.");
  require(min_p >= 0 && min_p <= 1, "`min_p` is ", min_p, ", but must be from 0 to 1.");
}

struct PendingDraws::State {
  std::vector<detail::Asked> asked;
  bool is_dry_run = false;
  detail::Buffer found;
  std::unique_ptr<detail::Download> download;
};

PendingDraws::PendingDraws(const Context& context, const Logits& logits, std::span<const Draw> draws)
    : state_(std::make_unique<State>()) {
  detail::check_logits(logits, draws.size());
  int64_t alternatives = 0;
  for (const Draw& draw : draws) {
    detail::check_draw(draw, logits.weight.rows);
    state_->asked.push_back({detail::temperature_of(draw), std::min(draw.alternatives, logits.weight.rows)});
    alternatives = std::max(alternatives, state_->asked.back().alternatives);
  }
  state_->is_dry_run = detail::is_dry_run(context);
  detail::Engine engine(context);
  if (draws.empty()) return;
  state_->found = engine.allocate(DType::Float32, logits.x.rows, detail::kAlternatives + 2 * alternatives);
  const Matrix& found = state_->found;
  for (int64_t first = 0; first < logits.x.rows; first += detail::kChunkRows) {
    Logits chunk = logits;
    chunk.x = logits.x.row_range(first, std::min(detail::kChunkRows, logits.x.rows - first));
    detail::launch(engine, chunk, detail::Tables(chunk, draws.subspan(first, chunk.x.rows)),
                   found.row_range(first, chunk.x.rows));
  }
  state_->download = engine.start_reading(found);
}

PendingDraws::PendingDraws(PendingDraws&& other) noexcept = default;
PendingDraws& PendingDraws::operator=(PendingDraws&& other) noexcept = default;
PendingDraws::~PendingDraws() = default;

// NOLINTNEXTLINE(readability-non-const-parameter): a kernel writes to it.
void PendingDraws::copy_tokens(const Context& context, std::span<const int64_t> rows, int32_t* to) const {
  static const Program program = Program::trace("drawn_tokens", [](PerRow token) { return relu(token); });
  bool are_first = true;
  for (int index = 0; index < count_of(rows); ++index) {
    require(rows[index] >= 0 && rows[index] < count_of(state_->asked), "`rows` has ", rows[index],
            ", but there are only ", state_->asked.size(), " draws.");
    are_first = are_first && rows[index] == index;
  }
  if (rows.empty()) return;
  detail::Engine engine(context);
  const Matrix tokens = state_->found.column_range(detail::kToken, 1);
  const Matrix target = Matrix::row_major(to, DType::Int32, count_of(rows), 1);
  const Shape shape{target.rows, 1};
  if (are_first) return engine.run(program, shape, {tokens.row_range(0, target.rows)}, {target});
  const detail::Buffer indices = engine.upload(std::vector(rows.begin(), rows.end()));
  engine.run(program, shape,
             {Operand::gathered(tokens, Matrix::row_major(indices.data, DType::Int64, target.rows, 1))},
             {target});
}

std::vector<Drawn> PendingDraws::wait() const {
  std::vector<Drawn> drawn;
  if (state_->download) {
    state_->download->wait();
    const auto* found = static_cast<const float*>(state_->download->memory());
    for (int row = 0; row < count_of(state_->asked); ++row)
      drawn.push_back(detail::drawn_from(found + row * state_->found.columns, state_->asked[row]));
  }
  // The device has finished the model's kernels too, so no token leaves here after one of them failed.
  if (!state_->is_dry_run) detail::throw_device_fault();
  return drawn;
}

std::vector<Drawn> sample(const Context& context, const Logits& logits, std::span<const Draw> draws) {
  return PendingDraws(context, logits, draws).wait();
}

}  // namespace stretto
