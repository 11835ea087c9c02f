#include "cpu/blas.hpp"

#include <limits>

#include "backend/backend.hpp"
#include "cpu/elements.hpp"
#include "support/library.hpp"

namespace stretto::cpu {

using detail::row_pitch;

namespace {

// The values of CBLAS's enumerations, which are part of its binary interface.
constexpr int kRowMajor = 101;
constexpr int kAsItIs = 111;
constexpr int kTransposed = 112;

using Sgemm = void(int order, int a_form, int b_form, int m, int n, int k, float alpha, const void* a,
                   int a_pitch, const void* b, int b_pitch, float beta, void* c, int c_pitch);

Sgemm* load_sgemm() {
  const Library library({"libscipy_openblas.so", "libopenblas.so.0", "libcblas.so.3", "libblas.so.3"},
                        "The CPU back end needs it: `pip install scipy-openblas32`, or install OpenBLAS.");
  // Idle OpenBLAS threads spin, and so do PyTorch's, which made a small model twice as slow. This
  // copy of the library is ours alone; a system one is left as its owner set it.
  if (library.path().ends_with("libscipy_openblas.so")) {
    library.function<void(int)>({"scipy_openblas_set_num_threads"})(1);
  }
  return library.function<Sgemm>({"scipy_cblas_sgemm", "cblas_sgemm"});
}

struct Layout {
  int form;
  int64_t pitch;
};

Layout layout_of(const Matrix& matrix) {
  if (const std::optional<int64_t> pitch = row_pitch(matrix)) return {kAsItIs, *pitch};
  return {kTransposed, row_pitch(matrix.transposed()).value()};
}

}  // namespace

Fp32Matrix::Fp32Matrix(const Matrix& matrix) : view_(matrix) {
  if (matrix.dtype == DType::Float32 && detail::is_blas_layout(matrix) &&
      layout_of(matrix).pitch <= std::numeric_limits<int>::max()) {
    return;
  }
  // Copying in the order of memory is much faster, and BLAS takes either major.
  const bool by_columns = !row_pitch(matrix);
  const Matrix source = by_columns ? matrix.transposed() : matrix;
  copy_.resize(source.rows * source.columns);
  for (int64_t row = 0; row < source.rows; ++row) {
    load_row(source, row, 0, source.columns, copy_.data() + row * source.columns);
  }
  const Matrix copied = Matrix::row_major(copy_.data(), DType::Float32, source.rows, source.columns);
  view_ = by_columns ? copied.transposed() : copied;
}

void sgemm(const Matrix& a, const Matrix& b, const Matrix& out, Store store) {
  static Sgemm* const multiply = load_sgemm();
  const Layout left = layout_of(a);
  const Layout right = layout_of(b.transposed());
  multiply(kRowMajor, left.form, right.form, static_cast<int>(out.rows), static_cast<int>(out.columns),
           static_cast<int>(a.columns), 1, a.data, static_cast<int>(left.pitch), b.data,
           static_cast<int>(right.pitch), store == Store::Add ? 1 : 0, out.data,
           static_cast<int>(row_pitch(out).value()));
}

}  // namespace stretto::cpu
