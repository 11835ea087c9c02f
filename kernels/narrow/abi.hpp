// The configuration and parameters of the narrow GEMM, which multiplies a few rows by 16-bit or FP8 weights.
// A's rows are called tokens.
//
// A position is a column of the result. With rotate-half it is a pair of columns, one on each side of a head.
#pragma once

#include "kernels/common/formats.hpp"
#include "kernels/common/groups.hpp"
#include "kernels/sm90/abi.hpp"

namespace stretto::abi::narrow {

/// The rows over which the swizzle repeats. It is also the step between the widths of a wgmma.
constexpr int kOctet = 8;
constexpr int kOctetBytes = kOctet * kSwizzleBytes;
constexpr int kMaxStages = 16;
constexpr int kMaxTerms = 8;
constexpr int kMaxSegments = 8;
constexpr int kMaxSharedReductions = 8;
/// A thread sends its summands of one octet of columns at once.
constexpr int kLinkBytes = 16;

/// The warps that follow the consumers. Only FP8 has scales.
enum LoaderWarp { kWeightsWarp, kTokensWarp, kOperandsWarp, kScalesWarp };

struct Config {
  DType dtype;
  /// Of one block: a power of two from 8 to 128. A wgmma has 64, and its other results are dropped.
  int rows;
  int positions;  // Of one block.
  int sides;
  int accumulators;
  /// The positions of one TMA box, whose columns are adjacent and share a segment and any scale.
  int box;
  /// The blocks that together have a head, or a tile of the training GEMM. Only reductions need more than
  /// one.
  int cluster;
  bool shares_head;
  int reductions;
  int operand_bytes;  // The sum of `bytes_of` over the epilogue's operands.
  int depth;          // That of every term whose depth is not one.
  int terms;
  int segments;

  [[nodiscard]] constexpr bool is_scaled() const { return dtype == DType::Fp8; }
  [[nodiscard]] constexpr int block_k() const { return kSwizzleBytes / size_of(dtype); }
  [[nodiscard]] constexpr int groups() const { return ceil_div(rows, kWgmmaRows); }
  [[nodiscard]] constexpr int consumer_warps() const { return 4 * groups(); }
  [[nodiscard]] constexpr int threads() const {
    return (consumer_warps() + kScalesWarp + (is_scaled() ? 1 : 0)) * kWarpLanes;
  }
  /// The octets of columns of a block's result.
  [[nodiscard]] constexpr int octets() const { return sides * positions / kOctet; }
  /// The rows of the weights in a stage, and so the N of the wgmma. They run by accumulator, side and
  /// position.
  [[nodiscard]] constexpr int width() const { return accumulators * sides * positions; }
  [[nodiscard]] constexpr int boxes() const { return width() / box; }

  /// An odd pitch keeps the rows of a tile operand in different banks.
  [[nodiscard]] constexpr int tile_pitch() const { return (octets() / 2 * 2 + 1) * kOctet; }
  /// A tile operand keeps its dtype in shared memory, and any other is widened to fp32.
  [[nodiscard]] constexpr int bytes_of(const Access& operand) const {
    if (operand.extent == Extent::Tile) return rows * tile_pitch() * size_of(operand.dtype);
    const int count = operand.extent == Extent::PerColumn ? sides * positions : rows;
    return operand.immediate ? 0 : count * size_of(DType::Float32);
  }

  /// A cluster sends each warp's summands to an inbox: in every block for a head, and in one for a row.
  [[nodiscard]] constexpr int inboxes_of_reduction() const {
    return cluster == 1 ? 0 : ceil_div(ceil_div(rows, kWarpRows), shares_head ? 1 : cluster);
  }
  [[nodiscard]] constexpr int inbox_bytes() const { return cluster * octets() * kWarpLanes * kLinkBytes; }

  // Shared memory holds, in order: the barriers, the epilogue's operands, the inboxes and the stages.
  [[nodiscard]] static constexpr int operands_offset() { return kOctetBytes; }
  [[nodiscard]] constexpr int inboxes_offset() const { return operands_offset() + operand_bytes; }
  [[nodiscard]] constexpr int stages_offset() const {
    return aligned(inboxes_offset() + reductions * inboxes_of_reduction() * inbox_bytes());
  }

  // A stage holds K blocks of a term: first the tokens, block by block, and then the weights, with each
  // octet's blocks together. FP8 scales follow, block by block: one for each box, and then one for each row.
  [[nodiscard]] constexpr int weights_offset() const { return depth * rows * kSwizzleBytes; }
  [[nodiscard]] constexpr int scales_offset() const { return depth * (rows + width()) * kSwizzleBytes; }
  [[nodiscard]] constexpr int block_scales() const {
    return is_scaled() ? boxes() + groups() * kWgmmaRows : 0;
  }
  [[nodiscard]] constexpr int stage_bytes() const {
    return aligned(scales_offset() + depth * block_scales() * size_of(DType::Float32));
  }
  /// A wgmma reads all its 64 rows, which in the last stage may reach past the weights.
  [[nodiscard]] constexpr int shared_bytes(int stages) const {
    const int overhang = kWgmmaRows - rows - depth * width();
    return stages_offset() + stages * stage_bytes() + (overhang > 0 ? overhang * kSwizzleBytes : 0);
  }

 private:
  static constexpr int aligned(int bytes) { return ceil_div(bytes, kOctetBytes) * kOctetBytes; }
};

/// `depth` is the number of K blocks in a stage.
///
/// With a depth above one, the tokens' map has the axes column within a block, row and block, and the
/// weights' has column within a block, row within an octet, block and octet. Otherwise both begin with column
/// and row.
struct Term {
  int blocks;
  int depth;
};

struct Shape {
  int rows;
  int columns;
  int row_tiles;
  int stages;
  /// No earlier kernel writes the weights, so their loads need not wait for those kernels.
  bool has_settled_weights;
  Term terms[kMaxTerms];
  int segment_start[kMaxSegments];
};

}  // namespace stretto::abi::narrow
