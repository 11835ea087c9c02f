// Shows the attention kernels' loops and tables to the schedule solver, the checker's tests and the
// simulation.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "binding/operation.hpp"
#include "cuda/attention/plan.hpp"
#include "support/text.hpp"

namespace stretto::binding {
namespace {

namespace attention = cuda::attention;
namespace schedule = abi::schedule;

using Names = std::vector<std::string>;
/// The three lists of a schedule::Table.
using TableText = std::tuple<std::string, std::string, std::string>;

struct NamedOperation {
  std::string name;
  std::string kind;
  std::string occurs;
  Names reads;
  Names writes;
  int max_stage;
};

struct NamedAction {
  std::string verb;
  std::string operation;
  int stage;
  int age;
  int pending;
};

template <class Enum>
const char* name_among(std::initializer_list<const char*> names, Enum value) {
  return std::data(names)[static_cast<int>(value)];
}

class ScheduledLoop {
 public:
  explicit ScheduledLoop(const schedule::Loop& loop) : loop_(loop) {}

  std::vector<NamedOperation> operations() const {
    std::vector<NamedOperation> found;
    for (const schedule::Operation& each : loop_.operations) {
      if (each.name == nullptr) continue;
      found.push_back({each.name, name_among({"plain", "product", "release"}, each.kind),
                       name_among({"always", "except_first", "only_last"}, each.occurs),
                       buffers_in(each.reads), buffers_in(each.writes), each.max_stage});
    }
    return found;
  }

  std::map<std::string, std::tuple<int, bool>> buffers() const {
    std::map<std::string, std::tuple<int, bool>> found;
    for (const schedule::Buffer& each : loop_.buffers) {
      if (each.name != nullptr) found[each.name] = {each.copies, each.is_local};
    }
    return found;
  }

  void check(const TableText& table) const { attention::require_legal(read(table)); }

  std::vector<NamedAction> steady(const TableText& table) const {
    return named(read(table).expand({schedule::Part::Steady}));
  }

  std::vector<std::tuple<int, std::vector<NamedAction>>> passes(const TableText& table, int iterations,
                                                                schedule::Set seams) const {
    require(iterations >= 0 && iterations < 32, "A run must have 0 to 31 iterations.");
    const schedule::Schedule parsed = read(table);
    std::vector<std::tuple<int, std::vector<NamedAction>>> found;
    for_each_pass(parsed, iterations, seams, [&](schedule::Part part, int pass) {
      found.emplace_back(pass, named(parsed.expand(part)));
    });
    return found;
  }

 private:
  schedule::Schedule read(const TableText& table) const {
    return {loop_, {std::get<0>(table).c_str(), std::get<1>(table).c_str(), std::get<2>(table).c_str()}};
  }

  Names buffers_in(schedule::Set set) const {
    Names names;
    for (int index = 0; index < schedule::kMaxBuffers; ++index) {
      if (schedule::contains(set, index)) names.emplace_back(loop_.buffers[index].name);
    }
    return names;
  }

  std::vector<NamedAction> named(const schedule::Actions& actions) const {
    std::vector<NamedAction> found;
    for (const schedule::Action& each : actions) {
      found.push_back({name_among({"run", "wait", "take_turn", "pass_turn", "fence"}, each.verb),
                       each.operation > schedule::kNone ? loop_.operations[each.operation].name : "",
                       each.stage, each.age, each.pending});
    }
    return found;
  }

  schedule::Loop loop_;
};

std::map<std::string, int> sizes_of(const attention::ForwardConfig& config) {
  return {{"head_size", config.variant.head_size},
          {"value_size", config.variant.value_size},
          {"groups", config.groups},
          {"block_queries", config.groups * attention::kGroupRows},
          {"block_keys", config.block_keys},
          {"key_stages", config.key_stages},
          {"value_stages", config.value_stages},
          {"holds_query", config.holds_query ? 1 : 0}};
}

std::map<std::string, int> sizes_of(const attention::BackwardConfig& config) {
  return {{"head_size", config.variant.head_size},     {"value_size", config.variant.value_size},
          {"groups", attention::kBackwardGroups},      {"block_queries", config.block_queries},
          {"block_keys", config.block_keys},           {"query_stages", config.query_stages},
          {"gradient_stages", config.gradient_stages}, {"held_columns", config.held_columns}};
}

/// A soft cap stands for the light class of cost, and dropout for the heavy one.
class ScheduledKernel {
 public:
  ScheduledKernel(bool is_backward, int head_size, int value_size, int cost)
      : cost_(static_cast<attention::ScoreCost>(cost)) {
    attention::Variant variant{};
    variant.dtype = DType::BFloat16;
    variant.head_size = head_size;
    variant.value_size = value_size;
    variant.has_softcap = cost_ == attention::ScoreCost::Light;
    variant.has_dropout = cost_ == attention::ScoreCost::Heavy;
    if (is_backward) {
      config_ = attention::backward_config(variant);
    } else {
      config_ = attention::forward_config(variant);
    }
  }

  std::map<std::string, int> sizes() const {
    return std::visit([](const auto& config) { return sizes_of(config); }, config_);
  }

  std::vector<ScheduledLoop> loops() const {
    const auto found = std::visit([](const auto& config) { return attention::loops_of(config); }, config_);
    return {found.begin(), found.end()};
  }

  std::vector<TableText> tables(const std::string& name) const {
    std::vector<TableText> found;
    const auto look_up = [&](const auto& config) { return attention::tables_for(config, cost_, name); };
    for (const schedule::Table& each : std::visit(look_up, config_))
      found.emplace_back(each.body, each.prologue, each.drain);
    return found;
  }

 private:
  attention::ScoreCost cost_;
  std::variant<attention::ForwardConfig, attention::BackwardConfig> config_;
};

void bind(nb::module_& module) {
  nb::class_<NamedOperation>(module, "ScheduledOperation")
      .def_ro("name", &NamedOperation::name)
      .def_ro("kind", &NamedOperation::kind)
      .def_ro("occurs", &NamedOperation::occurs)
      .def_ro("reads", &NamedOperation::reads)
      .def_ro("writes", &NamedOperation::writes)
      .def_ro("max_stage", &NamedOperation::max_stage);
  nb::class_<NamedAction>(module, "ScheduledAction")
      .def_ro("verb", &NamedAction::verb)
      .def_ro("operation", &NamedAction::operation)
      .def_ro("stage", &NamedAction::stage)
      .def_ro("age", &NamedAction::age)
      .def_ro("pending", &NamedAction::pending);
  nb::class_<ScheduledLoop>(module, "ScheduledLoop")
      .def_prop_ro("operations", &ScheduledLoop::operations)
      .def_prop_ro("buffers", &ScheduledLoop::buffers)
      .def("check", &ScheduledLoop::check)
      .def("steady", &ScheduledLoop::steady)
      .def("passes", &ScheduledLoop::passes);
  nb::class_<ScheduledKernel>(module, "ScheduledKernel")
      .def(nb::init<bool, int, int, int>())
      .def_prop_ro("sizes", &ScheduledKernel::sizes)
      .def_prop_ro("loops", &ScheduledKernel::loops)
      .def("tables", &ScheduledKernel::tables);
  module.attr("SCHEDULE_NAMES") = Names(attention::kScheduleNames.begin(), attention::kScheduleNames.end());
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
