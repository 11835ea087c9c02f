#include "stretto/serve.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "binding/call_context.hpp"
#include "binding/operation.hpp"

namespace stretto::binding {
namespace {

/// A model that is a Python function. The step runs without the interpreter's lock, which only this takes.
class PythonModel final : public serve::Model {
 public:
  PythonModel(nb::handle function, TensorReader::Mode mode) : function_(function), mode_(mode) {}

  Logits forward(const serve::Batch& batch) override {
    const nb::gil_scoped_acquire interpreter;
    nb::list sizes;
    std::vector<int32_t> joined;
    for (const std::vector<int32_t>* table :
         {&batch.tokens, &batch.positions, &batch.slots, &batch.query_starts, &batch.lengths, &batch.states,
          &batch.page_table, &batch.outputs}) {
      sizes.append(table->size());
      joined.insert(joined.end(), table->begin(), table->end());
    }
    // The function is valid only during this call.
    const nb::object fill_tokens =
        !batch.fill_tokens ? nb::none() : nb::cpp_function([&batch](uintptr_t address) {
          batch.fill_tokens(reinterpret_cast<int32_t*>(address));  // NOLINT(performance-no-int-to-ptr)
        });
    result_ = function_(nb::bytearray(joined.data(), joined.size() * sizeof(int32_t)),
                        nb::tuple(nb::handle(sizes)), batch.adapter, batch.is_padded, fill_tokens);

    TensorReader& tensors = tensors_.emplace(mode_);
    const auto fields = nb::cast<nb::tuple>(result_);
    Logits logits{.x = tensors.matrix(fields[0], "x", kMatrix),
                  .weight = tensors.matrix(fields[1], "weight", kMatrix),
                  .scale = nb::cast<double>(fields[3]),
                  .softcap = nb::cast<std::optional<double>>(fields[4])};
    if (!fields[2].is_none()) logits.bias = tensors.matrix(fields[2], "bias", kVector);
    return logits;
  }

