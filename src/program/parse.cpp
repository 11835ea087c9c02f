#include "program/parse.hpp"

#include <charconv>
#include <map>
#include <variant>

#include "program/integer.hpp"
#include "program/mod.hpp"
#include "program/program_state.hpp"
#include "program/trace.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::detail {
namespace {

std::vector<std::string> split_at(const std::string& whole, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(whole);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

using Defined = std::variant<Value, Integer>;

/// One line of a program's text, whose words are consumed from left to right.
class Line {
 public:
  Line(const std::string& line, const std::vector<Defined>& values)
      : line_(line),
        fields_(split_at(line, '\t')),
        words_(split_at(fields_.empty() ? "" : fields_[0], ' ')),
        values_(values) {}

  const std::string& word() {
    require(!at_end(), "the program line \"", line_, "\" is too short.");
    return words_[next_++];
  }
  [[nodiscard]] bool at_end() const { return next_ == words_.size(); }
  [[nodiscard]] const std::vector<std::string>& fields() const { return fields_; }

  template <class Number>
  Number number() {
    const std::string& digits = word();
    Number parsed{};
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), parsed);
    require(error == std::errc() && end == digits.data() + digits.size(), "the program line \"", line_,
            "\" has \"", digits, "\" where a number belongs.");
    return parsed;
  }

  Values remaining_values() {
    Values found;
    while (!at_end()) found.push_back(next<Value>());
    return found;
  }

  template <class Parameter>
  Parameter next() {
    if constexpr (std::is_same_v<Parameter, Value> || std::is_same_v<Parameter, Integer>) {
      const auto defined = next<Defined>();
      require(std::holds_alternative<Parameter>(defined), "the program line \"", line_,
              "\" mixes up integers and other values.");
      return std::get<Parameter>(defined);
    } else if constexpr (std::is_same_v<Parameter, Defined>) {
      const int index = number<int>();
      require(index >= 0 && index < count_of(values_), "the program line \"", line_,
              "\" uses an undefined value.");
      return values_[index];
    } else if constexpr (std::is_same_v<Parameter, Axis>) {
      const std::string& name = word();
      if (name == "row" || name == "column") return name == "row" ? Axis::row() : Axis::column();
      --next_;
      return Axis::head(number<int>());
    } else {
      return number<Parameter>();
    }
  }

 private:
  const std::string& line_;
  std::vector<std::string> fields_;
  std::vector<std::string> words_;
  const std::vector<Defined>& values_;
  size_t next_ = 0;
};

using Reader = std::function<Defined(Line&)>;

template <class... Parameters, class Returned>
Reader reader(Returned (*function)(Parameters...)) {
  // Braced initialisation evaluates the arguments from left to right.
  return [function](Line& line) {
    return std::apply(function, std::tuple<Parameters...>{line.next<Parameters>()...});
  };
}

Value read_custom(Line& line) {
  const std::vector<std::string>& fields = line.fields();
  require(fields.size() >= 2, "a custom operation has no expression.");
  return custom(CustomOp{fields[1], {fields.begin() + 2, fields.end()}}, line.remaining_values());
}

Value read_load(Op op, Line& line) {
  const int table = line.number<int>();
  std::vector<Integer> indices;
  while (!line.at_end()) indices.push_back(line.next<Integer>());
  return mod_load(op, table, indices);
}

Integer read_integer_load(Line& line) {
  const Value whole = read_load(Op::LoadInteger, line);
  return {whole, whole};
}

Value upstream_of(Value value) {
  // The unique index keeps two placeholders from being merged, even if they are for the same value.
  return Trace::add({.op = Op::Upstream, .extent = Trace::extent(value), .index = Trace::graph().size()});
}

Value with_gradient(Value value, Value input, Value gradient, Value upstream) {
  return Trace::add(Op::WithGradient, {value, input, gradient, upstream});
}

