#include "stretto/padding.hpp"

#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

template <class Call>
void padded_arguments(Fields& fields, Call& call) {
  fields.tensor("x", call.x, kMatrix);
  fields.tensor("tokens", call.padding.tokens, kMatrix);
  fields.tensor("skipped", call.padding.skipped, kMatrix);
  fields.tensor("places", call.padding.places, kMatrix);
}

void repad_arguments(Fields& fields, Repad& call) {
  padded_arguments(fields, call);
  fields.tensor("fill", call.fill, kMatrix);
  fields.option("forbids_gradient", call.forbids_gradient);
}

template <class Outputs>
void moved_rows(Fields& fields, Outputs& outputs) {
  fields.tensor("y", outputs.y, kMatrix);
}

void upstream_of_rows(Fields& fields, Matrix& d_y) { fields.tensor("d_y", d_y, kMatrix); }

template <class Gradients>
void gradient_of_rows(Fields& fields, Gradients& d) {
  fields.tensor("d_x", d.x, kMatrix);
}

void bind(nb::module_& /*module*/) {
  define("unpad", forward, padded_arguments<Unpad>, moved_rows<UnpadOutputs>);
  define("unpad_backward", backward, padded_arguments<Unpad>, no_fields<UnpadOutputs>, upstream_of_rows,
         gradient_of_rows<UnpadGradients>);
  define("repad", forward, repad_arguments, moved_rows<RepadOutputs>);
  define("repad_backward", backward, repad_arguments, no_fields<RepadOutputs>, upstream_of_rows,
         gradient_of_rows<RepadGradients>);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
