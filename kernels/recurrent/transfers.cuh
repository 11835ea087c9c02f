// Moves a chunk's rows and its records to and from global memory.
#pragma once

#include "kernels/recurrent/elements.cuh"
#include "kernels/recurrent/fragments.cuh"
#include "kernels/sm90/tma.cuh"

namespace stretto::device::recurrent {

/// Where a chunk lies in a tensor map. Its sequence ends where the map's axis of tokens does, so TMA reads
/// zeros past that end and writes nothing there. src/cuda/recurrent/operands.cpp makes such maps.
class ChunkRows {
 public:
  STRETTO_DEVICE ChunkRows(const Sequences& sequences, const Chunk& chunk)
      : row_((sequences.starts != nullptr ? kPackedRows : sequences.tokens) - chunk.tokens()),
        outer_(sequences.starts != nullptr ? chunk.span.end : chunk.span.batch),
        wrap_(sequences.starts != nullptr ? kPackedRows : 0) {}

  STRETTO_DEVICE void load(const abi::TensorMap& map, int head, int panel, Panel* to, Barrier& full) const {
    tma_load(map, full, to, panel * kPanelSize, row_, head, outer_, wrap_);
  }
  STRETTO_DEVICE void store(const abi::TensorMap& map, int head, int panel, const Panel* from) const {
    tma_store(map, from, panel * kPanelSize, row_, head, outer_, wrap_);
  }
  STRETTO_DEVICE void load_keys(const abi::TensorMap& map, int head, Panel* to, Barrier& full) const {
    for (int panel = 0; panel < kKeyPanels; ++panel) load(map, head, panel, to + panel, full);
  }
  STRETTO_DEVICE void prefetch_keys(const abi::TensorMap& map, int head, int key_size) const {
    for (int panel = 0; panel * kPanelSize < key_size; ++panel)
      tma_prefetch(map, panel * kPanelSize, row_, head, outer_, wrap_);
  }

 private:
  int row_;
  int outer_;
  int wrap_;
};

/// A warp group starts loading one head's rows of a chunk into L2. They are contiguous, with up to
/// `kMaxBytes`.
template <int kMaxBytes>
STRETTO_DEVICE void prefetch_rows(const abi::View& view, int columns, const Chunk& chunk, int head) {
  constexpr int kSectorBytes = 32;
  constexpr int kSectors = kMaxBytes / kSectorBytes;
  constexpr int kRowsApart = kWarpGroupThreads / kSectors;
  const int thread = static_cast<int>(threadIdx.x % kWarpGroupThreads);
  const int column = thread % kSectors * (view.dtype == DType::Float32 ? kSectorBytes / 4 : kSectorBytes / 2);
  const abi::Index first = view.offset(chunk.span.batch, chunk.first + thread / kSectors, head) + column;
#pragma unroll
  for (int row = 0; row < kChunkTokens; row += kRowsApart) {
    if (row + thread / kSectors < chunk.tokens() && column < columns)
      prefetch(view, first + row * view.head_stride);
  }
}

template <class Record>
STRETTO_DEVICE void load_records(const Record* from, int count, void* to, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(to)),
      "l"(from), "r"(count * int{sizeof(Record)}), "r"(shared_address(&full))
      : "memory");
}

/// Starts loading whole and aligned runs of 16 bytes into L2.
STRETTO_DEVICE void prefetch_bytes(const void* first, int count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(count));
}
template <class Record>
STRETTO_DEVICE void prefetch_record(const Record* record) {
  prefetch_bytes(record, sizeof(Record));
}

/// Waits until the warp's earlier `store_staged` calls have read their staging memory.
STRETTO_DEVICE void wait_for_staging() {
  cute::tma_store_wait<0>();
  __syncwarp();
}

/// One lane of the warp starts storing from shared memory.
template <int kBytes>
STRETTO_DEVICE void store_bytes_if(bool condition, unsigned from, void* to) {
  asm volatile(
      "{\n.reg .pred first, wanted;\nelect.sync _|first, 0xffffffff;\nsetp.ne.s32 wanted, %3, 0;\nand.pred "
      "first, first, wanted;\n"
      "@first cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n}" ::"l"(to),
      "r"(from), "n"(kBytes), "r"(int{condition})
      : "memory");
}

/// Each warp stores the rows that it has written to `staging`. Call `wait_for_staging` before those are used
/// again, and before the block ends.
template <int kPanels>
STRETTO_DEVICE void store_staged(const Panel* staging, Tile<kPanels>* to) {
  constexpr int kWarpBytes = kBlock * abi::kSwizzleBytes;
  fence_shared_memory();
  __syncwarp();
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const int offset = panel * kPanelBytes + warp_in_group() * kWarpBytes;
    store_bytes_if<kWarpBytes>(true, shared_address(staging) + offset, to->bytes + offset);
  }
  cute::tma_store_arrive();
}

template <int kColumns>
STRETTO_DEVICE void store_record(const Operand<kColumns>& values, Panel* staging,
                                 Tile<kColumns / kPanelSize>* to) {
  values.store(staging);
  store_staged(staging, to);
}

/// One lane arrives for the whole warp. A branch would make the compiler treat the loop as divergent.
STRETTO_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.u32 first, %1, 0;\n@first mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::
          "r"(shared_address(&barrier)),
      "r"(lane_index())
      : "memory");
}

}  // namespace stretto::device::recurrent
