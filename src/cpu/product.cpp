// K is divided into blocks of kBlockK. Within a block, lane i of a vector sums the terms whose index is i
// modulo kLanes, in rising order. A fixed tree adds the lanes, and the blocks' sums are added to the result
// in rising order. Vectors lie along K, as a weight does in memory, so a product with one row reads its
// weight once and transposes nothing.
#include "cpu/product.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/elements.hpp"
#include "support/arithmetic.hpp"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace stretto::cpu {
namespace {

// These two define the order of summation. The other sizes affect only the speed.
constexpr int64_t kLanes = 8;
constexpr int64_t kBlockK = 1024;

// A tile's sums and operands fill the 16 vector registers of AVX2.
constexpr int kTileRows = 3;
constexpr int kTileColumns = 4;
// The rows of `a` that meet each strip of `b` should stay in the L2 cache.
constexpr int64_t kPanelValues = int64_t{80} * 1024;
// A transposed operand is read in runs of this many elements, which is a cache line of 16-bit values.
constexpr int64_t kTransposedRun = 32;

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

struct Portable {
  static void multiply_add(const Lanes& a, const Lanes& b, Lanes& sum) { sum += a * b; }
};

#ifdef __x86_64__
/// The instruction is written out, because a compiler would fuse some shapes of tile and not others.
struct Avx2 {
  [[gnu::target("avx2,fma")]] static void multiply_add(const Lanes& a, const Lanes& b, Lanes& sum) {
    sum = _mm256_fmadd_ps(a, b, sum);
  }
};
#endif

/// Rows of at most one K block in fp32, each padded with zeros to whole vectors.
class Panel {
 public:
  // The extra vector keeps rows out of each other's cache sets, and tiles may read up to a whole tile of
  // rows.
  Panel(int64_t rows, int64_t k)
      : pitch_(round_up(k, kLanes) + kLanes), storage_((round_up(rows, kTileColumns) * pitch_) + kLanes) {
    void* first = storage_.data();
    size_t bytes = storage_.size() * sizeof(float);
    values_ = static_cast<float*>(std::align(sizeof(Lanes), bytes - sizeof(Lanes), first, bytes));
  }
  Panel(const Panel&) = delete;
  Panel& operator=(const Panel&) = delete;

  [[gnu::always_inline]] void load(const Matrix& matrix) {
    if (matrix.column_stride == 1) {
      for (int64_t i = 0; i < matrix.rows; ++i) load_contiguous(matrix, i);
    } else {
      load_transposed(matrix.transposed());
    }
    const int64_t padding = round_up(matrix.columns, kLanes) - matrix.columns;
    for (int64_t i = 0; padding > 0 && i < matrix.rows; ++i)
      std::fill_n(row(i) + matrix.columns, padding, 0.0F);
  }

  [[nodiscard]] float* row(int64_t index) const { return values_ + index * pitch_; }

 private:
  [[gnu::always_inline]] void load_contiguous(const Matrix& matrix, int64_t index) const {
    float* to = row(index);
    if (matrix.dtype != DType::BFloat16) return load_row(matrix, index, 0, matrix.columns, to);
    // Widening a bf16 weight is most of the work for one row, so it is done here with the wide instructions.
    const uint16_t* from = static_cast<const uint16_t*>(matrix.data) + index * matrix.row_stride;
    for (int64_t i = 0; i < matrix.columns; ++i) to[i] = std::bit_cast<float>(uint32_t{from[i]} << 16);
  }

  [[gnu::always_inline]] void load_transposed(const Matrix& stored) const {
    float runs[kLanes][kTransposedRun] = {};
    for (int64_t k = 0; k < stored.rows; k += kLanes) {
      for (int64_t first = 0; first < stored.columns; first += kTransposedRun) {
        const int64_t count = std::min(kTransposedRun, stored.columns - first);
        for (int64_t lane = 0; lane < std::min(kLanes, stored.rows - k); ++lane)
          load_row(stored, k + lane, first, count, runs[lane]);
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t lane = 0; lane < kLanes; ++lane) row(first + i)[k + lane] = runs[lane][i];
        }
      }
    }
  }

  int64_t pitch_;
  std::vector<float> storage_;
  float* values_;
};

/// Adds neighbouring lanes, within each half of a vector. Each half of `sums` has two from `x`, then two from
/// `y`.
[[gnu::always_inline]] inline void add_pairs(const Lanes& x, const Lanes& y, Lanes& sums) {
  sums = __builtin_shufflevector(x, y, 0, 2, 8, 10, 4, 6, 12, 14) +
         __builtin_shufflevector(x, y, 1, 3, 9, 11, 5, 7, 13, 15);
}

