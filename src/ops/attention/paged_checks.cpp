#include "ops/attention/paged_checks.hpp"

#include "backend/paged_attention.hpp"
#include "ops/attention/checks.hpp"
#include "ops/tensor_checks.hpp"

namespace stretto::detail {
namespace {

/// The keys or the values of a cache, with the names of their two arguments.
struct NamedPages {
  const char* name;
  const char* scales_name;
  const Tensor& pages;
  const std::optional<Tensor>& scales;
};

void require_tokens(const char* name, const Tensor& tensor) {
  require_rank(name, tensor, 3, "[tokens, heads, head size]");
  require_dtype(is_floating(tensor.dtype), "`", name, "` is ", tensor.dtype,
                ", but must be bfloat16, float16 or float32. Cast it.");
  require(tensor.sizes[0] <= kMaxLength && tensor.sizes[1] <= kMaxLength &&
              tensor.sizes[0] * tensor.sizes[1] <= kMaxRows,
          "`", name, "` has shape ", ShapeOf{tensor}, ", but may have at most ", kMaxLength,
          " tokens and at most ", kMaxRows, " rows in all. Split the call.");
}

void require_table(const char* name, const Tensor& table, int rank, const char* meaning) {
  require_rank(name, table, rank, meaning);
  require_dtype(table.dtype == DType::Int32, "`", name, "` is ", table.dtype,
                ", but must be int32. Cast it.");
}

void check_pages(const NamedPages& named) {
  const auto& [name, scales_name, pages, scales] = named;
  require_rank(name, pages, 4, "[pages, key heads, 64, head size]");
  const auto& [count, heads, rows, columns] = pages.sizes;
  require(rows == kPageTokens, "`", name, "` has shape ", ShapeOf{pages}, ", but must be [pages, key heads, ",
          kPageTokens, ", head size]. If its heads lie inside its tokens, pass its `transpose(1, 2)`.");
  require(count <= kMaxRows && heads > 0 && columns > 0 && columns <= kMaxHeadSize, "`", name, "` has shape ",
          ShapeOf{pages}, ", but needs at most ", kMaxRows,
          " pages and at least one head, of a size from 1 to ", kMaxHeadSize, ".");
  if (pages.dtype != DType::Fp8) {
    require_dtype(is_floating(pages.dtype), "`", name, "` is ", pages.dtype,
                  ", but must be bfloat16, float16, float32 or float8_e4m3fn.");
    require(!scales, "`", scales_name, "` is given, but `", name, "` is ", pages.dtype,
            ". Only float8_e4m3fn pages have scales, so leave it out.");
    return;
  }
  require(scales.has_value(), "`", name, "` is float8_e4m3fn, so it needs `", scales_name,
          "`. Pass a float32 tensor of [", count, ", ", heads, ", ", rows, "].");
  require_like(text('`', scales_name, '`'), *scales,
               Tensor::contiguous(nullptr, DType::Float32, {count, heads, rows}));
}

void require_one_pool(const Tensor& k_pages, const Tensor& v_pages) {
  require(v_pages.sizes[0] == k_pages.sizes[0] && v_pages.sizes[1] == k_pages.sizes[1],
          "`v_pages` has shape ", ShapeOf{v_pages},
          ", but must have the pages and the heads of `k_pages`, which has shape ", ShapeOf{k_pages}, ".");
  require_dtype(v_pages.dtype == k_pages.dtype, "`v_pages` is ", v_pages.dtype, ", but `k_pages` is ",
                k_pages.dtype, ". Give them one dtype.");
}

void check_tables(const PagedAttention& call) {
  require_table("page_table", call.page_table, 2, "[requests, pages of a request]");
  require_table("lengths", call.lengths, 1, "[requests]");
  const int64_t requests = call.page_table.sizes[0];
  const int64_t tokens = call.q.sizes[0];
  require(call.page_table.sizes[1] <= kMaxLength / kPageTokens, "`page_table` has shape ",
          ShapeOf{call.page_table}, ", but a request may have at most ", kMaxLength / kPageTokens,
          " pages. Pass fewer of its columns.");
  require(call.lengths.sizes[0] == requests, "`lengths` has ", call.lengths.sizes[0],
          " entries, but `page_table` has ", requests, " rows. Give each request one of both.");
  if (call.query_starts) {
    require_table("query_starts", *call.query_starts, 1, "[requests + 1] running sums, such as [0, 5, 6]");
    require(call.query_starts->sizes[0] == requests + 1, "`query_starts` has ", call.query_starts->sizes[0],
            " entries, but must have one more than the ", requests, " rows of `page_table`.");
  } else {
    require(tokens == requests, "`q` has ", tokens, " tokens, but `page_table` has ", requests,
            " rows. Unless each request has one query, pass `query_starts`.");
  }
  // Each request may leave a tile of up to 256 rows almost empty, and the tiles' rows are counted in an int.
  const double rows = static_cast<double>(call.q.sizes[1]) * static_cast<double>(tokens) +
                      256 * static_cast<double>(call.k_pages.sizes[1]) * static_cast<double>(requests + 1);
  require(rows <= kMaxRows, "`q` has shape ", ShapeOf{call.q}, " and `page_table` has ", requests,
          " rows, which is too much for one call. Split it.");
}

void require_writable(const char* name, const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank && tensor.elements() > 0; ++axis)
    require(tensor.sizes.at(axis) <= 1 || tensor.strides.at(axis) != 0, "`", name,
            "` repeats along dimension ", axis, ", so it cannot be written to. Clone it.");
}

void check_written(const char* name, const Tensor& rows, const NamedPages& to, const Tensor& slots) {
  require_tokens(name, rows);
  check_pages(to);
  require(rows.sizes[1] == to.pages.sizes[1] && rows.sizes[2] == to.pages.sizes[3], "`", name, "` has shape ",
          ShapeOf{rows}, ", but must have the heads and the head size of `", to.name, "`, which has shape ",
          ShapeOf{to.pages}, ".");
  require(rows.sizes[0] == slots.sizes[0], "`", name, "` has ", rows.sizes[0], " tokens, but `slots` has ",
          slots.sizes[0], ". Give each token a slot, which is negative to skip it.");
  require_writable(to.name, to.pages);
  if (to.scales) require_writable(to.scales_name, *to.scales);
}

}  // namespace

