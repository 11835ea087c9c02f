#include "binding/tensors.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>
#include <utility>

#include "ops/arguments.hpp"
#include "stretto/quantize.hpp"

namespace stretto::binding {
namespace {

nb::handle interned(const char* attribute) { return PyUnicode_InternFromString(attribute); }

/// The Python objects that every call needs. They are never released, so they need no interpreter at exit.
struct Torch {
  Torch() {
    const nb::module_ torch = nb::module_::import_("torch");
    tensor_type = nb::getattr(torch, "Tensor").release();
    for (auto& [dtype, handle] : dtypes) handle = nb::getattr(torch, text(dtype).c_str()).release();
    e4m3 = nb::getattr(torch, "float8_e4m3fn").release();
  }

  nb::handle tensor_type;
  nb::handle e4m3;
  std::array<std::pair<DType, nb::handle>, 6> dtypes = {{{DType::BFloat16, {}},
                                                         {DType::Float32, {}},
                                                         {DType::Float16, {}},
                                                         {DType::Int64, {}},
                                                         {DType::Int32, {}},
                                                         {DType::Bool, {}}}};
  nb::handle data_ptr = interned("data_ptr");
  nb::handle device = interned("device");
  nb::handle dtype = interned("dtype");
  nb::handle get_device = interned("get_device");
  nb::handle is_neg = interned("is_neg");
  nb::handle is_zero = interned("_is_zerotensor");
  nb::handle shape = interned("shape");
  nb::handle storage_offset = interned("storage_offset");
  nb::handle stride = interned("stride");
};

const Torch& torch() {
  static const Torch objects;
  return objects;
}

DType dtype_of(nb::handle tensor, const char* name, const Form& form) {
  const nb::object found = tensor.attr(torch().dtype);
  for (const auto& [dtype, handle] : torch().dtypes) {
    if (handle.is(found)) return dtype;
  }
  if (form.may_be_e4m3) {
    if (torch().e4m3.is(found)) return DType::Fp8;
    throw detail::WrongDType(text("`", name, "` is ", nb::str(found).c_str(),
                                  ", but must be bfloat16, float16, float32 or float8_e4m3fn."));
  }
  detail::require_dtype(form.may_be_bytes && nb::cast<int>(found.attr("itemsize")) == 1, "`", name, "` is ",
                        nb::str(found).c_str(), ", but must be bfloat16, float16 or float32, or for indices ",
                        "int32 or int64. Cast it.");
  return kByte;
}

/// Converting a torch.SymInt makes the compiled graph depend on its value. A token count is only looked at.
int64_t to_size(nb::handle size, bool counts_tokens) {
  if (PyLong_CheckExact(size.ptr())) return nb::cast<int64_t>(size);
  if (!counts_tokens) return nb::cast<int64_t>(nb::int_(size));
  const nb::object hint = size.attr("node").attr("hint");
  return hint.is_none() ? 0 : nb::cast<int64_t>(nb::int_(hint));
}

/// Several dimensions as one.
struct Axis {
  int64_t size = 1;
  int64_t stride = 0;
  bool is_even = true;

  /// Takes the dimensions from the innermost to the outermost.
  void add(int64_t outer_size, int64_t outer_stride) {
    if (size == 1) stride = outer_stride;
    is_even = is_even && (outer_size == 1 || outer_stride == size * stride);
    size *= outer_size;
  }
};

/// A tensor's dimensions, folded into those of a stack of matrices.
struct Axes {
  Axis columns{.stride = 1};
  Axis rows;
  Axis matrices;

  /// `depth` counts from the innermost dimension.
  Axis& at(size_t depth, bool is_stack) {
    return depth == 0 ? columns : (depth == 1 || !is_stack ? rows : matrices);
  }

  [[nodiscard]] bool is_even() const { return rows.is_even && matrices.is_even; }

  [[nodiscard]] MatrixStack over(void* data, DType dtype) const {
    return {{data, dtype, rows.size, columns.size, rows.stride, columns.stride},
            matrices.size,
            matrices.size > 1 ? matrices.stride : rows.size * rows.stride};
  }
};

// A view of a storage that has been freed has its offset for an address.
constexpr uintptr_t kAboveAnyOffset = uintptr_t{1} << 40;

bool has_memory(nb::handle tensor, const Matrix& matrix) {
  const auto address = reinterpret_cast<uintptr_t>(matrix.data);
  if (address == 0 || address >= kAboveAnyOffset) return address != 0;
  return address != nb::cast<uintptr_t>(tensor.attr(torch().storage_offset)()) * size_of(matrix.dtype);
}

/// `shape` has the tensor's sizes and dtype.
void* address_of(nb::handle tensor, const char* name, Matrix shape, bool needs_memory) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives addresses as integers.
  shape.data = reinterpret_cast<void*>(nb::cast<uintptr_t>(tensor.attr(torch().data_ptr)()));
  if (needs_memory && !has_memory(tensor, shape)) {
    refuse("`", name, "`, a ", shape, " ", nb::type_name(tensor.type()).c_str(),
           ", has no memory of its own. It may be sharded, quantized or freed; pass a plain tensor.");
  }
  return shape.data;
}

bool is_tensor(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr())) != 0;
}

