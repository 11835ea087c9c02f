// A software pipeline for a loop of wgmma products, as data. Host and device code share this file.
//
// A Loop says what each operation reads and writes. A Table orders the operations, and says how many
// iterations each one lags behind the newest, which is its stage. From those two, `expand` derives what a
// warp group executes: the prologue and the drain, the count of each wait, and where buffers are released.
// docs/schedules.md describes the notation.
#pragma once

namespace stretto::abi::schedule {

constexpr int kMaxOperations = 32;
constexpr int kMaxBuffers = 32;
constexpr int kMaxSteps = 48;
constexpr int kMaxStages = 3;
constexpr int kNone = -1;

/// A set of buffers or of operations, with one bit for each.
using Set = unsigned;

template <class... Members>
constexpr Set set_of(Members... members) {
  return (0U | ... | (1U << static_cast<unsigned>(members)));
}
constexpr bool contains(Set set, int member) { return (set & set_of(member)) != 0; }

/// Registers, or a slot of a ring in shared memory.
struct Buffer {
  const char* name = nullptr;
  int copies = 1;         // How many iterations may use it at once.
  bool is_local = false;  // It does not outlive a pass over the table, so all its users share a stage.
};

enum class Kind {
  Plain,
  Product,  // It runs asynchronously, until a step waits for it.
  Release,  // A table that leaves it out gets it right after the last use of what it writes.
};

enum class Occurs {
  Always,
  ExceptFirst,  // It does no harm in a tile's first iteration, and is left out where that is known.
  OnlyLast,
};

struct Operation {
  const char* name = nullptr;  // Null if the loop lacks this operation.
  Kind kind = Kind::Plain;
  Set reads = 0;
  Set writes = 0;
  int max_stage = 0;
  Occurs occurs = Occurs::Always;
  int counted = kNone;  // The operation whose runs make up this one's Action::age.

  /// An iteration is known to be the last only in the pass after its own.
  [[nodiscard]] constexpr int min_stage() const { return occurs == Occurs::OnlyLast ? 1 : 0; }
  /// A product that adds to its result, except in a tile's first iteration.
  [[nodiscard]] constexpr bool accumulates() const { return kind == Kind::Product && (reads & writes) != 0; }
  [[nodiscard]] constexpr Set conflicts_with(const Operation& other) const {
    return (writes & (other.reads | other.writes)) | (reads & other.writes);
  }
};

/// What a loop means: one iteration after another, each running its operations in this order.
struct Loop {
  Operation operations[kMaxOperations] = {};
  Buffer buffers[kMaxBuffers] = {};
  bool joins_tiles = false;  // A tile's first iteration overlaps the last one of the tile before.
  bool may_take_turns = true;
};

/// Lists of steps, such as "scores output@1 wait(scores)". The last two are normally empty, and then derived.
struct Table {
  const char* body = "";
  const char* prologue = "";  // Replaces the first pass.
  const char* drain = "";     // Here a stage counts back from the end, and the last iteration has stage 1.
};

enum class Verb {
  Run,
  Wait,      // For a product, and so for all that were issued before it.
  TakeTurn,  // The warp groups run what lies between this and PassTurn one after another.
  PassTurn,
  Fence,  // Keeps the assembler from moving the next wait above the arithmetic before it.
};

struct Action {
  Verb verb = Verb::Run;
  int operation = kNone;
  int stage = 0;
  // `expand` fills in the rest.
  bool is_first = false;  // The iteration is known to be its tile's first.
  int age = 0;            // For how many later iterations Operation::counted has already run.
  int pending = 0;        // The products that a wait leaves running.
  Set finished = 0;       // The products that it ends.

  [[nodiscard]] constexpr bool is_turn() const { return verb == Verb::TakeTurn || verb == Verb::PassTurn; }
};

struct Actions {
  Action at[kMaxSteps] = {};
  int size = 0;
  const char* unread = nullptr;  // The step at which parsing failed, if it did.

  [[nodiscard]] constexpr const Action* begin() const { return at; }
  [[nodiscard]] constexpr const Action* end() const { return at + size; }
  constexpr void add(const Action& action) { at[size++] = action; }
  constexpr void insert(int index, const Action& action) {
    for (int i = size++; i > index; --i) at[i] = at[i - 1];
    at[index] = action;
  }
  /// The index of the last such step.
  [[nodiscard]] constexpr int find(Verb verb, int operation = kNone) const {
    for (int i = size - 1; i >= 0; --i) {
      if (at[i].verb == verb && at[i].operation == operation) return i;
    }
    return kNone;
  }
};

/// One pass over a table. Each kind is a copy of the loop's body in the kernel.
struct Part {
  enum Kind {
    Prologue,  // Pass number `index`, in which only the stages up to `index` have an iteration.
    Steady,
    Seam,   // Stage 0 begins a tile, and stage 1 ends the one before.
    Drain,  // All that is left of the iteration that lies `index` from the end. The oldest goes first.
  };
  Kind kind;
  int index = 0;
};

}  // namespace stretto::abi::schedule
