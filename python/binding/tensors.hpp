// Turns PyTorch's tensors into matrices, without linking to libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <vector>

#include "binding/dlpack.hpp"
#include "stretto/matrix.hpp"
#include "stretto/tensor.hpp"

namespace stretto::binding {

namespace nb = nanobind;

/// What a tensor argument may look like. As a Matrix, its leading dimensions together are the rows. As a
/// MatrixStack, its last two dimensions are a matrix and those before count the matrices.
struct Form {
  std::optional<size_t> rank = std::nullopt;
  /// Its leading dimensions count tokens, which torch.compile may keep symbolic. It fixes all other sizes.
  bool is_by_token = false;
  /// A stretto._packed.Packed may take its place.
  bool may_be_quantized = false;
  /// Any dtype of one byte is read as kByte.
  bool may_be_bytes = false;
  /// torch.float8_e4m3fn is read as Fp8.
  bool may_be_e4m3 = false;
};

constexpr Form kAnyShape{};
constexpr Form kByToken{.is_by_token = true};
constexpr Form kVector{.rank = 1};
constexpr Form kMatrix{.rank = 2};
constexpr Form kWeight{.rank = 2, .may_be_quantized = true};

nb::handle torch_dtype(DType dtype);

/// Reads the tensors of one call, and checks that they share a device.
class TensorReader {
 public:
  /// `Shapes` reads no addresses or strides, so it also takes the fake tensors of torch.compile.
  enum class Mode { Shapes, DryRun, Run };

  explicit TensorReader(Mode mode) : mode_(mode) {}

  /// The tensors that follow are written to, so a copy cannot stand in for one of them.
  void begin_outputs() { are_outputs_ = true; }

  Matrix matrix(nb::handle tensor, const char* name, const Form& form);
  MatrixStack stack(nb::handle tensor, const char* name, const Form& form);
  /// Keeps every dimension. torch.compile may keep any of them symbolic.
  Tensor strided(nb::handle tensor, const char* name, const Form& form);

  /// The token count of the first tensor as a torch.SymInt, or null if that count is a plain number.
  [[nodiscard]] nb::handle symbolic_tokens() const { return symbolic_tokens_; }
  /// The value that the checks have seen in its place.
  [[nodiscard]] int64_t token_hint() const { return token_hint_; }

 private:
  MatrixStack view(nb::handle tensor, const char* name, const Form& form, bool is_stack);
  /// Reads a tensor through DLPack, which is fast. It returns nothing for one that is unusual or wrong.
  std::optional<ExportedTensor> usual(nb::handle tensor);
  /// The same as `view`, for such a tensor.
  std::optional<MatrixStack> usual_view(nb::handle tensor, const Form& form, bool is_stack);
  MatrixStack quantized_view(nb::handle packed, const char* name, const Form& form);
  void check_device(nb::handle tensor, const char* name);
  /// Returns the tensor, or a copy if its values are not those in its memory.
  nb::handle resolved(nb::handle tensor, const char* name);

  Mode mode_;
  bool are_outputs_ = false;
  nb::handle first_;
  std::optional<int> first_index_;
  nb::object first_device_;
  nb::object symbolic_tokens_;
  int64_t token_hint_ = 0;
  std::vector<nb::object> copies_;
};

}  // namespace stretto::binding
