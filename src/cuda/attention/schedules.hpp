// Chooses the tables that order the attention kernels' loops. See docs/schedules.md.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "cuda/attention/common.hpp"
#include "kernels/attention/loops.hpp"
#include "kernels/sm90/schedule_check.hpp"

namespace stretto::cuda::attention {

using abi::schedule::Table;

/// How much arithmetic each score takes beside the softmax.
enum class ScoreCost { None, Light, Heavy };

/// The class of a function of the scores that has this many elementwise operations.
ScoreCost score_cost(int operations);

/// What the solver was given.
struct SolvedFor {
  bool is_backward;
  int head_size;
  int value_size;
  int block_queries;
  int block_keys;
  ScoreCost cost;

  bool operator==(const SolvedFor&) const = default;
};

struct SolvedTables {
  SolvedFor key;
  Table tables[kBackwardGroups];  // The second is empty if all groups run the first.
};

/// The kinds of table. The first is the default.
constexpr std::array<std::string_view, 4> kScheduleNames = {"solved", "hand", "fa3", "serial"};

/// The tables of that name for a kernel, already checked. An empty name gives the default. The backward pass
/// of wide heads has a table for each consumer group, and every other kernel has one for all.
/// For a race, the name may be one pass's tables themselves, and the other pass then gets the default.
std::vector<Table> tables_for(const ForwardConfig& config, ScoreCost cost, std::string_view name);
std::vector<Table> tables_for(const BackwardConfig& config, ScoreCost cost, std::string_view name);

/// What those tables must compute.
std::vector<abi::schedule::Loop> loops_of(const ForwardConfig& config);
std::vector<abi::schedule::Loop> loops_of(const BackwardConfig& config);

/// The member `kTables` of a kernel's generated struct.
std::string tables_in_source(const std::vector<Table>& tables);

/// Throws std::invalid_argument, with the reason, unless the table computes what its loop means.
void require_legal(const abi::schedule::Schedule& schedule);

}  // namespace stretto::cuda::attention
