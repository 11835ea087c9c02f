// The CPU's matrix product, in fp32, from OpenBLAS or any other CBLAS.
#pragma once

#include <vector>

#include "stretto/matrix.hpp"

namespace stretto::cpu {

/// A matrix in a form that BLAS takes: itself if it is one, or else a copy.
class Fp32Matrix {
 public:
  explicit Fp32Matrix(const Matrix& matrix);
  Fp32Matrix(Fp32Matrix&&) = default;
  Fp32Matrix(const Fp32Matrix&) = delete;

  [[nodiscard]] const Matrix& view() const { return view_; }

 private:
  std::vector<float> copy_;
  Matrix view_;
};

/// `a` times the transpose of `b`, into a row-major `out`. All are fp32 in a BLAS layout.
void sgemm(const Matrix& a, const Matrix& b, const Matrix& out, Store store);

/// As `sgemm` with Store::Add, and slower, but a row's bits do not depend on the other rows or on its place.
void add_with_rows_alike(const Matrix& a, const Matrix& b, const Matrix& out);

}  // namespace stretto::cpu
