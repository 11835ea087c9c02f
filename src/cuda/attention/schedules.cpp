#include "cuda/attention/schedules.hpp"

#include <algorithm>
#include <ranges>

#include "cuda/attention/hand_tables.hpp"
#include "cuda/attention/solved_tables.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda::attention {
namespace {

using abi::schedule::Loop;

/// The most operations that count as light. They then take about as long as the softmax's own.
constexpr int kMaxLightOperations = 6;

std::vector<Table> solved_tables(const SolvedFor& key) {
  const auto* found = std::ranges::find(tables::kSolved, key, &SolvedTables::key);
  require(found != std::end(tables::kSolved), "The solver has no table for this attention kernel's tile of ",
          key.block_queries, " x ", key.block_keys, ". Run `make schedules`.");
  return {found->tables, found->tables + (*found->tables[1].body != '\0' ? 2 : 1)};
}

/// Tables that are written out as "PASS;BODY;PROLOGUE;DRAIN", with three more parts for a second table.
struct GivenTables {
  std::vector<std::string> parts;

  [[nodiscard]] std::vector<Table> tables() const {
    std::vector<Table> listed;
    for (size_t i = 1; i + 2 < parts.size(); i += 3)
      listed.push_back({parts[i].c_str(), parts[i + 1].c_str(), parts[i + 2].c_str()});
    return listed;
  }
};

const GivenTables& given_tables(std::string_view written) {
  static Memo<GivenTables> known;
  return known.get(std::string(written), [&] {
    GivenTables given;
    for (const auto& part : std::views::split(written, ';'))
      given.parts.emplace_back(part.begin(), part.end());
    return given;
  });
}

std::vector<Table> unchecked_tables(const ForwardConfig& config, ScoreCost cost, std::string_view name) {
  const Variant& variant = config.variant;
  if (name == "solved")
    return solved_tables(
        {false, variant.head_size, variant.value_size, config.groups * kGroupRows, config.block_keys, cost});
  if (name == "serial") return {tables::kSerialForward};
  return {name == "fa3" ? tables::kFa3Forward : tables::kForward};
}

std::vector<Table> unchecked_tables(const BackwardConfig& config, ScoreCost cost, std::string_view name) {
  const Variant& variant = config.variant;
  if (name == "solved")
    return solved_tables(
        {true, variant.head_size, variant.value_size, config.block_queries, config.block_keys, cost});
  if (config.is_wide()) {
    const bool has_two = config.pieces() == 2 * kBackwardGroups;
    if (name == "serial")
      return {tables::kSerialValues,
              has_two ? tables::kSerialKeysWithTwoPieces : tables::kSerialKeysWithOnePiece};
    // FlashAttention-3 has no order for groups with different roles.
    return {tables::kValues, has_two ? tables::kKeysWithTwoPieces : tables::kKeysWithOnePiece};
  }
  if (name == "serial") return {tables::kSerialBackward};
  if (name == "fa3") return {tables::kFa3Backward};
  const bool starts_with_piece = variant.head_size == 64 || cost == ScoreCost::None;
  return {starts_with_piece ? tables::kBackwardPieceFirst : tables::kBackwardPieceLast};
}

template <class Config>
std::vector<Table> checked_tables(const Config& config, ScoreCost cost, std::string_view name) {
  const bool is_given = name.starts_with(std::is_same_v<Config, ForwardConfig> ? "forward;" : "backward;");
  if (!is_given && (name.empty() || name.starts_with("forward;") || name.starts_with("backward;")))
    name = kScheduleNames.front();
  require(is_given || std::ranges::find(kScheduleNames, name) != kScheduleNames.end(),
          "Attention has no schedule named '", name, "'. Choose 'solved', 'hand', 'fa3' or 'serial'.");
  std::vector<Table> found = is_given ? given_tables(name).tables() : unchecked_tables(config, cost, name);
  const std::vector<Loop> loops = loops_of(config);
  require(found.size() == loops.size(), "This attention kernel takes ", loops.size(), " tables, not ",
          found.size(), ".");
  for (size_t index = 0; index < loops.size(); ++index) require_legal({loops[index], found.at(index)});
  return found;
}

}  // namespace

ScoreCost score_cost(int operations) {
  if (operations == 0) return ScoreCost::None;
  return operations <= kMaxLightOperations ? ScoreCost::Light : ScoreCost::Heavy;
}

std::vector<Table> tables_for(const ForwardConfig& config, ScoreCost cost, std::string_view name) {
  return checked_tables(config, cost, name);
}

std::vector<Table> tables_for(const BackwardConfig& config, ScoreCost cost, std::string_view name) {
  return checked_tables(config, cost, name);
}

std::vector<Loop> loops_of(const ForwardConfig& /*config*/) { return {ForwardLoop::describe()}; }

std::vector<Loop> loops_of(const BackwardConfig& config) {
  if (!config.is_wide()) return {BackwardLoop::describe(config, 0)};
  return {BackwardLoop::describe(config, 0), BackwardLoop::describe(config, 1)};
}

std::string tables_in_source(const std::vector<Table>& tables) {
  std::string source = "  static constexpr abi::schedule::Table kTables[] = {\n";
  for (const Table& table : tables)
    source += text("      {\"", table.body, "\", \"", table.prologue, "\", \"", table.drain, "\"},\n");
  return source + "  };\n";
}

void require_legal(const abi::schedule::Schedule& schedule) {
  const abi::schedule::Refusal refusal = check(schedule);
  if (!refusal.refuses()) return;
  refuse("The table is refused: ", refusal.subject != nullptr ? text("`", refusal.subject, "` ") : "",
         refusal.problem, refusal.object != nullptr ? text(" `", refusal.object, "`") : "", ".");
}

}  // namespace stretto::cuda::attention