/// Adds the total of each column's lanes to the first `count` of `out`.
[[gnu::always_inline]] inline void add_totals(const Lanes (&sums)[kTileColumns], int64_t count, float* out) {
  Lanes left;
  Lanes right;
  Lanes halves;
  add_pairs(sums[0], sums[1], left);
  add_pairs(sums[2], sums[3], right);
  add_pairs(left, right, halves);
  const auto totals = __builtin_shufflevector(halves, halves, 0, 1, 2, 3) +
                      __builtin_shufflevector(halves, halves, 4, 5, 6, 7);
  if (count < kTileColumns) {
    for (int64_t i = 0; i < count; ++i) out[i] += totals[i];
    return;
  }
  auto values = totals;
  std::memcpy(&values, out, sizeof(values));
  values += totals;
  std::memcpy(out, &values, sizeof(values));
}

/// Adds one tile of the product of two panels to `out`, which has their numbers of rows.
template <class Machine, int kRows>
[[gnu::always_inline]] inline void add_tile(const Panel& a, const Panel& b, int64_t k, int64_t first_row,
                                            int64_t first_column, const Matrix& out) {
  Lanes sums[kRows][kTileColumns] = {};
  for (int64_t step = 0; step < k; step += kLanes) {
    Lanes left[kRows];
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row)
      std::memcpy(&left[row], a.row(first_row + row) + step, sizeof(Lanes));
#pragma GCC unroll 4
    for (int column = 0; column < kTileColumns; ++column) {
      Lanes right;
      std::memcpy(&right, b.row(first_column + column) + step, sizeof(Lanes));
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) Machine::multiply_add(left[row], right, sums[row][column]);
    }
  }
  float* corner = static_cast<float*>(out.data) + first_row * out.row_stride + first_column;
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row)
    add_totals(sums[row], out.columns - first_column, corner + row * out.row_stride);
}

template <class Machine>
[[gnu::always_inline]] inline void add_panels(const Panel& a, const Panel& b, int64_t k, const Matrix& out) {
  for (int64_t column = 0; column < out.columns; column += kTileColumns) {
    int64_t row = 0;
    for (; row + kTileRows <= out.rows; row += kTileRows)
      add_tile<Machine, kTileRows>(a, b, k, row, column, out);
    if (out.rows - row == 2) add_tile<Machine, 2>(a, b, k, row, column, out);
    if (out.rows - row == 1) add_tile<Machine, 1>(a, b, k, row, column, out);
  }
}

template <class Machine>
[[gnu::always_inline]] inline void add_product(const Matrix& a, const Matrix& b, const Matrix& out) {
  const int64_t block_k = std::min(a.columns, kBlockK);
  const int64_t panel_rows =
      std::min(a.rows, kPanelValues / round_up(block_k, kLanes) / kTileRows * kTileRows);
  const int64_t strip_rows = b.column_stride == 1 ? kTileColumns : kTransposedRun;
  Panel left(panel_rows, block_k);
  Panel right(strip_rows, block_k);
  for (int64_t row = 0; row < a.rows; row += panel_rows) {
    const int64_t rows = std::min(panel_rows, a.rows - row);
    for (int64_t first_k = 0; first_k < a.columns; first_k += kBlockK) {
      const int64_t k = std::min(kBlockK, a.columns - first_k);
      const Matrix block = b.column_range(first_k, k);
      const Matrix totals = out.row_range(row, rows);
      left.load(a.row_range(row, rows).column_range(first_k, k));
      for (int64_t column = 0; column < b.rows; column += strip_rows) {
        const int64_t columns = std::min(strip_rows, b.rows - column);
        right.load(block.row_range(column, columns));
        add_panels<Machine>(left, right, k, totals.column_range(column, columns));
      }
    }
  }
}

#ifdef __x86_64__
[[gnu::target("avx2,fma"), gnu::flatten]] void add_with_avx2(const Matrix& a, const Matrix& b,
                                                             const Matrix& out) {
  add_product<Avx2>(a, b, out);
}
#endif

}  // namespace

void add_in_fixed_order(const Matrix& a, const Matrix& b, const Matrix& out) {
  if (a.rows == 0 || b.rows == 0 || a.columns == 0) return;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return add_with_avx2(a, b, out);
#endif
  add_product<Portable>(a, b, out);
}

}  // namespace stretto::cpu
