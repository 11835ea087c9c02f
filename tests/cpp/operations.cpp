#include "operations.hpp"

namespace stretto::test {
namespace {

constexpr DType kF32 = DType::Float32;
constexpr int64_t kTokens = 13;
constexpr int64_t kWidth = 64;
constexpr int64_t kInner = 40;
constexpr double kSmall = 0.15;

/// A projection with a bias and an adapter, and where its gradients go.
struct Trained {
  Projection value;
  ProjectionGradients gradients;
};

Trained projection(Operation& call, DType dtype, int64_t rows, int64_t columns) {
  constexpr int64_t kRank = 5;
  const Input weight = call.input(dtype, rows, columns, kSmall);
  const Input bias = call.input(dtype, 1, rows);
  const Input a = call.input(kF32, kRank, columns, kSmall);
  const Input b = call.input(kF32, rows, kRank, kSmall);
  return {{weight.value, bias.value, Adapter{a.value, b.value, 1.5}},
          {weight.gradient, bias.gradient, a.gradient, b.gradient}};
}

/// Allocates the outputs, and takes the one that `result` selects as the result.
template <class Arguments, class Select, class Gradients>
void set_up(Operation& call, const Arguments& arguments, const Select& result, const Gradients& gradients) {
  const auto outputs = allocate_outputs(arguments, call.arena.allocator());
  call.set_result(std::invoke(result, outputs));
  call.forward = [=](const Context& context) { forward(context, arguments, outputs); };
  call.backward = [=, &call](const Context& context) {
    backward(context, arguments, outputs, {call.upstream}, gradients);
  };
}

/// It has three chunks, and a token that is ignored.
std::pair<LmHead, LmHeadGradients> lm_head(Operation& call, DType dtype) {
  constexpr int64_t kVocabulary = 203;
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input weight = call.input(dtype, kVocabulary, kWidth, kSmall);
  const Input bias = call.input(dtype, 1, kVocabulary);
  const LmHead head{.x = x.value,
                    .weight = weight.value,
                    .target = call.arena.indices(kTokens, 1, kVocabulary),
                    .bias = bias.value,
                    .softcap = 5.0,
                    .chunk_tokens = 5};
  set(head.target, 2, 0, static_cast<double>(head.ignore_index));
  return {head, {x.gradient, weight.gradient, bias.gradient}};
}

MatrixStack stack_of(const Matrix& all, int64_t count) {
  return MatrixStack::row_major(all.data, all.dtype, count, all.rows / count, all.columns);
}

void polar_by(PolarMethod method, Operation& call, DType dtype) {
  const Polar polar{stack_of(call.arena.random(dtype, 2 * kTokens, kInner), 2),
                    {.method = method, .dtype = dtype == kF32 ? kF32 : DType::Float16}};
  const PolarOutputs outputs = allocate_outputs(polar, call.arena.allocator());
  call.set_result(outputs.factors);
  call.forward = [=](const Context& context) { forward(context, polar, outputs); };
}

Matrix first_result(const LinearOutputs& outputs) { return outputs.results.front(); }

}  // namespace

Input Operation::input(DType dtype, int64_t rows, int64_t columns, double deviation) {
  inputs.push_back({arena.random(dtype, rows, columns, deviation), arena.poisoned(dtype, rows, columns)});
  return inputs.back();
}

void Operation::set_result(const Matrix& output) {
  result = output;
  upstream = arena.random(output.dtype, output.rows, output.columns);
}

void mlp(Operation& call, DType dtype, Precision precision) {
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input gate = call.input(dtype, kInner, kWidth, kSmall);
  const Input up = call.input(dtype, kInner, kWidth, kSmall);
  const Input down = call.input(dtype, kWidth, kInner, kSmall);
  const Linear linear{.x = x.value,
                      .weights = {gate.value, up.value},
                      .epilogue = swiglu(),
                      .w_out = down.value,
                      .precision = precision,
                      .trains_x_or_weights = true,
                      .trains_w_out = true};
  set_up(call, linear, first_result,
         LinearGradients{x.gradient, {gate.gradient, up.gradient}, {}, down.gradient});
}

void with_epilogue(Operation& call, DType dtype, Precision precision) {
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input weight = call.input(dtype, kInner, kWidth, kSmall);
  const Input bias = call.input(dtype, 1, kInner);
  const Input gate = call.input(dtype, kTokens, 1);
  const auto epilogue = [](Accumulator product, PerColumn bias, PerRow gate) {
    return rms_norm(gelu(product + bias), 1e-6) * gate;
  };
  const Linear linear{.x = x.value,
                      .weights = {weight.value},
                      .epilogue = Program::trace("gated_norm", epilogue),
                      .operands = {bias.value, gate.value},
                      .precision = precision,
                      .trains_x_or_weights = true,
                      .trains_operands = {true, true}};
  set_up(call, linear, first_result,
         LinearGradients{x.gradient, {weight.gradient}, {bias.gradient, gate.gradient}});
}

void layer_before_attention(Operation& call, DType dtype, Precision precision) {
  constexpr int64_t kHead = 32;
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input gain = call.input(dtype, 1, kWidth);
  const Trained q = projection(call, dtype, 2 * kHead, kWidth);
  const Trained k = projection(call, dtype, kHead, kWidth);
  const Trained v = projection(call, dtype, kHead, kWidth);
  const Matrix cos = call.arena.poisoned(kF32, kTokens, kHead);
  const Matrix sin = call.arena.poisoned(kF32, kTokens, kHead);
  for_each_element(cos, [&](int64_t row, int64_t column) {
    const auto angle = static_cast<double>(row * (column % (kHead / 2)));
    set(cos, row, column, std::cos(angle));
    set(sin, row, column, std::sin(angle));
  });
  const BeforeAttention half{.x = x.value,
                             .gain = gain.value,
                             .w_q = q.value,
                             .w_k = k.value,
                             .w_v = v.value,
                             .cos = cos,
                             .sin = sin,
                             .precision = precision,
                             .training = true};
  const BeforeAttentionOutputs outputs = allocate_outputs(half, call.arena.allocator());
  call.set_result(outputs.qkv);
  const auto [d_q, d_k, d_v] = attention_inputs(half, {call.upstream, {}, {}, {}});
  const BeforeAttentionUpstream upstream{d_q, d_k, d_v};
  const BeforeAttentionGradients d{x.gradient, gain.gradient, q.gradients, k.gradients, v.gradients};
  call.forward = [=](const Context& context) { forward(context, half, outputs); };
  call.backward = [=](const Context& context) { backward(context, half, outputs, upstream, d); };
}

void layer_after_attention(Operation& call, DType dtype, Precision precision) {
  const Input attention = call.input(dtype, kTokens, kWidth);
  const Input residual = call.input(dtype, kTokens, kWidth);
  const Input gain = call.input(dtype, 1, kWidth);
  const Trained out = projection(call, dtype, kWidth, kWidth);
  const Trained gate = projection(call, dtype, kInner, kWidth);
  const Trained up = projection(call, dtype, kInner, kWidth);
  const Trained down = projection(call, dtype, kWidth, kInner);
  const AfterAttention half{.attention = attention.value,
                            .residual = residual.value,
                            .w_out = out.value,
                            .gain = gain.value,
                            .w_gate = gate.value,
                            .w_up = up.value,
                            .w_down = down.value,
                            .precision = precision,
                            .training = true};
  set_up(call, half, &AfterAttentionOutputs::y,
         AfterAttentionGradients{attention.gradient, residual.gradient, out.gradients, gain.gradient,
                                 gate.gradients, up.gradients, down.gradients});
}

void experts(Operation& call, DType dtype, Precision precision) {
  constexpr int64_t kExperts = 3;
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input scores = call.input(kF32, kTokens, 2);
  const Input w13 = call.input(dtype, kExperts * 2 * kInner, kWidth, kSmall);
  const Input w2 = call.input(dtype, kExperts * kWidth, kInner, kSmall);
  // The last expert gets no token.
  const Moe moe{.x = x.value,
                .expert_ids = call.arena.indices(kTokens, 2, kExperts - 1),
                .scores = scores.value,
                .w13 = stack_of(w13.value, kExperts),
                .w2 = stack_of(w2.value, kExperts),
                .precision = precision,
                .training = true};
  set_up(call, moe, &MoeOutputs::y,
         MoeGradients{x.gradient, scores.gradient, stack_of(w13.gradient, kExperts),
                      stack_of(w2.gradient, kExperts)});
}

void norm(Operation& call, DType dtype, Precision) {
  const Input x = call.input(dtype, kTokens, kWidth);
  const Input gain = call.input(dtype, 1, kWidth);
  set_up(call, RmsNorm{x.value, gain.value, {.gain_offset = 1}}, &RmsNormOutputs::y,
         RmsNormGradients{x.gradient, gain.gradient});
}

void mean_loss(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  set_up(call, CrossEntropy{.head = head, .trains_x = true, .trains_weight = true, .trains_bias = true},
         &CrossEntropyOutputs::loss, gradients);
}

void token_losses(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  set_up(call, CrossEntropy{head, LossReduction::None, 0.1, 0.01}, &CrossEntropyOutputs::loss, gradients);
}

void weighted_loss(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  const Matrix weights = call.arena.poisoned(kF32, 1, head.weight.rows);
  for (int64_t label = 0; label < weights.columns; ++label)
    set(weights, 0, label, static_cast<double>(1 + label % 3));
  set_up(call,
         CrossEntropy{.head = head, .label_smoothing = 0.1, .class_weights = weights, .finds_metrics = true},
         &CrossEntropyOutputs::loss, gradients);
}

void distillation(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  const Logits teacher{call.arena.random(dtype, kTokens, kInner),
                       call.arena.random(dtype, head.weight.rows, kInner), std::nullopt, kSmall};
  set_up(call,
         Distillation{.student = {head.x, head.weight, head.bias, 1, head.softcap},
                      .teacher = teacher,
                      .beta = 0.5,
                      .reduction = LossReduction::None,
                      .chunk_tokens = head.chunk_tokens},
         &DistillationOutputs::loss, gradients);
}

void top_logprobs(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  // Finite differences would change the order of near logits, so the two likeliest labels are far ahead.
  set(*head.bias, 0, 200, 16);
  set(*head.bias, 0, 7, 9);
  const TokenLogprobs arguments{.head = head, .top_k = 2};
  const TokenLogprobsGradients d{gradients};
  const TokenLogprobsOutputs outputs = allocate_outputs(arguments, call.arena.allocator());
  call.set_result(*outputs.top_logprobs);
  const TokenLogprobsUpstream upstream{.top_logprobs = call.upstream};
  call.forward = [=](const Context& context) { forward(context, arguments, outputs); };
  call.backward = [=](const Context& context) { backward(context, arguments, outputs, upstream, d); };
}

void logprobs(Operation& call, DType dtype, Precision) {
  const auto [head, gradients] = lm_head(call, dtype);
  const TokenLogprobs arguments{head, 0.7};
  const TokenLogprobsGradients d{gradients};
  call.set_result(call.arena.poisoned(kF32, 2 * kTokens, 1));
  TokenLogprobsOutputs outputs = allocate_outputs(arguments, call.arena.allocator());
  outputs.logprob = call.result.row_range(0, kTokens);
  outputs.entropy = call.result.row_range(kTokens, kTokens);
  const TokenLogprobsUpstream upstream{call.upstream.row_range(0, kTokens),
                                       call.upstream.row_range(kTokens, kTokens)};
  call.forward = [=](const Context& context) { forward(context, arguments, outputs); };
  call.backward = [=](const Context& context) { backward(context, arguments, outputs, upstream, d); };
}

void paged_decoding(Operation& call, DType dtype, Precision precision) {
  // Two requests of which one ends with the pool, with a skipped token and a row of padding.
  constexpr int64_t kHead = 16;
  const auto ints = [&](std::initializer_list<int32_t> values) {
    void* data = call.arena.poisoned(DType::Int32, 1, std::ssize(values)).data;
    std::ranges::copy(values, static_cast<int32_t*>(data));
    return Tensor::contiguous(data, DType::Int32, {std::ssize(values)});
  };
  const auto heads = [&](int64_t tokens, int64_t count) {
    return Tensor::contiguous(call.arena.random(dtype, tokens * count, kHead).data, dtype,
                              {tokens, count, kHead});
  };
  const auto pages = [&] {
    const DType format = precision ? DType::Fp8 : dtype;
    return Tensor::contiguous(call.arena.poisoned(format, 4 * kPageTokens, kHead).data, format,
                              {2, 2, kPageTokens, kHead});
  };
  const auto scales = [&]() -> std::optional<Tensor> {
    if (!precision) return std::nullopt;
    return Tensor::contiguous(call.arena.poisoned(kF32, 4, kPageTokens).data, kF32, {2, 2, kPageTokens});
  };
  const WritePages write{heads(6, 2), heads(6, 2), ints({125, 126, 127, -1, 0, 1})};
  const WritePagesOutputs cache{pages(), pages(), scales(), scales()};
  const PagedAttention attend{.q = heads(4, 6),
                              .k_pages = cache.k_pages,
                              .v_pages = *cache.v_pages,
                              .page_table = Tensor::contiguous(ints({1, 0}).data, DType::Int32, {2, 1}),
                              .lengths = ints({64, 2}),
                              .query_starts = ints({0, 1, 3}),
                              .k_scales = cache.k_scales,
                              .v_scales = cache.v_scales,
                              .window_left = 2};
  const PagedAttentionOutputs outputs = allocate_outputs(attend, call.arena.allocator());
  call.set_result(Matrix::row_major(outputs.out.data, dtype, outputs.lse.elements(), kHead));
  call.forward = [=](const Context& context) {
    forward(context, write, cache);
    forward(context, attend, outputs);
  };
}

void polar_by_gram(Operation& call, DType dtype, Precision) { polar_by(PolarMethod::Gram, call, dtype); }

void polar_by_rational_step(Operation& call, DType dtype, Precision) {
  polar_by(PolarMethod::Rational, call, dtype);
}

}  // namespace stretto::test