[[noreturn]] void refuse_type(nb::handle value, const char* name) {
  throw nb::type_error(
      text("`", name, "` must be a tensor, but is ", nb::str(value.type().attr("__name__")).c_str(), ".")
          .c_str());
}

void require_rank(const char* name, const nb::tuple& sizes, const Form& form) {
  if (sizes.size() == form.rank.value_or(sizes.size())) return;
  refuse("`", name, "` has shape ", nb::str(nb::list(nb::handle(sizes))).c_str(), ", but must have ",
         *form.rank, " dimension(s).");
}

}  // namespace

nb::handle torch_dtype(DType dtype) {
  for (const auto& [known, handle] : torch().dtypes) {
    if (known == dtype) return handle;
  }
  refuse("PyTorch has no dtype ", dtype, ".");
}

Matrix TensorReader::matrix(nb::handle tensor, const char* name, const Form& form) {
  if (const std::optional<MatrixStack> found = usual_view(tensor, form, false)) return found->first;
  return view(tensor, name, form, false).first;
}

MatrixStack TensorReader::stack(nb::handle tensor, const char* name, const Form& form) {
  if (const std::optional<MatrixStack> found = usual_view(tensor, form, true)) return *found;
  return view(tensor, name, form, true);
}

MatrixStack TensorReader::view(nb::handle tensor, const char* name, const Form& form, bool is_stack) {
  if (!is_tensor(tensor)) {
    if (form.may_be_quantized && nb::isinstance<nb::tuple>(tensor)) return quantized_view(tensor, name, form);
    refuse_type(tensor, name);
  }
  const bool is_first = !first_;
  check_device(tensor, name);
  const bool has_strides = mode_ != Mode::Shapes;
  if (has_strides) tensor = resolved(tensor, name);

  const auto sizes = nb::borrow<nb::tuple>(tensor.attr(torch().shape));
  const auto strides = has_strides ? nb::borrow<nb::tuple>(tensor.attr(torch().stride)()) : sizes;
  require_rank(name, sizes, form);
  Axes axes;
  int64_t elements = 1;
  for (size_t axis = sizes.size(), depth = 0; axis-- > 0; ++depth) {
    const int64_t size = to_size(sizes[axis], form.is_by_token && depth > 0);
    axes.at(depth, is_stack).add(size, has_strides ? nb::cast<int64_t>(strides[axis]) : elements);
    elements *= size;
  }
  require(axes.is_even() || elements == 0, "The leading dimensions of `", name,
          "` are unevenly spaced in memory. Make it contiguous.");
  MatrixStack found = axes.over(nullptr, dtype_of(tensor, name, form));

  if (mode_ == Mode::Shapes) {
    if (!is_first || !form.is_by_token) return found;
    nb::object tokens = nb::int_(1);
    for (size_t axis = 0; axis + 1 < sizes.size(); ++axis) tokens = tokens * nb::handle(sizes[axis]);
    if (!PyLong_CheckExact(tokens.ptr())) symbolic_tokens_ = tokens;
    token_hint_ = found.first.rows;
    return found;
  }
  found.first.data = address_of(tensor, name, found.first, mode_ == Mode::Run && elements > 0);
  return found;
}

Tensor TensorReader::strided(nb::handle tensor, const char* name, const Form& form) {
  if (const std::optional<ExportedTensor> plain = usual(tensor);
      plain && plain->sizes.size() <= Tensor::kMaxRank) {
    Tensor found{plain->data, plain->dtype, static_cast<int>(plain->sizes.size())};
    std::ranges::copy(plain->sizes, found.sizes.begin());
    if (mode_ == Mode::Run) std::ranges::copy(plain->strides, found.strides.begin());
    return found;
  }
  if (!is_tensor(tensor)) refuse_type(tensor, name);
  check_device(tensor, name);
  const auto sizes = nb::borrow<nb::tuple>(tensor.attr(torch().shape));
  require(sizes.size() <= Tensor::kMaxRank, "`", name, "` has ", sizes.size(),
          " dimensions, which is too many.");
  Tensor found{nullptr, dtype_of(tensor, name, form), static_cast<int>(sizes.size())};
  for (int axis = 0; axis < found.rank; ++axis) found.sizes.at(axis) = to_size(sizes[axis], true);
  if (mode_ == Mode::Shapes) return found;

  tensor = resolved(tensor, name);
  const auto strides = nb::borrow<nb::tuple>(tensor.attr(torch().stride)());
  for (int axis = 0; axis < found.rank; ++axis) found.strides.at(axis) = nb::cast<int64_t>(strides[axis]);
  found.data = address_of(tensor, name, Matrix::row_major(nullptr, found.dtype, found.elements(), 1),
                          mode_ == Mode::Run && found.elements() > 0);
  return found;
}

