// How the warps of an attention kernel wait for each other: rings of buffers, and turns at the tensor cores.
#pragma once

#include "kernels/attention/tiles.cuh"
#include "kernels/sm90/ring_position.cuh"

namespace stretto::device::attention {

/// One lane arrives for the whole warp. A branch here would make the compiler treat the loop as divergent.
STRETTO_DEVICE void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.u32 first, %1, 0;\n@first mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::
          "r"(shared_address(&barrier)),
      "r"(lane_index())
      : "memory");
}

/// The same, at the copies of the barrier in all `kCluster` blocks of the cluster.
template <int kCluster>
STRETTO_DEVICE void arrive_in_cluster_as_warp(Barrier& barrier) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred arrives;\n.reg .b32 remote;\nsetp.lt.u32 arrives, %1, %3;\n"
      "mapa.shared::cluster.u32 remote, %0, %2;\n@arrives mbarrier.arrive.shared::cluster.b64 _, "
      "[remote];\n}" ::"r"(shared_address(&barrier)),
      "r"(lane_index()), "r"(lane_index() % kCluster), "n"(kCluster)
      : "memory");
}

/// The barriers of `kStages` buffers that one side fills and the other reads. In a cluster every block fills
/// a part of all blocks' buffers, and so waits for the readers of all.
template <int kStages, int kCluster = 1>
class Ring {
 public:
  using Position = RingPosition<kStages>;

  STRETTO_DEVICE void init(int fillers, int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full_[stage].init(fillers);
      empty_[stage].init(readers * kCluster);
    }
  }

  /// Waits until a buffer may be filled, and gives the barrier that announces it. The first lap does not
  /// wait.
  STRETTO_DEVICE Barrier& acquire(Position position) {
    empty_[position.stage].wait(position.parity ^ 1);
    return full_[position.stage];
  }
  STRETTO_DEVICE Barrier& acquire(Position position, int bytes) {
    Barrier& full = acquire(position);
    full.arrive_expecting(bytes);
    return full;
  }
  /// Waits until every buffer has been read. A block must not end while others may still arrive in it.
  STRETTO_DEVICE void drain(Position position) {
    for (int stage = 0; stage < kStages; ++stage, position.step()) acquire(position);
  }
  STRETTO_DEVICE void publish_as_warp(int stage) { arrive_as_warp(full_[stage]); }

  STRETTO_DEVICE void wait(Position position) { full_[position.stage].wait(position.parity); }
  STRETTO_DEVICE void release(int stage) { empty_[stage].arrive(); }
  STRETTO_DEVICE void release_as_warp(int stage) {
    if constexpr (kCluster == 1) {
      arrive_as_warp(empty_[stage]);
    } else {
      arrive_in_cluster_as_warp<kCluster>(empty_[stage]);
    }
  }

 private:
  Barrier full_[kStages];
  Barrier empty_[kStages];
};

/// The consumer groups start their products one after another, so that each one's arithmetic runs under the
/// others'. All must take the same number of turns between `begin` and `end`.
template <int kGroups>
class Turns {
 public:
  STRETTO_DEVICE explicit Turns(int group) : group_(group) {}

  STRETTO_DEVICE void begin() const {
    if (group_ == kGroups - 1) pass();
  }
  STRETTO_DEVICE void wait() const { named_barrier_sync(1 + group_, kThreads); }
  STRETTO_DEVICE void pass() const { named_barrier_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, kThreads); }
  STRETTO_DEVICE void end() const {
    if (group_ == 0) wait();
  }

 private:
  static constexpr int kThreads = 2 * kWarpGroupThreads;

  int group_;
};

}  // namespace stretto::device::attention