std::map<std::string, Reader, std::less<>> make_readers() {
  std::map<std::string, Reader, std::less<>> readers = {
      {"accumulator", [](Line&) { return Value(Accumulator()); }},
      {"number", [](Line&) { return Value(Number()); }},
      {"per_row", [](Line&) { return Value(PerRow()); }},
      {"per_column", [](Line&) { return Value(PerColumn()); }},
      {"tile", [](Line&) { return Value(Tile()); }},
      {"score", reader(mod_score)},
      {"batch", [](Line&) { return mod_position(ModInput::Batch); }},
      {"head", [](Line&) { return mod_position(ModInput::Head); }},
      {"query", [](Line&) { return mod_position(ModInput::Query); }},
      {"key", [](Line&) { return mod_position(ModInput::Key); }},
      {"index_number", reader(mod_index_number)},
      {"load", [](Line& line) { return read_load(Op::Load, line); }},
      {"integer_load", read_integer_load},
      {"constant", [](Line& line) { return Value(line.number<double>()); }},
      {"custom", read_custom},
      {"gt", reader(stretto::operator>)},
      {"ge", reader(stretto::operator>=)},
      {"logical_not", reader(stretto::operator!)},
      {"logical_and", reader(stretto::operator&&)},
      {"logical_or", reader(stretto::operator||)},
      {"upstream", reader(upstream_of)},
      {"with_gradient", reader(with_gradient)},
      {"integer_operand", reader(integer_operand)},
      {"integer_from_float", reader(to_integer)},
      {"integer_to_float", reader(to_float)},
      {"integer_add", reader(operator+)},
      {"integer_sub", reader(operator-)},
      {"integer_mul", reader(operator*)},
      {"integer_and", reader(operator&)},
      {"integer_or", reader(operator|)},
      {"integer_xor", reader(operator^)},
      {"integer_lt", reader(operator<)},
      {"integer_eq", reader(operator==)},
      {"integer_floor_divide", reader(floor_divide)},
      {"integer_where", reader(where)},
      {"integer_wrapped", reader(wrapped)},
      {"integer_sum", reader(sum)},
      {"integer_amax", reader(amax)},
      {"integer_pick", reader(pick)},
      {"dropout", reader(dropout_at)},
#define STRETTO_READER(function) {#function, reader(stretto::function)}
      STRETTO_READER(pow),
      STRETTO_READER(clamp_min),
      STRETTO_READER(clamp_max),
      STRETTO_READER(leaky_relu),
      STRETTO_READER(sign),
      STRETTO_READER(lerp),
      STRETTO_READER(elu),
      STRETTO_READER(log_sigmoid),
      STRETTO_READER(mish),
      STRETTO_READER(silu),
      STRETTO_READER(gelu),
      STRETTO_READER(gelu_tanh),
      STRETTO_READER(softplus),
      STRETTO_READER(row_index),
      STRETTO_READER(column_index),
      STRETTO_READER(sum),
      STRETTO_READER(mean),
      STRETTO_READER(amax),
      STRETTO_READER(amin),
      STRETTO_READER(logsumexp),
      STRETTO_READER(norm),
      STRETTO_READER(variance),
      STRETTO_READER(standard_deviation),
      STRETTO_READER(normalize),
      STRETTO_READER(softmax),
      STRETTO_READER(log_softmax),
      STRETTO_READER(rms_norm),
      STRETTO_READER(layer_norm),
      STRETTO_READER(pick),
      STRETTO_READER(rotate_half),
      STRETTO_READER(rotate_pairs),
#undef STRETTO_READER
  };
  for (const ElementwiseOp& op : kElementwiseOps) {
    readers.emplace(op.name, [op](Line& line) {
      Values arguments;
      for (int i = 0; i < op.arity; ++i) arguments.push_back(line.next<Value>());
      return Trace::add(op.op, arguments);
    });
  }
  return readers;
}

void read_results(Line& line) {
  while (!line.at_end()) {
    const auto result = line.next<Defined>();
    const Integer* integer = std::get_if<Integer>(&result);
    const Value value = integer != nullptr ? integer->low : std::get<Value>(result);
    Trace::add_output(value, Trace::extent(value));
    if (integer != nullptr) Trace::graph().outputs.back().high_word = Trace::node(integer->high);
  }
}

void read_program(const std::string& source) {
  static const auto readers = make_readers();
  std::vector<Defined> values;
  for (const std::string& source_line : split_at(source, '\n')) {
    Line line(source_line, values);
    const std::string& name = line.word();
    if (name == "return") return read_results(line);
    const auto found = readers.find(name);
    require(found != readers.end(), "the program line \"", source_line, "\" names no known operation.");
    values.push_back(found->second(line));
    require(line.at_end(), "the program line \"", source_line, "\" is too long.");
  }
  refuse("the program has no return line.");
}

}  // namespace

const Program& parse(const std::string& source) {
  static Memo<Program> parsed;
  return parsed.get(source, [&] { return ProgramState::build("epilogue", [&] { read_program(source); }); });
}

const Mod& parse_mod(const std::string& source) {
  static Memo<Mod> parsed;
  return parsed.get(source, [&] { return ModState::build("mod", [&] { read_program(source); }); });
}

}  // namespace stretto::detail
