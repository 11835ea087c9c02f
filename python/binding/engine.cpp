// Binds what lies below the operations: `run`, which tests and benchmarks call, and the faults of kernels.
#include "engine/engine.hpp"

#include <array>
#include <bit>

#include "backend/copy.hpp"
#include "binding/operation.hpp"
#include "cuda/driver.hpp"
#include "engine/fault.hpp"
#include "ops/arguments.hpp"
#include "stretto/linear.hpp"

namespace stretto::binding {
namespace {

using OptionalMatrices = std::vector<std::optional<Matrix>>;

/// How a result is stored. `Padded` overwrites the memory between its rows too.
enum class ResultStore { Overwrite, Padded, Add };
constexpr std::array kStores = {std::pair("overwrite", ResultStore::Overwrite),
                                std::pair("padded", ResultStore::Padded), std::pair("add", ResultStore::Add)};

struct Run {
  Program program = no_epilogue();
  Product product;
  std::optional<detail::Batch> batch;
  std::vector<Operand> operands;
};

/// There is a term for each of `a`, and the terms divide `b` evenly among them.
void arguments(Fields& fields, Run& call) {
  std::vector<Matrix> a;
  std::vector<Matrix> b;
  fields.tensor("a", a, kWeight);
  fields.tensor("b", b, kWeight);
  require(a.empty() || b.size() % a.size() == 0, "The terms of `a` must divide `b` evenly.");
  for (size_t term = 0; term < a.size(); ++term) {
    const size_t each = b.size() / a.size();
    const std::span<const Matrix> own = std::span(b).subspan(term * each, each);
    call.product.terms.push_back({a[term], {own.begin(), own.end()}});
  }
  fields.tensor("row_count", call.product.row_count, kAnyShape);
  fields.tensor("depth_count", call.product.depth_count, kAnyShape);
  fields.program("program", call.program);
  fields.operands(call.operands);

  std::optional<int64_t> batch_count;
  detail::Batch batch;
  fields.option("batch_count", batch_count);
  fields.option("is_symmetric", batch.is_symmetric);
  fields.option("starts_at_diagonal", batch.starts_at_diagonal);
  fields.option("is_precise", batch.is_precise);
  fields.option("b_spacing", batch.b_spacing);
  batch.count = batch_count.value_or(1);
  if (batch_count) call.batch = batch;
}

/// The other lists may be shorter than `results`. Each of `columnwise` is the transpose of its result.
void results(Fields& fields, std::vector<Result>& results) {
  OptionalMatrices plain;
  OptionalMatrices rowwise;
  OptionalMatrices columnwise;
  std::vector<ResultStore> stores;
  fields.tensor("results", plain, kAnyShape);
  fields.tensor("rowwise", rowwise, kWeight);
  fields.tensor("columnwise", columnwise, kWeight);
  fields.choice("stores", stores, kStores);
  rowwise.resize(plain.size());
  columnwise.resize(plain.size());
  stores.resize(plain.size());
  for (size_t i = 0; i < plain.size(); ++i) {
    Result& result =
        results.emplace_back(plain[i], stores[i] == ResultStore::Add ? Store::Add : Store::Overwrite);
    result.owns_padding = stores[i] == ResultStore::Padded;
    if (rowwise[i]) result.quantized.push_back(*rowwise[i]);
    if (columnwise[i]) result.quantized.push_back(columnwise[i]->transposed());
  }
}

void run_product(const Context& context, const Run& call, const std::vector<Result>& results) {
  if (!call.batch) return run(context, call.program, call.product, call.operands, results);
  detail::Engine(context).run(call.program, call.product, *call.batch, call.operands, results);
}

void flag(Fields& fields, Matrix& flag) { fields.tensor("flag", flag, kAnyShape); }

void elsewhere(Fields& fields, std::optional<Matrix>& number) {
  fields.tensor("elsewhere", number, kAnyShape);
}

/// Each range is three numbers: the target's address, the source's or zero, and the bytes.
void ranges(Fields& fields, std::vector<int64_t>& numbers) { fields.option("ranges", numbers); }

void copy_if(const Context& context, const Matrix& flag, const std::vector<int64_t>& numbers) {
  require(flag.dtype == DType::Float32 && flag.rows * flag.columns == 1, "`flag` is ", flag,
          ", but must be one float32.");
  std::vector<abi::CopyIf::Range> ranges;
  for (size_t i = 0; i + 2 < numbers.size(); i += 3)
    ranges.push_back(
        {std::bit_cast<char*>(numbers[i]), std::bit_cast<char*>(numbers[i + 1]), numbers[i + 2]});
  detail::Engine(context).launch(detail::CopyIfParams{static_cast<const float*>(flag.data), ranges});
}

struct OnDemandMemory {
  std::shared_ptr<void> memory;
};

void bind(nb::module_& module) {
  define("run", run_product, arguments, results);
  define("copy_if", copy_if, flag, ranges);
  define("fault_flag", detail::flag_device_fault, elsewhere, flag);
  nb::class_<OnDemandMemory>(module, "OnDemandMemory")
      .def("__init__",
           [](OnDemandMemory* self, int device, size_t bytes) {
             new (self) OnDemandMemory{cuda::allocate_on_demand(device, bytes)};
           })
      .def_prop_ro("address", [](const OnDemandMemory& self) { return cuda::address_of(self.memory.get()); });
  module.def("before_raising_device_fault", [](nb::callable action) {
    // The reference is never given back, because C++ keeps it past the interpreter's end.
    detail::before_throwing_device_fault([kept = action.release()] {
      const nb::gil_scoped_acquire interpreter;
      kept();
    });
  });
  module.def("raise_device_fault", detail::throw_device_fault);
  module.def("may_have_device_fault", detail::may_have_device_fault);
  module.def("peer_faults_thrown", detail::peer_faults_thrown);
}

const Feature kFeature(bind);

}  // namespace
}  // namespace stretto::binding