std::optional<ExportedTensor> TensorReader::usual(nb::handle tensor) {
  if (mode_ == Mode::DryRun || !is_tensor(tensor)) return std::nullopt;
  if (mode_ == Mode::Run && tensor.attr(torch().is_neg)().is(Py_True)) return std::nullopt;
  std::optional<ExportedTensor> found = exported(tensor);
  // A tensor that PyTorch only notes to be zero has no address either.
  if (!found || reinterpret_cast<uintptr_t>(found->data) < kAboveAnyOffset) return std::nullopt;
  if (mode_ == Mode::Shapes) found->data = nullptr;
  if (!first_) {
    first_ = tensor;
    first_index_ = found->device;
  }
  return first_index_ == found->device ? found : std::nullopt;
}

std::optional<MatrixStack> TensorReader::usual_view(nb::handle tensor, const Form& form, bool is_stack) {
  const std::optional<ExportedTensor> found = usual(tensor);
  if (!found) return std::nullopt;
  const size_t rank = found->sizes.size();
  Axes axes;
  int64_t elements = 1;
  for (size_t axis = rank, depth = 0; axis-- > 0; ++depth) {
    axes.at(depth, is_stack).add(found->sizes[axis], mode_ == Mode::Shapes ? elements : found->strides[axis]);
    elements *= found->sizes[axis];
  }
  if (!axes.is_even() || rank != form.rank.value_or(rank)) return std::nullopt;
  return axes.over(found->data, found->dtype);
}

MatrixStack TensorReader::quantized_view(nb::handle packed, const char* name, const Form& form) {
  const auto format_name = nb::cast<std::string_view>(packed.attr("format"));
  const DType format =
      format_name == "fp8" ? DType::Fp8 : (format_name == "mxfp8" ? DType::MxFp8 : DType::NvFp4);
  const auto number = [&](const char* field) { return to_size(packed.attr(field), false); };
  const MatrixStack codes = stack(packed.attr("codes"), name, {.rank = form.rank, .may_be_bytes = true});
  Quantized quantized{.format = format,
                      .count = codes.count,
                      .shape = {codes.first.rows, number("columns")},
                      .block = {number("block_rows"), number("block_columns")},
                      .codes = codes.first.row_range(0, codes.count * codes.first.rows),
                      .scales = matrix(packed.attr("scales"), name, {.may_be_bytes = true}),
                      .outer = std::nullopt};
  if (codes.first.rows == 1) quantized.codes.row_stride = codes.stride;
  require(codes.stride == codes.first.rows * quantized.codes.row_stride ||
              quantized.codes.rows * quantized.codes.columns == 0,
          "The codes of `", name, "` must be contiguous.");
  if (format == DType::NvFp4) quantized.outer = matrix(packed.attr("outer"), name, kAnyShape);
  return quantized.weights();
}

void TensorReader::check_device(nb::handle tensor, const char* name) {
  // The index alone is cheaper to compare. It is the same for the CPU and meta, which `has_memory` tells
  // apart.
  const auto device_of = [&](nb::handle each) {
    return mode_ == Mode::Shapes ? nb::object(each.attr(torch().device)) : each.attr(torch().get_device)();
  };
  if (!first_) {
    first_ = tensor;
    if (mode_ == Mode::Run) first_index_ = nb::cast<int>(device_of(tensor));
    return;
  }
  if (!first_device_) first_device_ = device_of(first_);
  if (device_of(tensor).not_equal(first_device_)) {
    const auto device_name = [](nb::handle each) {
      return nb::str(nb::handle(nb::getattr(each, torch().device)));
    };
    refuse("`", name, "` is on ", device_name(tensor).c_str(), " and the input on ",
           device_name(first_).c_str(), ". Move them to one device.");
  }
}

nb::handle TensorReader::resolved(nb::handle tensor, const char* name) {
  // PyTorch may only note that a tensor is negated or zero, as it does in some of its own gradients.
  const bool is_negated = tensor.attr(torch().is_neg)().is(Py_True);
  if (are_outputs_) {
    require(!is_negated, "`", name,
            "` is to be updated in place, but is a negated view. Pass its `resolve_neg()`.");
    return tensor;
  }
  if (!is_negated && !tensor.attr(torch().is_zero)().is(Py_True)) return tensor;
  return copies_.emplace_back(tensor.attr("clone")());
}

}  // namespace stretto::binding
