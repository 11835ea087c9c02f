#include "cpu/blas.hpp"

#include <limits>
#include <vector>

#include "backend/backend.hpp"
#include "cpu/elements.hpp"
#include "support/library.hpp"

namespace stretto::cpu {

using detail::row_pitch;

namespace {

// The values of CBLAS's enumerations, which are part of its binary interface.
constexpr int kRowMajor = 101;
constexpr int kNotTransposed = 111;
constexpr int kTransposed = 112;

using Gemm = void(int order, int a_form, int b_form, int m, int n, int k, float alpha, const void* a,
                  int a_pitch, const void* b, int b_pitch, float beta, void* c, int c_pitch);

struct Blas {
  Blas() {
    // Idle OpenBLAS threads spin, and so do PyTorch's, which makes a small model twice as slow. Only Stretto
    // uses this copy of the library, so it is limited to one thread. A system library's settings are left
    // alone.
    if (library.path().ends_with("libscipy_openblas.so")) {
      library.function<void(int)>({"scipy_openblas_set_num_threads"})(1);
    }
  }

  Library library{{"libscipy_openblas.so", "libopenblas.so.0", "libcblas.so.3", "libblas.so.3"},
                  "The CPU back end needs it: `pip install scipy-openblas32`, or install OpenBLAS."};
  Gemm* sgemm = library.function<Gemm>({"scipy_cblas_sgemm", "cblas_sgemm"});
};

const Blas& blas() {
  static const Blas loaded;
  return loaded;
}

struct Layout {
  int form;
  int64_t pitch;
};

Layout layout_of(const Matrix& matrix) {
  if (const std::optional<int64_t> pitch = row_pitch(matrix)) return {kNotTransposed, *pitch};
  return {kTransposed, row_pitch(matrix.transposed()).value()};
}

/// An fp32 matrix in a layout that BLAS takes. It views the given matrix if that qualifies, and otherwise
/// holds a copy.
class Fp32Matrix {
 public:
  explicit Fp32Matrix(const Matrix& matrix);
  Fp32Matrix(const Fp32Matrix&) = delete;
  Fp32Matrix& operator=(const Fp32Matrix&) = delete;

  [[nodiscard]] const Matrix& view() const { return view_; }

 private:
  std::vector<float> copy_;
  Matrix view_;
};

Fp32Matrix::Fp32Matrix(const Matrix& matrix) : view_(matrix) {
  if (matrix.dtype == DType::Float32 && detail::is_blas_layout(matrix) &&
      layout_of(matrix).pitch <= std::numeric_limits<int>::max()) {
    return;
  }
  // Copying in memory order is much faster, and BLAS takes either major.
  const bool by_columns = !row_pitch(matrix);
  const Matrix source = by_columns ? matrix.transposed() : matrix;
  copy_.resize(source.rows * source.columns);
  for (int64_t row = 0; row < source.rows; ++row) {
    load_row(source, row, 0, source.columns, copy_.data() + row * source.columns);
  }
  const Matrix copied = Matrix::row_major(copy_.data(), DType::Float32, source.rows, source.columns);
  view_ = by_columns ? copied.transposed() : copied;
}

}  // namespace

void add_with_blas(const Matrix& a, const Matrix& b, const Matrix& out) {
  const Fp32Matrix wide_a(a);
  const Fp32Matrix wide_b(b);
  const Layout left = layout_of(wide_a.view());
  const Layout right = layout_of(wide_b.view().transposed());
  blas().sgemm(kRowMajor, left.form, right.form, static_cast<int>(out.rows), static_cast<int>(out.columns),
               static_cast<int>(a.columns), 1, wide_a.view().data, static_cast<int>(left.pitch),
               wide_b.view().data, static_cast<int>(right.pitch), 1, out.data,
               static_cast<int>(row_pitch(out).value()));
}

}  // namespace stretto::cpu
