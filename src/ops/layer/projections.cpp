#include "ops/layer/projections.hpp"

#include <algorithm>

#include "ops/arguments.hpp"
#include "support/arithmetic.hpp"

namespace stretto::detail {
namespace {

/// Where one adapter lies in its group.
struct Place {
  const Adapter& adapter;
  int part;
  int64_t first_column;
  int64_t first_rank;

  [[nodiscard]] int64_t rank() const { return adapter.a.rows; }
  [[nodiscard]] int64_t aligned_rank() const { return round_up(rank(), kRankAlignment); }
  [[nodiscard]] Matrix columns_of(const Matrix& z) const {
    return z.column_range(first_column, adapter.b.rows);
  }
  [[nodiscard]] Matrix ranks_of(const Matrix& low_rank) const {
    return low_rank.column_range(first_rank, rank());
  }
  [[nodiscard]] Matrix aligned_ranks_of(const Matrix& low_rank) const {
    return low_rank.column_range(first_rank, aligned_rank());
  }
};

std::vector<Place> places_of(const Projections& projections) {
  std::vector<Place> places;
  int64_t column = 0;
  int64_t rank = 0;
  for (int part = 0; part < count_of(projections.parts); ++part) {
    const auto& [weight, bias, adapter] = projections.parts[part];
    if (adapter) rank += places.emplace_back(Place{*adapter, part, column, rank}).aligned_rank();
    column += weight.rows;
  }
  return places;
}

bool has_dropout(const std::vector<Place>& places) {
  return std::any_of(places.begin(), places.end(),
                     [](const Place& place) { return place.adapter.keep.has_value(); });
}

void copy_scaled(Engine& engine, const Matrix& from, double scale, const Matrix& to) {
  static const Program program =
      Program::trace("adapter_weight", [](Tile values, Number scale) { return values * scale; });
  engine.run(program, Shape{to.rows, to.columns}, {from, scale}, {to});
}

/// Allocates a matrix of which the caller will write `filled` elements. If that is not all of them, it starts
/// as zeros.
Buffer zero_padded(Engine& engine, DType dtype, int64_t rows, int64_t columns, int64_t filled) {
  Buffer buffer = engine.allocate(dtype, rows, columns);
  if (filled != rows * columns) engine.copy(0.0, buffer);
  return buffer;
}

// Puts the adapters' A matrices one below the other. The forward pass folds the scale into A, and the
// backward pass folds it into B, so that neither adapter's gradient needs it.
Buffer stack_a(Engine& engine, const Projections& projections, const std::vector<Place>& places,
               bool is_scaled) {
  const int64_t k = projections.parts.front().weight.columns;
  int64_t filled = 0;
  for (const Place& place : places) filled += place.rank() * k;
  Buffer stacked = zero_padded(engine, projections.dtype(), projections.low_rank.value().columns, k, filled);
  for (const Place& place : places) {
    copy_scaled(engine, place.adapter.a, is_scaled ? place.adapter.scale : 1,
                stacked.row_range(place.first_rank, place.rank()));
  }
  return stacked;
}

void store_masked(Engine& engine, const Matrix& values, const Adapter& adapter, const Result& to) {
  static const Program program =
      Program::trace("dropout", [](Tile values, Tile keep) { return values * keep; });
  engine.run(program, Shape{values.rows, values.columns},
             {values, adapter.keep ? Operand(adapter.keep) : 1.0}, {to});
}

Buffer dropped(Engine& engine, const Matrix& input, const Adapter& adapter) {
  if (!adapter.keep) return {input};
  Buffer buffer = engine.allocate(input.dtype, input.rows, input.columns);
  store_masked(engine, input, adapter, buffer);
  return buffer;
}

bool follows(const Matrix& first, const std::optional<Matrix>& second) {
  return second && second->data == first.row_range(first.rows, 0).data && second->dtype == first.dtype &&
         second->row_stride == first.row_stride && second->column_stride == first.column_stride;
}

}  // namespace

int64_t Projections::width() const {
  int64_t columns = 0;
  for (const Projection& part : parts) columns += part.weight.rows;
  return columns;
}

bool Projections::has_bias() const {
  return std::any_of(parts.begin(), parts.end(),
                     [](const Projection& part) { return part.bias.has_value(); });
}

void require_projection(const std::string& name, const Projection& projection, const Matrix& input,
                        std::optional<int64_t> rows) {
  const auto& [weight, bias, adapter] = projection;
  require_weight(name, weight, input.dtype, input.columns, rows);
  if (bias) require_vector(name + "_bias", bias, weight.rows, "the output width of its projection");
  if (!adapter) return;
  require_matrix(name + "_lora_a", adapter->a, {adapter->a.rows, weight.columns}, "rank by input width");
  require_matrix(name + "_lora_b", adapter->b, {weight.rows, adapter->a.rows}, "output width by rank");
  require_shape("an adapter's dropout mask", adapter->keep, input.rows, input.columns);
}

void require_gradients(const std::string& name, const ProjectionGradients& gradients,
                       const Projection& projection) {
  const std::optional<Adapter>& adapter = projection.adapter;
  require_gradient(name, gradients.weight, projection.weight);
  if (gradients.bias) require_gradient(name + "_bias", gradients.bias, projection.bias);
  if (gradients.a)
    require_gradient(name + "_lora_a", gradients.a, adapter ? std::optional(adapter->a) : std::nullopt);
  if (gradients.b)
    require_gradient(name + "_lora_b", gradients.b, adapter ? std::optional(adapter->b) : std::nullopt);
}

std::optional<int64_t> low_rank_columns(const std::vector<Projection>& parts) {
  std::optional<int64_t> columns;
  for (const Projection& part : parts) {
    if (part.adapter) columns = columns.value_or(0) + round_up(part.adapter->a.rows, kRankAlignment);
  }
  return columns;
}

bool wants_any(const GroupGradients& d) {
  return std::any_of(d.begin(), d.end(),
                     [](const auto& part) { return part.weight || part.bias || part.a || part.b; });
}

Uses input_uses(const GroupGradients& d) {
  Uses uses;
  for (const ProjectionGradients& part : d)
    uses = uses | Uses{.plain = part.a.has_value(), .columnwise = part.weight.has_value()};
  return uses;
}

Uses dz_uses(const Projections& projections, const GroupGradients& d, bool needs_product) {
  return {.plain = projections.low_rank.has_value(),
          .rowwise = needs_product,
          .columnwise = input_uses(d).columnwise};
}

OwnedProduct project(Engine& engine, const Projections& projections, const QuantizedCopies& input) {
  if (projections.low_rank) {
    const std::vector<Place> places = places_of(projections);
    const Buffer a = stack_a(engine, projections, places, true);
    if (has_dropout(places)) {
      for (const Place& place : places) {
        engine.matmul(dropped(engine, input.plain.value(), place.adapter),
                      a.row_range(place.first_rank, place.aligned_rank()),
                      place.aligned_ranks_of(*projections.low_rank));
      }
    } else {
      engine.matmul(product(input.plain.value(), {a}), *projections.low_rank);
    }
  }
  return project_again(engine, projections, input);
}

OwnedProduct project_again(Engine& engine, const Projections& projections, const QuantizedCopies& input) {
  Quantizer quantizer(engine, projections.precision);
  std::vector<Matrix> weights;
  for (const Projection& part : projections.parts) weights.push_back(part.weight);
  OwnedProduct product;
  product.add(quantizer, quantizer.complete(input, {.rowwise = true}).rowwise.value(), weights);
  const std::vector<Place> places = places_of(projections);
  if (!projections.low_rank) return product;

  // The B matrices form a block-diagonal matrix, so that each part meets only its own columns of `low_rank`.
  int64_t filled = 0;
  for (const Place& place : places) filled += place.adapter.b.rows * place.rank();
  const Buffer b = product.owners.emplace_back(
      zero_padded(engine, projections.dtype(), projections.width(), projections.low_rank->columns, filled));
  for (const Place& place : places) {
    copy_scaled(engine, place.adapter.b, 1,
                place.ranks_of(b).row_range(place.first_column, place.adapter.b.rows));
  }
  int64_t first = 0;
  for (Matrix& weight : weights) {
    weight = b.row_range(first, weight.rows);
    first += weight.rows;
  }
  product.add(quantizer, quantizer.rowwise(*projections.low_rank), weights);
  return product;
}

void add_to_product(Engine& engine, const Product& product, const std::optional<Matrix>& bias,
                    const std::optional<Matrix>& addend, const Matrix& out) {
  static const Program program = Program::trace(
      "bias_residual",
      [](Accumulator product, PerColumn bias, Tile addend) { return product + bias + addend; });
  if (!bias && !addend) return engine.matmul(product, out);
  engine.run(program, product, {bias, addend}, {out});
}

ProjectionsBackward::ProjectionsBackward(Engine& engine, const Projections& projections,
                                         const QuantizedCopies& dz, const GroupGradients& d,
                                         bool needs_product)
    : engine_(engine), projections_(projections), d_(d), quantizer_(engine, projections.precision) {
  // The parts can share one quantized copy of dz only if each starts at a block. Otherwise a block would span
  // two terms of the product, so each part is quantized on its own.
  const bool shares_blocks =
      std::all_of(projections.parts.begin(), projections.parts.end() - 1,
                  [&](const Projection& part) { return quantizer_.starts_block(part.weight.rows); });
  dz_ = quantizer_.complete(dz, dz_uses(projections, d, needs_product && shares_blocks));
  int64_t first = 0;
  for (const Projection& part : projections.parts) {
    if (!needs_product) break;
    const QuantizedCopies own =
        quantizer_.complete(dz_.column_range(first, part.weight.rows), {.rowwise = true});
    product_.add(quantizer_, own.rowwise.value(), {part.weight.transposed()});
    first += part.weight.rows;
  }
  if (!projections.low_rank) return;

  const Buffer& plain = dz_.plain.value();
  const std::vector<Place> places = places_of(projections);
  stacked_a_ = stack_a(engine, projections, places, false);
  d_low_rank_ = engine.allocate(plain.dtype, plain.rows, stacked_a_.rows);
  for (const Place& place : places) {
    const Matrix& b = place.adapter.b;
    const Buffer scaled = zero_padded(engine, plain.dtype, b.rows, place.aligned_rank(), b.rows * b.columns);
    copy_scaled(engine, b, place.adapter.scale, scaled.column_range(0, place.rank()));
    engine.matmul(place.columns_of(plain), scaled.transposed(), place.aligned_ranks_of(d_low_rank_));
  }
  if (needs_product && !has_dropout(places))
    product_.add(quantizer_, quantizer_.rowwise(d_low_rank_), {stacked_a_.transposed()});
}

std::optional<Buffer> ProjectionsBackward::masked_term() {
  const std::vector<Place> places = places_of(projections_);
  if (!has_dropout(places)) return std::nullopt;
  const Buffer unmasked = engine_.allocate(d_low_rank_.dtype, d_low_rank_.rows, stacked_a_.columns);
  Buffer total = engine_.allocate(d_low_rank_.dtype, d_low_rank_.rows, stacked_a_.columns);
  Store store = Store::Overwrite;
  for (const Place& place : places) {
    engine_.matmul(place.aligned_ranks_of(d_low_rank_), place.aligned_ranks_of(stacked_a_.transposed()),
                   unmasked);
    store_masked(engine_, unmasked, place.adapter, {total, store});
    store = Store::Add;
  }
  return total;
}

void ProjectionsBackward::find_gradients(const QuantizedCopies& input) {
  for (const Place& place : places_of(projections_)) {
    if (const std::optional<Matrix>& d_b = d_.at(place.part).b) {
      engine_.matmul(place.columns_of(dz_.plain.value()).transposed(),
                     place.ranks_of(projections_.low_rank.value()).transposed(), *d_b);
    }
  }
  const Uses uses = input_uses(d_);
  if (uses.plain) find_a_gradients(input.plain.value());
  if (uses.columnwise) find_weight_gradients(quantizer_.complete(input, uses).columnwise.value());
}

void ProjectionsBackward::find_weight_gradients(const Matrix& input) {
  int64_t first = 0;
  for (int part = 0; part < count_of(d_); ++part) {
    std::optional<Matrix> joined = d_[part].weight;
    while (joined && part + 1 < count_of(d_) && follows(*joined, d_[part + 1].weight))
      joined->rows += projections_.parts.at(++part).weight.rows;
    if (joined)
      engine_.matmul(dz_.columnwise.value().column_range(first, joined->rows).transposed(),
                     input.transposed(), *joined);
    first += joined ? joined->rows : projections_.parts.at(part).weight.rows;
  }
}

void ProjectionsBackward::find_a_gradients(const Matrix& input) {
  const std::vector<Place> places = places_of(projections_);
  // One GEMM for all adapters reads the input only once.
  std::optional<Buffer> stacked;
  if (places.size() > 1 && !has_dropout(places)) {
    stacked = engine_.allocate(DType::Float32, stacked_a_.rows, stacked_a_.columns);
    engine_.matmul(d_low_rank_.transposed(), input.transposed(), *stacked);
  }
  for (const Place& place : places) {
    const std::optional<Matrix>& d_a = d_.at(place.part).a;
    if (!d_a) continue;
    if (stacked) {
      engine_.copy(stacked->row_range(place.first_rank, place.rank()), d_a);
    } else {
      engine_.matmul(place.ranks_of(d_low_rank_).transposed(),
                     dropped(engine_, input, place.adapter).transposed(), *d_a);
    }
  }
}

}  // namespace stretto::detail
