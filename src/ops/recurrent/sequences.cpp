#include "ops/recurrent/sequences.hpp"

#include "engine/fault.hpp"

namespace stretto::detail {

void require_floating(const char* name, const Tensor& tensor, int rank, const char* meaning) {
  require_rank(name, tensor, rank, meaning);
  require_dtype(is_floating(tensor.dtype), "`", name, "` is ", tensor.dtype,
                ", but must be bfloat16, float16 or float32. Cast it.");
  require(std::ranges::max(tensor.sizes) <= kMaxLength, "`", name, "` has shape ", ShapeOf{tensor},
          ", but each size may be at most ", kMaxLength, ". Split the call.");
}

void require_sizes(const char* name, const std::optional<Tensor>& tensor,
                   std::initializer_list<int64_t> sizes, const char* meaning) {
  if (!tensor) return;
  const Tensor wanted = Tensor::contiguous(nullptr, tensor->dtype, sizes);
  require_floating(name, *tensor, wanted.rank, meaning);
  require(std::equal(sizes.begin(), sizes.end(), tensor->sizes.begin()), "`", name, "` has shape ",
          ShapeOf{*tensor}, ", but must have shape ", ShapeOf{wanted}, ", which is ", meaning, ".");
}

void require_gradient_of(const char* name, const std::optional<Tensor>& gradient,
                         const std::optional<Tensor>& of) {
  if (!gradient) return;
  if (!of) refuse("`", name, "` has no gradient, as it is absent.");
  require_like(text("The gradient of `", name, "`"), *gradient, *of);
}

int64_t count_sequences(const std::optional<Tensor>& cu_seqlens, int64_t batch) {
  if (!cu_seqlens) return batch;
  require_boundaries("cu_seqlens", *cu_seqlens);
  require(batch == 1, "`cu_seqlens` divides a batch of one, but the batch is ", batch,
          ". Join its members along the length.");
  return cu_seqlens->sizes[0] - 1;
}

Tensor with_memory(const char* name, Tensor shape, const Allocator& allocator) {
  int64_t rows = 1;
  for (int axis = 0; axis < shape.rank - 1; ++axis) rows *= shape.sizes.at(axis);
  shape.data = allocator({name, std::nullopt, shape.dtype, rows, shape.sizes.at(shape.rank - 1), 0, 0});
  return shape;
}

RecurrenceOutputs OutputShapes::allocate(bool has_final_state, const Allocator& allocator) const {
  return {with_memory("out", out, allocator),
          has_final_state ? std::optional(with_memory("final_state", final_state, allocator)) : std::nullopt};
}

void OutputShapes::check(const RecurrenceOutputs& outputs) const {
  require_like("`out`", outputs.out, out);
  if (outputs.final_state) require_like("`final_state`", *outputs.final_state, final_state);
}

void OutputShapes::check(const RecurrenceUpstream& upstream) const {
  require_gradient_of("out", upstream.out, out);
  require_gradient_of("final_state", upstream.final_state, final_state);
}

CheckedSequences check_sequences(Engine& engine, const std::optional<Tensor>& cu_seqlens, int64_t batch,
                                 int64_t tokens, bool reports) {
  const auto count = static_cast<int>(count_sequences(cu_seqlens, batch));
  if (!cu_seqlens) return {{nullptr, count, static_cast<int>(tokens)}, {}};
  const Buffer memory = engine.allocate(DType::Int32, count + 1, 1);
  int* starts = static_cast<int*>(memory.data);
  const abi::Boundaries given{view_of(cu_seqlens), count + 1, static_cast<int>(tokens)};
  engine.launch(RecurrentWorkParams{
      abi::recurrent::CheckBoundaries{given, starts, reports ? boundary_fault(engine.context()) : nullptr},
      1});
  return {{starts, count, static_cast<int>(tokens)}, memory};
}

}  // namespace stretto::detail
