// The integers and parameters of stretto/attention_mods.hpp, in terms of program/integer.hpp.
#include <algorithm>

#include "program/mod.hpp"

namespace stretto {

using detail::Integer;
using detail::mod_position;
using detail::ModInput;
using detail::Op;
using detail::Trace;

Mod Mod::build(const std::string& name, const std::function<Value()>& function) {
  return detail::ModState::build(name, [&] { Trace::add_output(function(), Extent::Number); });
}

namespace mod {
namespace {

/// A constant of a program is fp32, so a large one is put together from digits.
Integer exact_constant(int64_t value) {
  constexpr int64_t kBase = int64_t{1} << 22;
  const Integer digit = detail::to_integer(static_cast<double>(value % kBase));
  if (value / kBase == 0) return digit;
  return exact_constant(value / kBase) * detail::to_integer(static_cast<double>(kBase)) + digit;
}

Value load(Op op, int table, const std::vector<Index>& indices) {
  std::vector<Integer> words;
  words.reserve(indices.size());
  for (const Index& index : indices) words.push_back(index.words());
  return detail::mod_load(op, table, words);
}

}  // namespace

Index::Index(const Integer& integer) : low_(integer.low), high_(integer.high) {}
Index::Index(int64_t constant) : Index(exact_constant(constant)) {}
Integer Index::words() const { return {low_, high_}; }

Index Index::from_float(Value x) { return Index(detail::to_integer(x)); }
Value to_float(Index x) { return detail::to_float(x.words()); }

Index operator+(Index x, Index y) { return Index(x.words() + y.words()); }
Index operator-(Index x, Index y) { return Index(x.words() - y.words()); }
Index operator*(Index x, Index y) { return Index(x.words() * y.words()); }
Index operator/(Index x, Index y) { return Index(floor_divide(x.words(), y.words())); }
Index operator&(Index x, Index y) { return Index(x.words() & y.words()); }
Index operator|(Index x, Index y) { return Index(x.words() | y.words()); }
Index operator^(Index x, Index y) { return Index(x.words() ^ y.words()); }
Value operator<(Index x, Index y) { return x.words() < y.words(); }
Value operator==(Index x, Index y) { return x.words() == y.words(); }
Index where(Value condition, Index x, Index y) {
  return Index(detail::where(condition, x.words(), y.words()));
}

Score::Score() : Value(detail::mod_score()) {}

Position::Position()
    : batch(mod_position(ModInput::Batch)),
      head(mod_position(ModInput::Head)),
      query(mod_position(ModInput::Query)),
      key(mod_position(ModInput::Key)) {}

IndexNumber::IndexNumber() : Index(detail::mod_index_number()) {}

Table::Table()
    : number_(static_cast<int>(std::ranges::count(Trace::graph().nodes, Op::Table, &detail::Node::op))) {
  Trace::add({.op = Op::Table, .index = number_});
}

Value Table::value_at(const std::vector<Index>& indices) const { return load(Op::Load, number_, indices); }

Index Table::index_at(const std::vector<Index>& indices) const {
  const Value whole = load(Op::LoadInteger, number_, indices);
  return Index(Integer{whole, whole});
}

}  // namespace mod
}  // namespace stretto
