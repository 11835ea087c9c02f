// Each list here is in the order of its twin in python/stretto/.
#include "binding/operations.hpp"

#include <map>

#include "ops/after_attention.hpp"
#include "ops/before_attention.hpp"
#include "ops/linear.hpp"
#include "ops/norm.hpp"
#include "ops/token_logprobs.hpp"
#include "program/parse.hpp"
#include "support/text.hpp"

namespace stretto::binding {

using namespace detail;  // NOLINT(google-build-using-namespace): this file is nothing but calls into it.

namespace {

/// The flags have a letter for each operand: `n` for a number, `t` for a tensor, `r` for one that repeats.
std::vector<Operand> read_operands(Arguments& arguments, const Program& program) {
  std::vector<Operand> operands;
  operands.reserve(program.operands().size());
  size_t numbers_taken = 0;
  for (size_t i = 0; i < program.operands().size(); ++i) {
    Operand& operand = operands.emplace_back(arguments.inputs.optional());
    if (arguments.flags.at(i) == 'n') operand = arguments.numbers.at(numbers_taken++);
    operand.repeats = arguments.flags[i] == 'r';
  }
  return operands;
}

Linear read_linear(Arguments& arguments) {
  const Program& epilogue = parse(arguments.program);
  Tensors& in = arguments.inputs;
  Linear linear{.epilogue = epilogue,
                .x = in.next(),
                .weights = in.next(epilogue.accumulators()),
                .operands = {},
                .w_out = in.optional()};
  linear.operands = read_operands(arguments, epilogue);
  return linear;
}

/// stretto::run as C++ has it, for tests and benchmarks. The last two numbers are how many terms there
/// are and how many weights each has. After the operands' flags, each result has one:
/// `o` to overwrite it, `p` to overwrite its padding too, `a` to add to it.
void gemm(const Context& context, Arguments& arguments) {
  const Program& program = parse(arguments.program);
  const size_t numbers = arguments.numbers.size();
  Tensors& in = arguments.inputs;
  Product product{std::vector<Term>(static_cast<size_t>(arguments.numbers.at(numbers - 2)))};
  for (Term& term : product.terms) term = {in.next(), in.next(static_cast<size_t>(arguments.numbers.back()))};
  product.row_count = in.optional();
  product.depth_count = in.optional();
  const std::vector<Operand> operands = read_operands(arguments, program);
  std::vector<Result> results;
  for (const char store : arguments.flags.substr(operands.size())) {
    results.emplace_back(arguments.outputs.optional(), store == 'a' ? Store::Add : Store::Overwrite);
    results.back().owns_padding = store == 'p';
  }
  run(context, program, product, operands, results);
}

void linear(const Context& context, Arguments& arguments) {
  const Linear call = read_linear(arguments);
  std::vector<Matrix> results = arguments.outputs.next(call.epilogue.results().size());
  for (size_t i = 0; i < results.size(); ++i) {
    // A per-row result may lack its last dimension of 1.
    Matrix& result = results[i];
    if (call.epilogue.results()[i] == Extent::PerRow)
      result = Matrix::row_major(result.data, result.dtype, result.rows * result.columns, 1);
  }
  linear_forward(context, call, results, arguments.outputs.optional(call.weights.size()));
}

void linear_gradients(const Context& context, Arguments& arguments) {
  const Linear call = read_linear(arguments);
  Tensors& in = arguments.inputs;
  Tensors& out = arguments.outputs;
  const size_t results = call.epilogue.results().size();
  const LinearUpstream upstream{in.optional(call.weights.size()), in.optional(results), in.optional(results)};
  LinearGradients gradients{.x = out.optional(),
                            .weights = out.optional(call.weights.size()),
                            .operands = {},
                            .w_out = out.optional()};
  gradients.operands = out.optional(call.operands.size());
  linear_backward(context, call, upstream, gradients);
}

float eps_of(const Arguments& arguments) { return static_cast<float>(arguments.numbers.at(0)); }

void norm(const Context& context, Arguments& arguments) {
  const std::vector<Matrix> in = arguments.inputs.next(2);
  rms_norm_forward(context, in[0], in[1], eps_of(arguments), arguments.outputs.next());
}

void norm_gradients(const Context& context, Arguments& arguments) {
  const std::vector<Matrix> in = arguments.inputs.next(3);
  const OptionalMatrices out = arguments.outputs.optional(2);
  rms_norm_backward(context, in[0], in[1], eps_of(arguments), in[2], out[0], out[1]);
}

std::optional<std::array<Matrix, 2>> read_head_gains(Tensors& in) {
  const std::optional<Matrix> q = in.optional();
  const std::optional<Matrix> k = in.optional();
  return q && k ? std::optional(std::array{*q, *k}) : std::nullopt;
}

/// `state` is the outputs of a forward call and further inputs of a backward call.
BeforeAttention read_before_attention(Arguments& arguments, Tensors& state) {
  Tensors& in = arguments.inputs;
  return {.x = in.next(),
          .gain = in.next(),
          .weights = {in.next(), in.next(), in.next()},
          .bias = in.optional(),
          .cos = in.next(),
          .sin = in.next(),
          .head_gains = read_head_gains(in),
          .eps = eps_of(arguments),
          .qkv = state.next(),
          .scale = state.next()};
}

void before_attention(const Context& context, Arguments& arguments) {
  const BeforeAttention half = read_before_attention(arguments, arguments.outputs);
  before_attention_forward(context, half, arguments.outputs.optional());
}

void before_attention_gradients(const Context& context, Arguments& arguments) {
  Tensors& in = arguments.inputs;
  Tensors& out = arguments.outputs;
  const BeforeAttention half = read_before_attention(arguments, in);
  before_attention_backward(context, half,
                            {.qkv = {in.optional(), in.optional(), in.optional()},
                             .residual = in.optional(),
                             .x = out.optional(),
                             .gain = out.optional(),
                             .bias = out.optional(),
                             .head_gains = {out.optional(), out.optional()},
                             .weights = out.optional()});
}

AfterAttention read_after_attention(Arguments& arguments, Tensors& state) {
  Tensors& in = arguments.inputs;
  return {.w_gate = in.next(),
          .w_up = in.next(),
          .attention = in.next(),
          .w_out = in.next(),
          .gain = in.next(),
          .w_down = in.next(),
          .b_out = in.optional(),
          .b_gate = in.optional(),
          .b_up = in.optional(),
          .b_down = in.optional(),
          .eps = eps_of(arguments),
          .h = state.next(),
          .scale = state.next(),
          .kept = state.optional()};
}

void after_attention(const Context& context, Arguments& arguments) {
  const AfterAttention half = read_after_attention(arguments, arguments.outputs);
  after_attention_forward(context, half, arguments.inputs.next(), arguments.outputs.next());
}

void after_attention_gradients(const Context& context, Arguments& arguments) {
  Tensors& out = arguments.outputs;
  const AfterAttention half = read_after_attention(arguments, arguments.inputs);
  after_attention_backward(context, half,
                           {.y = arguments.inputs.next(),
                            .residual = out.next(),
                            .w_gate_up = out.optional(),
                            .attention = out.optional(),
                            .w_out = out.optional(),
                            .gain = out.optional(),
                            .w_down = out.optional(),
                            .b_out = out.optional(),
                            .b_gate = out.optional(),
                            .b_up = out.optional(),
                            .b_down = out.optional()});
}

/// The first numbers are ignore_index, the softcap and the tokens in a chunk. The last two may be 0 for none.
Head read_head(Arguments& arguments) {
  Tensors& in = arguments.inputs;
  const std::vector<double>& numbers = arguments.numbers;
  return {.x = in.next(),
          .weight = in.next(),
          .bias = in.optional(),
          .target = in.next(),
          .ignore_index = numbers.at(0),
          .softcap = numbers.at(1) != 0 ? std::optional(numbers[1]) : std::nullopt,
          .chunk_tokens = static_cast<int64_t>(numbers.at(2))};
}

HeadGradients read_head_gradients(Tensors& tensors) {
  return {tensors.optional(), tensors.optional(), tensors.optional()};
}

CrossEntropy read_cross_entropy(Arguments& arguments, Tensors& state) {
  return {.head = read_head(arguments),
          .options = {loss_reduction(arguments.flags), arguments.numbers.at(3), arguments.numbers.at(4)},
          .statistics = state.next(),
          .count = state.next()};
}

void cross_entropy(const Context& context, Arguments& arguments) {
  const CrossEntropy problem = read_cross_entropy(arguments, arguments.outputs);
  const HeadGradients early = read_head_gradients(arguments.outputs);
  cross_entropy_forward(context, problem, arguments.outputs.next(), early);
}

void cross_entropy_gradients(const Context& context, Arguments& arguments) {
  const CrossEntropy problem = read_cross_entropy(arguments, arguments.inputs);
  const HeadGradients early = read_head_gradients(arguments.inputs);
  cross_entropy_backward(context, problem, arguments.inputs.next(), early,
                         read_head_gradients(arguments.outputs));
}

TokenLogprobs read_token_logprobs(Arguments& arguments, Tensors& state) {
  return {.head = read_head(arguments), .temperature = arguments.numbers.at(3), .statistics = state.next()};
}

void token_logprobs(const Context& context, Arguments& arguments) {
  Tensors& out = arguments.outputs;
  const TokenLogprobs problem = read_token_logprobs(arguments, out);
  token_logprobs_forward(context, problem,
                         {.logprob = out.next(), .entropy = out.next(), .argmax = out.next()});
}

void token_logprobs_gradients(const Context& context, Arguments& arguments) {
  Tensors& in = arguments.inputs;
  const TokenLogprobs problem = read_token_logprobs(arguments, in);
  token_logprobs_backward(context, problem, {.logprob = in.optional(), .entropy = in.optional()},
                          read_head_gradients(arguments.outputs));
}

}  // namespace

void run_operation(std::string_view name, const Context& context, Arguments& arguments) {
  static const std::map<std::string_view, void (*)(const Context&, Arguments&)> operations = {
      {"gemm", gemm},
      {"linear", linear},
      {"linear_backward", linear_gradients},
      {"rms_norm", norm},
      {"rms_norm_backward", norm_gradients},
      {"before_attention", before_attention},
      {"before_attention_backward", before_attention_gradients},
      {"after_attention", after_attention},
      {"after_attention_backward", after_attention_gradients},
      {"cross_entropy", cross_entropy},
      {"cross_entropy_backward", cross_entropy_gradients},
      {"token_logprobs", token_logprobs},
      {"token_logprobs_backward", token_logprobs_gradients},
  };
  const auto found = operations.find(name);
  require(found != operations.end(), "Stretto has no operation named ", name, ".");
  found->second(context, arguments);
}

LossReduction loss_reduction(const std::string& name) {
  static const std::map<std::string, LossReduction> reductions = {
      {"none", LossReduction::None}, {"sum", LossReduction::Sum}, {"mean", LossReduction::Mean}};
  return reductions.at(name);
}

}  // namespace stretto::binding