 private:
  nb::handle function_;
  TensorReader::Mode mode_;
  /// These two keep the memory of the last logits alive.
  nb::object result_;
  std::optional<TensorReader> tensors_;
};

nb::list list_of(const std::vector<Drawn>& tokens) {
  nb::list list;
  for (const Drawn& drawn : tokens) {
    nb::list alternatives;
    for (const ScoredToken& other : drawn.alternatives)
      alternatives.append(nb::make_tuple(other.token, other.logprob));
    list.append(nb::make_tuple(drawn.token, drawn.logprob, alternatives));
  }
  return list;
}

nb::object name_of(std::optional<serve::Finish> finish) {
  constexpr std::array kNames = {"stop", "length", "invalid"};
  return finish ? nb::object(nb::str(kNames.at(static_cast<size_t>(*finish)))) : nb::none();
}

KernelReports step(serve::Engine& engine, nb::handle model, nb::handle draft, nb::list& updates, int device,
                   uintptr_t stream, nb::handle allocate, const Settings& settings, bool allow_tf32,
                   bool is_exact, DryRunTarget dry_run) {
  CallContext call(device, stream, allocate, settings, allow_tf32, is_exact, dry_run);
  PythonModel target(model, call.mode());
  PythonModel guesser(draft, call.mode());
  serve::Model* const wanted_guesser = draft.is_none() ? nullptr : &guesser;
  std::vector<serve::Update> found;
  {
    const nb::gil_scoped_release other_threads_may_run;
    found = engine.step(call.context(), target, wanted_guesser);
  }
  for (const serve::Update& update : found) {
    updates.append(nb::make_tuple(update.request, list_of(update.prompt_tokens), list_of(update.tokens),
                                  name_of(update.finish)));
  }
  return call.take_reports();
}

std::map<std::string, int64_t> statistics_of(const serve::Engine& engine) {
  const serve::Statistics all = engine.statistics();
  return {{"used_pages", all.used_pages},
          {"cached_pages", all.cached_pages},
          {"running", all.running},
          {"waiting", all.waiting},
          {"steps", all.steps},
          {"computed_tokens", all.computed_tokens},
          {"reused_tokens", all.reused_tokens},
          {"generated_tokens", all.generated_tokens},
          {"preemptions", all.preemptions},
          {"guesses", all.guesses},
          {"accepted_guesses", all.accepted_guesses}};
}

using Constraint = std::function<nb::bytes(size_t count, std::optional<serve::Token> last)>;

void constrain(serve::Request& request, Constraint function) {
  request.constraint = [function = std::move(function)](std::span<const serve::Token> generated) {
    const nb::gil_scoped_acquire interpreter;
    const nb::bytes mask =
        function(generated.size(), generated.empty() ? std::nullopt : std::optional(generated.back()));
    std::vector<uint32_t> words(mask.size() / sizeof(uint32_t));
    if (!words.empty()) std::memcpy(words.data(), mask.data(), words.size() * sizeof(uint32_t));
    return words;
  };
}

/// Whether every element is a plain int, not of a subclass such as bool, and fits 32 bits.
bool are_int32(const nb::list& values) {
  return std::all_of(values.begin(), values.end(), [](nb::handle value) {
    int32_t converted = 0;
    return PyLong_CheckExact(value.ptr()) && nb::try_cast(value, converted);
  });
}

void bind_request(nb::module_& module) {
  using serve::Request;
  nb::class_<Distribution>(module, "Distribution")
      .def_rw("temperature", &Distribution::temperature)
      .def_rw("top_k", &Distribution::top_k)
      .def_rw("top_p", &Distribution::top_p)
      .def_rw("min_p", &Distribution::min_p);
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def(nb::init<const Request&>())
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("distribution", &Request::distribution)
      .def_rw("seed", &Request::seed)
      .def_rw("sample", &Request::sample)
      .def_rw("stop_token_ids", &Request::stop_token_ids)
      .def_rw("logit_bias", &Request::logit_bias)
      .def_rw("presence_penalty", &Request::presence_penalty)
      .def_rw("frequency_penalty", &Request::frequency_penalty)
      .def_rw("repetition_penalty", &Request::repetition_penalty)
      .def_rw("top_logprobs", &Request::top_logprobs)
      .def_rw("scores_prompt", &Request::scores_prompt)
      .def_rw("adapter", &Request::adapter)
      .def_rw("cache_key", &Request::cache_key)
      .def("constrain", constrain)
      .def("check",
           [](const Request& request, const serve::Settings& settings) { return check(request, settings); });
}

void bind(nb::module_& module) {
  module.attr("PAGE_TOKENS") = serve::kPageTokens;
  nb::class_<serve::Settings>(module, "EngineSettings")
      .def(nb::init<>())
      .def_rw("vocabulary", &serve::Settings::vocabulary)
      .def_rw("max_length", &serve::Settings::max_length)
      .def_rw("pages", &serve::Settings::pages)
      .def_rw("step_tokens", &serve::Settings::step_tokens)
      .def_rw("step_requests", &serve::Settings::step_requests)
      .def_rw("speculate", &serve::Settings::speculate)
      .def_rw("small_step_tokens", &serve::Settings::small_step_tokens)
      .def_rw("pads_small_steps", &serve::Settings::pads_small_steps)
      .def_rw("has_states", &serve::Settings::has_states)
      .def_rw("runs_ahead", &serve::Settings::runs_ahead);
  bind_request(module);
  module.def("are_int32", are_int32);
  nb::class_<detail::Decoding>(module, "Decoding")
      .def(nb::init<const std::vector<detail::Decoding::Range>&>());
  module.def(
      "exchange_decoding",
      [](std::shared_ptr<const detail::Decoding> next) {
        return std::exchange(decoding_of_thread(), std::move(next));
      },
      nb::arg().none());
  const nb::arg any;
  nb::class_<serve::Engine>(module, "Engine")
      .def(nb::init<const serve::Settings&>())
      .def("add", &serve::Engine::add)
      .def("cancel", &serve::Engine::cancel)
      .def("step", step, any, nb::arg().none(), any, any, any, any, any, any, any, any)
      .def("reset_cache", &serve::Engine::reset_cache)
      .def("statistics", statistics_of);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
