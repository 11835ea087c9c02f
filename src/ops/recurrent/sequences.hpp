// What the operations of stretto/recurrent.hpp share: checks of shapes, and their sequences.
#pragma once

#include "backend/recurrent.hpp"
#include "engine/engine.hpp"
#include "ops/tensor_checks.hpp"
#include "stretto/recurrent.hpp"

namespace stretto::detail {

/// Requires a floating tensor of this rank, whose sizes the kernels can count.
void require_floating(const char* name, const Tensor& tensor, int rank, const char* meaning);
/// Requires these sizes too, unless the tensor is absent.
void require_sizes(const char* name, const std::optional<Tensor>& tensor,
                   std::initializer_list<int64_t> sizes, const char* meaning);
/// Requires that a gradient is absent, or like the tensor `of`.
void require_gradient_of(const char* name, const std::optional<Tensor>& gradient,
                         const std::optional<Tensor>& of);

/// Checks the form of `cu_seqlens`, and returns the number of sequences.
int64_t count_sequences(const std::optional<Tensor>& cu_seqlens, int64_t batch);

/// The allocator sees the last size as the columns.
Tensor with_memory(const char* name, Tensor shape, const Allocator& allocator);

/// The outputs of a call without their memory, whether or not it asks for the final state.
struct OutputShapes {
  Tensor out;
  Tensor final_state;

  [[nodiscard]] RecurrenceOutputs allocate(bool has_final_state, const Allocator& allocator) const;
  void check(const RecurrenceOutputs& outputs) const;
  void check(const RecurrenceUpstream& upstream) const;
};

struct CheckedSequences {
  abi::recurrent::Sequences sequences;
  Buffer starts;
};

/// Only a forward pass `reports` bad boundaries.
CheckedSequences check_sequences(Engine& engine, const std::optional<Tensor>& cu_seqlens, int64_t batch,
                                 int64_t tokens, bool reports);

}  // namespace stretto::detail
