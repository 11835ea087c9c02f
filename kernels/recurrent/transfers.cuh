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

/// Starts loading one token's log decays into L2, if the chunk has that token.
STRETTO_DEVICE void prefetch_log_decays(const abi::View& view, int key_size, const Chunk& chunk, int token,
                                        int head) {
  constexpr int kLineChannels = 32;
  const float* first =
      static_cast<const float*>(view.data) + view.offset(chunk.span.batch, chunk.first + token, head);
#pragma unroll
  for (int channel = 0; channel < kKeySize; channel += kLineChannels) {
    if (token < chunk.tokens() && channel < key_size) prefetch(first + channel * view.column_stride);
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

/// Waits until the warp's earlier `store_staged` calls have read their staging memory.
STRETTO_DEVICE void wait_for_staging() {
  cute::tma_store_wait<0>();
  __syncwarp();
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
    asm volatile(
        "{\n.reg .pred first;\nelect.sync _|first, 0xffffffff;\n"
        "@first cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n}" ::"l"(to->bytes + offset),
        "r"(shared_address(staging) + offset), "n"(kWarpBytes)
        : "memory");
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
