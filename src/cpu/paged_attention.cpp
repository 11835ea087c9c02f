// The reference for a paged cache. Each request's keys are gathered and given to attention's own reference,
// so the two agree bit for bit.
#include "backend/paged_attention.hpp"

#include <vector>

#include "backend/attention.hpp"
#include "cpu/elements.hpp"

namespace stretto::cpu {
namespace {

using abi::View;
using abi::attention::Interval;
using abi::attention::kPageRows;
using abi::attention::PagedProblem;
using abi::attention::Pages;
using abi::attention::Sequence;

/// One head of one page.
Matrix matrix_of(const View& view, int page, int head, int columns) {
  return {static_cast<char*>(view.data) + bytes_of(view.dtype, view.offset(page, head, 0)),
          view.dtype,
          kPageRows,
          columns,
          view.row_stride,
          view.column_stride};
}

/// The keys `seen` of one request, or their values, in fp32. Those of a bad page are zero.
Tensor gather(const PagedProblem& call, const Pages& pages, int columns, int request, Interval seen,
              std::vector<float>& memory) {
  const int heads = call.problem.kv_heads;
  memory.assign(static_cast<size_t>(heads) * seen.size() * columns, 0.0F);
  float* values = memory.data();
  for (int head = 0; head < heads; ++head) {
    for (int key = seen.first; key <= seen.last; ++key, values += columns) {
      const int page = call.requests.page(request, key / kPageRows, seen);
      if (page == abi::attention::kNoPage) continue;
      if (!pages.are_quantized()) {
        load_row(matrix_of(pages.values, page, head, columns), key % kPageRows, 0, columns, values);
        continue;
      }
      for (int column = 0; column < columns; ++column)
        values[column] = round_to(call.query.dtype, pages.dequantized(page, head, key % kPageRows, column));
    }
  }
  return Tensor::contiguous(memory.data(), DType::Float32, {1, heads, seen.size(), columns});
}

/// The memory that one request after another uses.
struct Scratch {
  std::vector<float> keys;
  std::vector<float> values;
  std::vector<float> lse;
  std::vector<abi::attention::RowStatistics> statistics;
};

void attend(const PagedProblem& call, Attention dense, const Sequence& sequence, Scratch& scratch) {
  const int64_t heads = call.problem.heads;
  const int64_t queries = sequence.queries;
  const int64_t first_row = sequence.query_start * heads;
  const DType dtype = dense.query.dtype;
  const Interval seen = sequence.keys_of(0, sequence.queries);
  dense.query.data =
      static_cast<char*>(dense.query.data) + bytes_of(dtype, sequence.query_start * dense.query.strides[2]);
  dense.query.sizes[2] = queries;
  dense.key = gather(call, call.key, call.problem.head_size, sequence.batch, seen, scratch.keys);
  dense.value = gather(call, call.value, call.problem.value_size, sequence.batch, seen, scratch.values);

  scratch.lse.resize(heads * queries);
  scratch.statistics.resize(heads * queries);
  void* out = static_cast<char*>(call.out) + bytes_of(dtype, first_row * call.problem.value_size);
  const AttentionOutputs outputs{
      .out = Tensor::contiguous(out, dtype, {1, queries, heads, call.problem.value_size}).transposed(1, 2),
      .lse = Tensor::contiguous(scratch.lse.data(), DType::Float32, {1, heads, queries}),
      .statistics = Tensor::contiguous(scratch.statistics.data(), DType::Float32, {1, heads, queries, 2})};
  launch(Host{}, detail::AttentionForwardParams{dense, outputs, nullptr, nullptr});
  for (int64_t row = 0; row < queries * heads; ++row)
    call.lse[first_row + row] = scratch.lse[row % heads * queries + row / heads];
}

void write_row(const abi::attention::WrittenRows& part, int token, int head, int slot,
               std::vector<float>& values) {
  const int page = slot / kPageRows;
  const int row = slot % kPageRows;
  const View& from = part.from;
  values.resize(part.columns);
  void* first = static_cast<char*>(from.data) + bytes_of(from.dtype, from.offset(token, head, 0));
  load_row({first, from.dtype, 1, part.columns, 0, from.row_stride}, 0, 0, part.columns, values.data());
  if (!part.to.are_quantized()) {
    return store_row(matrix_of(part.to.values, page, head, part.columns), row, 0, part.columns, values.data(),
                     Store::Overwrite);
  }
  unsigned largest = 0;
  for (const float value : values) largest = std::max(largest, abi::magnitude_of(value));
  const float scale = Pages::scale_for(largest);
  part.to.scale(page, head, row) = scale;
  for (int column = 0; column < part.columns; ++column)
    part.to.code(page, head, row, column) = Pages::code_for(values[column], scale);
}

}  // namespace

void launch(Host /*host*/, const detail::PagedAttentionParams& params) {
  const PagedProblem call = detail::problem_of(params);
  for (int request = 0; request <= call.requests.count; ++request) {
    if (!call.requests.check(request)) return;
  }
  const Attention dense = detail::attention_of(params.call);
  Scratch scratch;
  for (int request = 0; request <= call.requests.count; ++request) {
    const Sequence sequence = call.requests.sequence(call.problem.band, request);
    if (sequence.queries > 0) attend(call, dense, sequence, scratch);
  }
}

void launch(Host /*host*/, const abi::attention::WritePagesParams& params) {
  std::vector<float> values;
  for (int token = 0; token < params.tokens; ++token) {
    const int slot = params.slot(token);
    for (int part = 0; part < params.part_count && slot >= 0; ++part) {
      for (int head = 0; head < params.heads; ++head)
        write_row(params.parts[part], token, head, slot, values);
    }
  }
}

}  // namespace stretto::cpu
