// The extension module stretto._native. python/stretto/_native.pyi describes it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "backend/diagnostics.hpp"
#include "binding/call_context.hpp"
#include "binding/operation.hpp"
#include "cuda/driver.hpp"
#include "cuda/jit/compile.hpp"
#include "cuda/jit/disk_cache.hpp"
#include "cuda/kernel.hpp"
#include "ops/arguments.hpp"
#include "support/library.hpp"

namespace stretto::binding {
namespace {

using detail::GemmRun;
using detail::KernelReport;
using detail::Tuning;

/// Runs an operation into the outputs that `arguments` names. On meta tensors it reports the kernels instead.
KernelReports run_operation(std::string_view name, const nb::dict& arguments, int device, uintptr_t stream,
                            nb::handle allocate, const Settings& settings, bool allow_tf32, bool is_exact,
                            DryRunTarget dry_run) {
  CallContext call(device, stream, allocate, settings, allow_tf32, is_exact, dry_run);
  const Definition& definition = definition_of(name);
  Fields fields(definition.fields, arguments, call.mode());
  definition.run(fields, call.context());
  return call.take_reports();
}

/// Checks an operation's arguments, and returns the shape and dtype of each output that they need.
nb::dict output_specs(std::string_view name, const nb::dict& arguments) {
  const Definition& definition = definition_of(name);
  Fields fields(definition.fields, arguments, TensorReader::Mode::Shapes);
  const auto size = [&tensors = fields.tensors()](int64_t value, int64_t per_token) -> nb::object {
    if (per_token == 0 || !tensors.symbolic_tokens()) return nb::int_(value);
    return tensors.symbolic_tokens() * nb::int_(per_token) +
           nb::int_(value - per_token * tensors.token_hint());
  };
  nb::dict specs;
  if (!definition.allocate_outputs) return specs;
  definition.allocate_outputs(fields, [&](const OutputSpec& output) -> void* {
    const nb::tuple spec = nb::make_tuple(nb::make_tuple(size(output.rows, output.rows_per_token),
                                                         size(output.columns, output.columns_per_token)),
                                          torch_dtype(output.dtype));
    if (!output.index) {
      specs[output.name] = spec;
      return nullptr;
    }
    auto list = nb::borrow<nb::list>(specs.attr("setdefault")(output.name, nb::list()));
    while (std::cmp_less(list.size(), *output.index)) list.append(nb::none());
    list.append(spec);
    return nullptr;
  });
  return specs;
}

void bind_operations(nb::module_& module) {
  nb::class_<Field>(module, "Field")
      .def_ro("name", &Field::key)
      .def_ro("type", &Field::type)
      .def_ro("default", &Field::default_value)
      .def_ro("is_output", &Field::is_output)
      .def_ro("may_be_quantized", &Field::may_be_quantized)
      .def_ro("is_program", &Field::is_program);
  module.def("fields", [](std::string_view name) { return definition_of(name).fields; });
  module.def("output_specs", output_specs);
  module.def("run", run_operation);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const detail::WrongDType& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
  });
  Feature::bind_all(module);
}

void bind_diagnostics(nb::module_& module) {
  nb::class_<Tuning>(module, "Tuning")
      .def(nb::init<>())
      .def_rw("tile_width", &Tuning::tile_width)
      .def_rw("ping_pong", &Tuning::ping_pong)
      .def_rw("cluster", &Tuning::cluster)
      .def_rw("stages", &Tuning::stages)
      .def_rw("subtile_width", &Tuning::subtile_width)
      .def_rw("raster_group", &Tuning::raster_group);
  nb::class_<Settings>(module, "Settings")
      .def(nb::init<>())
      .def_rw("force_general_path", &Settings::force_general_path)
      .def_rw("tuning", &Settings::tuning)
      .def_rw("tunes", &Settings::tunes)
      .def_rw("attention_schedule", &Settings::attention_schedule)
      .def_rw("observer", &Settings::observer, nb::arg().none());
  nb::class_<GemmRun>(module, "GemmRun")
      .def_ro("program", &GemmRun::program)
      .def_ro("rows", &GemmRun::rows)
      .def_ro("columns", &GemmRun::columns)
      .def_ro("k", &GemmRun::k)
      .def_ro("transposed_weights", &GemmRun::transposed_weights)
      .def("repeat", [](const GemmRun& run, const Tuning& tuning) { run.repeat(tuning); });
  nb::class_<KernelReport>(module, "KernelReport")
      .def_ro("kind", &KernelReport::kind)
      .def_ro("name", &KernelReport::name)
      .def_ro("configuration", &KernelReport::configuration)
      .def_ro("source", &KernelReport::source)
      .def_ro("fallback_reason", &KernelReport::fallback_reason);

  // Whoever waits for a kernel must not hold the GIL, which `elsewhere` needs.
  module.def(
      "compile",
      [](const std::string& source, int architecture, const std::function<void()>& elsewhere) {
        return cuda::compile(source, architecture, elsewhere).log;
      },
      nb::arg("source"), nb::arg("architecture"), nb::arg("elsewhere") = nb::none(),
      nb::call_guard<nb::gil_scoped_release>());
  module.def("cubin", [](const std::string& source, int architecture) {
    const std::string& cubin = [&]() -> const std::string& {
      const nb::gil_scoped_release other_threads_may_run;
      return cuda::compile(source, architecture).code;
    }();
    return nb::bytes(cubin.data(), cubin.size());
  });
  module.def("needs_compiling", cuda::needs_compiling);
  module.def("nvrtc_path", cuda::nvrtc_path);
  module.def("nvrtc_version", cuda::nvrtc_version);
  module.def("driver_version", cuda::driver_version);
  module.def("opened_libraries", opened_libraries);
  module.def("prepare_cache", [] {
    const cuda::DiskCache cache = cuda::DiskCache::from_environment();
    const std::string folder = cache.folder();
    const bool is_writable = cache.prepare_to_store();
    const auto [entries, bytes, distrusted] = cache.contents();
    return std::tuple(nb::bytes(folder.data(), folder.size()), is_writable, entries, bytes, cache.max_bytes(),
                      distrusted);
  });
  module.def("compile_counts", [] {
    const auto [compiled, read_from_disk] = cuda::compile_counts();
    return std::tuple(compiled, read_from_disk);
  });
}

}  // namespace
}  // namespace stretto::binding

NB_MODULE(_native, module) {
  using namespace stretto;           // NOLINT(google-build-using-namespace)
  using namespace stretto::binding;  // NOLINT(google-build-using-namespace)

  // PyTorch's registry keeps the function that holds our Settings alive past the interpreter's end.
  nb::set_leak_warnings(false);
  bind_diagnostics(module);
  bind_operations(module);
  module.attr("CPU") = kCpu;
  module.attr("META") = kMeta;
  module.attr("HOPPER") = cuda::kHopper;
  module.attr("MAX_SIZE") = detail::kMaxSize;
  module.attr("MAX_POSITIONS") = detail::kMaxExactIndex;
  module.def("add_library_folder", add_library_folder);
}
