// Attention's `score_mod` and `mask_mod`: two small functions that are traced like epilogues.
//
//     const Mod alibi = Mod::trace("alibi", [](mod::Score score, mod::Position at, mod::Table slopes) {
//       return score + slopes(at.head) * to_float(at.key - at.query);
//     });
//     call.score_mod = BoundMod{alibi, {slopes}};
//
// A mod may use the elementwise functions of stretto/value.hpp, and the integers and tables of this file.
#pragma once

#include <optional>

#include "stretto/context.hpp"
#include "stretto/operation.hpp"
#include "stretto/program.hpp"
#include "stretto/tensor.hpp"

namespace stretto {

namespace detail {
class ModState;
struct Integer;
}  // namespace detail

namespace mod {

/// An exact 64-bit integer. As in PyTorch, it wraps around, and a division rounds down.
class Index {
 public:
  Index(int64_t constant);  // NOLINT(google-explicit-constructor): so that `i + 1` reads as maths.
  /// Rounds toward zero.
  static Index from_float(Value x);

  // These are found only through an argument of this type, so they never compete with those of Value.
  friend Value to_float(Index x);
  friend Index operator+(Index x, Index y);
  friend Index operator-(Index x, Index y);
  friend Index operator*(Index x, Index y);
  /// A division by zero gives zero.
  friend Index operator/(Index x, Index y);
  friend Index operator&(Index x, Index y);
  friend Index operator|(Index x, Index y);
  friend Index operator^(Index x, Index y);
  friend Value operator<(Index x, Index y);
  friend Value operator==(Index x, Index y);
  friend Index where(Value condition, Index x, Index y);

  friend Index operator-(Index x) { return 0 - x; }
  friend Index operator%(Index x, Index y) { return x - x / y * y; }
  friend Value operator>(Index x, Index y) { return y < x; }
  friend Value operator<=(Index x, Index y) { return !(y < x); }
  friend Value operator>=(Index x, Index y) { return !(x < y); }
  friend Value operator!=(Index x, Index y) { return !(x == y); }
  friend Index minimum(Index x, Index y) { return where(x < y, x, y); }
  friend Index maximum(Index x, Index y) { return where(x < y, y, x); }
  friend Index abs(Index x) { return maximum(x, -x); }

  /// For the library's own use.
  explicit Index(const detail::Integer& integer);
  [[nodiscard]] detail::Integer words() const;

 private:
  Value low_;
  Value high_;
};

// The parameter types of a mod. It may also take a stretto::Number, which is an entry of BoundMod::numbers.

/// The scaled score, after any soft cap. A `mask_mod` has none.
struct Score : Value {
  Score();
};

/// `query` includes the call's `q_offset`, and both it and `key` restart in each packed sequence.
struct Position {
  Position();

  Index batch;
  Index head;
  Index query;
  Index key;
};

/// An entry of BoundMod::integers.
struct IndexNumber : Index {
  IndexNumber();
};

/// An entry of BoundMod::tables, of any dtype. Read it with an index for each dimension, where a negative one
/// counts from the end. A floating table can get a gradient.
///
/// An index outside the table throws std::out_of_range if it decides a visible score or a mask: on the CPU at
/// once, and on a GPU from `check` or a later call.
class Table {
 public:
  Table();

  template <class... Indices>
  Value operator()(const Indices&... indices) const {
    return value_at({Index(indices)...});
  }
  /// Reads a table of int32 or int64 exactly.
  template <class... Indices>
  [[nodiscard]] Index index(const Indices&... indices) const {
    return index_at({Index(indices)...});
  }

 private:
  [[nodiscard]] Value value_at(const std::vector<Index>& indices) const;
  [[nodiscard]] Index index_at(const std::vector<Index>& indices) const;

  int number_;
};

}  // namespace mod

/// A traced function of one score's position. It is cheap to copy and safe to share between threads.
class Mod {
 public:
  /// Traces a function of the parameter types above, in any order, that returns one Value. A `mask_mod`
  /// returns zero where the query does not see the key. `name` must be an identifier.
  template <class Function>
  static Mod trace(const std::string& name, Function function) {
    return trace_parameters(name, std::function{std::move(function)});
  }
  /// Traces a function that declares its own parameters, by constructing them in order.
  static Mod build(const std::string& name, const std::function<Value()>& function);

 private:
  friend class detail::ModState;
  explicit Mod(detail::ModState* state) : state_(state) {}

  template <class Returned, class... Parameters>
  static Mod trace_parameters(const std::string& name,
                              const std::function<Returned(Parameters...)>& function) {
    return build(name, [&] { return std::apply(function, std::tuple<Parameters...>{Parameters{}...}); });
  }

  detail::ModState* state_;  // Equal mods share one state, which lives as long as the process.
};

/// A mod with its arguments, each kind in the order of its parameters. Changing them compiles nothing.
struct BoundMod {
  Mod mod;
  // NOLINTBEGIN(*-member-init): these let a caller leave out the last fields without a warning.
  std::vector<Tensor> tables = {};
  std::vector<double> numbers = {};
  std::vector<int64_t> integers = {};
  // NOLINTEND(*-member-init)
};

/// For each row of blocks, the first `counts` of its `indices` name blocks of keys.
struct BlockList {
  Tensor counts;   // (B or 1) x (H or 1) x rows of blocks, int32
  Tensor indices;  // The same, with one more dimension.
};

/// The lists of PyTorch's BlockMask. A query sees all keys of a full block, those of a partial block that
/// `mask_mod` admits, and no others.
struct BlockMask {
  BlockList partial;
  std::optional<BlockList> full = std::nullopt;
  int64_t block_queries = 128;
  int64_t block_keys = 128;
};

/// Finds which blocks of a mask are empty, partial or full, without storing the mask. A block that reaches
/// past the last query or key is never full.
struct ClassifyBlocks {
  std::optional<BoundMod> mask_mod;
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t queries = 0;
  int64_t keys = 0;
  int64_t block_queries = 128;
  int64_t block_keys = 128;
};

struct BlockKinds {
  static constexpr int kEmpty = 0;
  static constexpr int kPartial = 1;
  static constexpr int kFull = 2;

  Tensor kinds;  // batch x heads x rows of blocks x columns of blocks, contiguous int32
};

BlockKinds allocate_outputs(const ClassifyBlocks& call, const Allocator& allocate);
void forward(const Context& context, const ClassifyBlocks& call, const BlockKinds& outputs);

}  // namespace stretto
