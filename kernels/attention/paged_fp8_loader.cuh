// Loads an FP8 cache. One warp copies the keys' codes and scales to shared memory, and one the values'. A
// warp group then widens them into the tiles that a cache of 16 bits would fill, so the consumers see no
// difference.
#pragma once

#include "kernels/attention/paged_storage.cuh"

namespace stretto::device::attention {

template <class P>
class PagedFp8Loader {
  static constexpr PagedConfig kConfig = P::kConfig;
  static constexpr int kBoxRows = kConfig.box_rows();
  using Storage = PagedStorage<P>;
  using CodePosition = RingPosition<kConfig.code_stages>;

 public:
  static STRETTO_DEVICE void copy_keys(const PagedProblem& call) {
    Storage& shared = shared_storage<Storage>();
    copy<true>(call.requests, call.key, call.problem.head_size, shared.key_codes.at, shared.key_code_ring);
  }
  static STRETTO_DEVICE void copy_values(const PagedProblem& call) {
    Storage& shared = shared_storage<Storage>();
    copy<false>(call.requests, call.value, call.problem.value_size, shared.value_codes.at,
                shared.value_code_ring);
  }

  static STRETTO_DEVICE void widen_all() {
    Storage& shared = shared_storage<Storage>();
    CodePosition codes;
    RingPosition<kConfig.key_stages> key;
    RingPosition<kConfig.value_stages> value;
    const auto pass_on = [&](auto& from, auto& from_ring, auto& to, auto& to_ring, auto& position) {
      from_ring.wait(codes);
      to_ring.acquire(position);
      widen(from[codes.stage], to[position.stage]);
      fence_shared_memory();
      to_ring.publish_as_warp(position.stage);
      from_ring.release_as_warp(codes.stage);
      position.step();
    };
    shared.template for_each_block<true, false>([&](const KeyBlocks& /*blocks*/, int /*first_key*/) {
      pass_on(shared.key_codes.at, shared.key_code_ring, shared.key, shared.key_ring, key);
      pass_on(shared.value_codes.at, shared.value_code_ring, shared.value.at, shared.value_ring, value);
      codes.step();
    });
  }

 private:
  template <bool kAreKeys, class Codes>
  static STRETTO_DEVICE void copy(const Requests& requests, const Pages& pages, int columns, Codes* buffers,
                                  Ring<kConfig.code_stages>& ring) {
    CodePosition position;
    shared_storage<Storage>().template for_each_block<true, kAreKeys>(
        [&](const KeyBlocks& blocks, int first_key) {
          Barrier& landed = ring.acquire(position);
#pragma unroll 1
          for (int first = 0; first < kConfig.block_keys; first += kBoxRows)
            copy_box(pages, columns, blocks, blocks.page_of(requests, first_key + first), first_key + first,
                     buffers[position.stage], first);
          landed.arrive_after_copies();
          position.step();
        });
    wait_for_own_copies();
  }

  /// The codes and scales of keys that no row sees, and the columns that do not exist, are zero.
  template <class Codes>
  static STRETTO_DEVICE void copy_box(const Pages& pages, int columns, const KeyBlocks& blocks, int page,
                                      int first_key, Codes& to, int first_row) {
    constexpr int kBytes = 16;
    constexpr int kRowLanes = kPanelColumns / kBytes;
    const auto is_live = [&](int row) {
      return page != kNoPage && first_key + row >= blocks.live.first && first_key + row <= blocks.live.last;
    };
    const int in_page = first_key % kPageRows;
    const int in_panel = lane_index() % kRowLanes * kBytes;
#pragma unroll
    for (int first = 0; first < kBoxRows; first += abi::kWarpLanes / kRowLanes) {
      const int row = first + lane_index() / kRowLanes;
      const unsigned char* codes =
          is_live(row) ? &pages.code(page, blocks.kv_head, in_page + row, 0) : &pages.code(0, 0, 0, 0);
#pragma unroll
      for (int panel = 0; panel < Codes::kBlockColumns / kPanelColumns; ++panel) {
        const int column = panel * kPanelColumns + in_panel;
        start_copy<kBytes>(&to.codes[panel][first_row + row][in_panel],
                           codes + (column < columns ? column : 0), is_live(row) && column < columns);
      }
    }
#pragma unroll
    for (int first = 0; first < kBoxRows; first += abi::kWarpLanes) {
      const int row = first + lane_index();
      const float* scale =
          is_live(row) ? &pages.scale(page, blocks.kv_head, in_page + row) : &pages.scale(0, 0, 0);
      start_copy<sizeof(float)>(&to.scales[first_row + row], scale, is_live(row));
    }
  }

  /// Two codes times their scale, with the roundings of Pages::dequantized and then of the dtype.
  static STRETTO_DEVICE unsigned widened(unsigned codes, float scale) {
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(codes)));
    const float2 pair = unpack<DType::Float16>(halves);
    return pack<kConfig.variant.dtype>(__fmul_rn(pair.x, scale), __fmul_rn(pair.y, scale));
  }

  template <class Codes, class T>
  static STRETTO_DEVICE void widen(const Codes& from, T& to) {
    constexpr int kRowsAtOnce = kWarpGroupThreads / kPanelRuns;
    const int run = thread_in_group() % kPanelRuns;
    const int own_row = thread_in_group() / kPanelRuns;
    // The swizzle repeats every eight rows.
    char* own_run = run_in(to, own_row, run);
#pragma unroll
    for (int panel = 0; panel < Codes::kBlockColumns / kPanelColumns; ++panel) {
      // The compiler moves no load above a store that it might overlap, so all loads come first.
      constexpr int kSteps = Codes::kBlockRows / kRowsAtOnce;
      uint2 codes[kSteps];
      float scales[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int row = step * kRowsAtOnce + own_row;
        codes[step] = *reinterpret_cast<const uint2*>(&from.codes[panel][row][run * kRunColumns]);
        scales[step] = from.scales[row];
      }
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto [low, high] = codes[step];
        *reinterpret_cast<uint4*>(own_run + T::offset(step * kRowsAtOnce, panel * kPanelColumns)) = {
            widened(low, scales[step]), widened(low >> 16, scales[step]), widened(high, scales[step]),
            widened(high >> 16, scales[step])};
      }
    }
  }
};

}  // namespace stretto::device::attention
