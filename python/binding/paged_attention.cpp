#include "stretto/paged_attention.hpp"

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

constexpr Form kPages{.may_be_e4m3 = true};

void arguments(Fields& fields, PagedAttention& call) {
  fields.tensor("q", call.q, kAnyShape);
  fields.tensor("k_pages", call.k_pages, kPages);
  fields.tensor("v_pages", call.v_pages, kPages);
  fields.tensor("page_table", call.page_table, kAnyShape);
  fields.tensor("lengths", call.lengths, kAnyShape);
  fields.tensor("query_starts", call.query_starts, kAnyShape);
  fields.tensor("sinks", call.sinks, kAnyShape);
  fields.tensor("k_scales", call.k_scales, kAnyShape);
  fields.tensor("v_scales", call.v_scales, kAnyShape);
  fields.option("scale", call.scale);
  fields.option("softcap", call.softcap);
  fields.option("window_left", call.window_left);
  fields.option("exact", call.exact);
}

void outputs(Fields& fields, PagedAttentionOutputs& outputs) {
  fields.tensor("out", outputs.out, kAnyShape);
  fields.tensor("lse", outputs.lse, kAnyShape);
}

void write_arguments(Fields& fields, WritePages& call) {
  fields.tensor("k", call.k, kAnyShape);
  fields.tensor("v", call.v, kAnyShape);
  fields.tensor("slots", call.slots, kAnyShape);
}

void write_outputs(Fields& fields, WritePagesOutputs& outputs) {
  fields.tensor("k_pages", outputs.k_pages, kPages);
  fields.tensor("v_pages", outputs.v_pages, kPages);
  fields.tensor("k_scales", outputs.k_scales, kAnyShape);
  fields.tensor("v_scales", outputs.v_scales, kAnyShape);
}

void bind(nb::module_& /*module*/) {
  define("paged_attention", forward, arguments, outputs);
  define("write_pages", forward, write_arguments, write_outputs);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