void check_paged_attention(const PagedAttention& call) {
  require_tokens("q", call.q);
  check_pages({"k_pages", "k_scales", call.k_pages, call.k_scales});
  check_pages({"v_pages", "v_scales", call.v_pages, call.v_scales});
  require_one_pool(call.k_pages, call.v_pages);
  require_dtype(call.k_pages.dtype == call.q.dtype || call.k_pages.dtype == DType::Fp8, "`k_pages` is ",
                call.k_pages.dtype, ", but `q` is ", call.q.dtype, ". Cast `q`.");
  const int64_t heads = call.q.sizes[1];
  require(call.k_pages.sizes[3] == call.q.sizes[2], "`k_pages` has a head size of ", call.k_pages.sizes[3],
          ", but `q` has ", call.q.sizes[2], ". They must be equal.");
  require(heads > 0 && heads % call.k_pages.sizes[1] == 0, "`q` has ", heads,
          " heads, which is not a positive multiple of the ", call.k_pages.sizes[1],
          " of `k_pages`. Each key head must serve the same number.");
  check_tables(call);
  check_softmax(attention_of(call), "q");
}

void check_write_pages(const WritePages& call, const WritePagesOutputs& outputs) {
  require_table("slots", call.slots, 1, "[tokens]");
  check_written("k", call.k, {"k_pages", "k_scales", outputs.k_pages, outputs.k_scales}, call.slots);
  require(call.v.has_value() == outputs.v_pages.has_value() && (call.v || !outputs.v_scales),
          "`v` and `v_pages` must be given together, and `v_scales` only with them. If the values are a part "
          "of the keys, as in MLA, leave out all three.");
  if (!call.v) return;
  check_written("v", *call.v, {"v_pages", "v_scales", *outputs.v_pages, outputs.v_scales}, call.slots);
  require_one_pool(outputs.k_pages, *outputs.v_pages);
}

}  // namespace stretto::detail
