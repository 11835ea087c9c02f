#include "binding/arguments.hpp"

#include <array>
#include <utility>

#include "binding/quantized.hpp"
#include "support/text.hpp"

namespace nb = nanobind;

namespace stretto::binding {
namespace {

/// Interned, and never released, so that they need no interpreter at exit.
nb::handle name(const char* attribute) { return PyUnicode_InternFromString(attribute); }

Matrix view_of(nb::handle tensor, bool as_bytes) {
  static const nb::handle data_ptr = name("data_ptr");
  static const nb::handle dtype = name("dtype");
  static const nb::handle itemsize = name("itemsize");
  static const nb::handle shape = name("shape");
  static const nb::handle stride = name("stride");

  const auto sizes = nb::borrow<nb::tuple>(tensor.attr(shape));
  const size_t rank = sizes.size();
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
  Matrix matrix{reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr(data_ptr)())),
                as_bytes && nb::cast<int>(tensor.attr(dtype).attr(itemsize)) == 1
                    ? DType::Bool
                    : dtype_of(tensor.attr(dtype)),
                1,
                1,
                0,
                1};
  if (rank == 0) return matrix;
  const auto strides = nb::borrow<nb::tuple>(tensor.attr(stride)());
  matrix.columns = nb::cast<int64_t>(sizes[rank - 1]);
  matrix.column_stride = nb::cast<int64_t>(strides[rank - 1]);
  bool is_even = true;
  for (size_t axis = rank - 1; axis-- > 0;) {
    const auto size = nb::cast<int64_t>(sizes[axis]);
    const auto step = nb::cast<int64_t>(strides[axis]);
    if (matrix.rows == 1) matrix.row_stride = step;
    is_even = is_even && (size == 1 || step == matrix.rows * matrix.row_stride);
    matrix.rows *= size;
  }
  require(is_even || matrix.rows * matrix.columns == 0,
          "a tensor whose rows are unevenly spaced reached the native library.");
  return matrix;
}

/// A view of a storage that has been freed has its offset for an address.
bool has_memory(nb::handle tensor, const Matrix& matrix) {
  static const nb::handle storage_offset = name("storage_offset");
  constexpr uintptr_t kAboveAnyOffset = uintptr_t{1} << 40;
  const auto address = reinterpret_cast<uintptr_t>(matrix.data);
  if (address == 0 || address >= kAboveAnyOffset) return address != 0;
  return address != nb::cast<uintptr_t>(tensor.attr(storage_offset)()) * size_of(matrix.dtype);
}

}  // namespace

DType dtype_of(nb::handle torch_dtype) {
  static const auto known = [] {
    const nb::module_ torch = nb::module_::import_("torch");
    std::vector<std::pair<nb::handle, DType>> pairs;
    for (const DType dtype :
         {DType::BFloat16, DType::Float32, DType::Float16, DType::Int64, DType::Int32, DType::Bool}) {
      pairs.emplace_back(nb::getattr(torch, text(dtype).c_str()).release(), dtype);
    }
    return pairs;
  }();
  for (const auto& [handle, dtype] : known) {
    if (handle.is(torch_dtype)) return dtype;
  }
  refuse("a tensor is ", nb::str(torch_dtype).c_str(),
         ", but Stretto takes float32, bfloat16, float16, int32, int64 and bool.");
}

Matrix matrix_of(nb::handle tensor, bool is_dry_run, bool as_bytes) {
  const Matrix matrix = view_of(tensor, as_bytes);
  if (!is_dry_run && matrix.rows * matrix.columns > 0 && !has_memory(tensor, matrix)) {
    refuse("a ", matrix, " ", nb::type_name(tensor.type()).c_str(), " has no memory of its own. It may be ",
           "sharded, quantized or freed; pass a plain tensor.");
  }
  return matrix;
}

Tensors::Tensors(const nb::list& tensors, bool is_dry_run) {
  matrices_.reserve(tensors.size());
  for (const nb::handle tensor : tensors) {
    std::optional<Matrix>& matrix = matrices_.emplace_back();
    if (nb::isinstance<nb::tuple>(tensor)) {
      matrix = quantized_matrix_of(nb::borrow<nb::tuple>(tensor), is_dry_run);
    } else if (!tensor.is_none()) {
      matrix = matrix_of(tensor, is_dry_run);
    }
  }
}

std::optional<Matrix> Tensors::optional() {
  require(taken_ < matrices_.size(), "an operation was given only ", matrices_.size(),
          " tensors, but needs more.");
  return matrices_[taken_++];
}

Matrix Tensors::next() {
  const std::optional<Matrix> matrix = optional();
  if (!matrix) refuse("tensor ", taken_ - 1, " of an operation is None, but is required.");
  return *matrix;
}

std::vector<std::optional<Matrix>> Tensors::optional(size_t count) {
  std::vector<std::optional<Matrix>> taken(count);
  for (std::optional<Matrix>& matrix : taken) matrix = optional();
  return taken;
}

std::vector<Matrix> Tensors::next(size_t count) {
  std::vector<Matrix> taken(count);
  for (Matrix& matrix : taken) matrix = next();
  return taken;
}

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

}  // namespace stretto::binding
