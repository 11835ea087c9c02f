#include "support/text.hpp"

namespace stretto {

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  switch (dtype) {
    case DType::Float32: return stream << "float32";
    case DType::BFloat16: return stream << "bfloat16";
    case DType::Float16: return stream << "float16";
    case DType::Int32: return stream << "int32";
    case DType::Int64: return stream << "int64";
    case DType::Bool: return stream << "bool";
    case DType::Fp8: return stream << "fp8";
    case DType::MxFp8: return stream << "mxfp8";
    case DType::NvFp4: return stream << "nvfp4";
  }
  return stream;
}

std::ostream& operator<<(std::ostream& stream, const Matrix& matrix) {
  return stream << matrix.rows << " x " << matrix.columns << ' ' << matrix.dtype;
}

}  // namespace stretto
