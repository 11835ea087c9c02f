// Attention's kernels. Their arguments have been checked, and mean what stretto/attention.hpp says.
#pragma once

#include "backend/launch.hpp"
#include "backend/view.hpp"
#include "kernels/attention/mod_abi.hpp"
#include "stretto/attention.hpp"

namespace stretto::detail {

struct AttentionForwardParams {
  Attention call;
  AttentionOutputs outputs;
  abi::attention::BoundaryFault* fault;  // Only with packed sequences.
  abi::attention::BadIndex* bad_index;   // Only with a mod.
};

struct AttentionBackwardParams {
  Attention call;
  AttentionOutputs outputs;
  Tensor grad_out;
  abi::attention::View grad_lse;  // It has no data if it is zero.
  AttentionGradients gradients;

  /// A bit for each table of `score_mod` that gets a gradient.
  [[nodiscard]] unsigned trained_tables() const;
};

struct ClassifyBlocksParams {
  ClassifyBlocks call;
  Tensor kinds;
  abi::attention::BadIndex* bad_index;
};

/// The sizes and options of a call. Its table of sequences is left for the device to fill in.
abi::attention::Problem problem_of(const Attention& call);
abi::attention::Problem problem_of(const ClassifyBlocks& call);
abi::attention::Packing packing_of(const Attention& call);
abi::attention::BlockListView view_of(const std::optional<BlockList>& list);

}  // namespace stretto::detail

namespace stretto::cuda {
void launch(Launcher& launcher, const detail::AttentionForwardParams& params);
void launch(Launcher& launcher, const detail::AttentionBackwardParams& params);
void launch(Launcher& launcher, const detail::ClassifyBlocksParams& params);
}  // namespace stretto::cuda

namespace stretto::cpu {
void launch(Host host, const detail::AttentionForwardParams& params);
void launch(Host host, const detail::AttentionBackwardParams& params);
void launch(Host host, const detail::ClassifyBlocksParams& params);
}  // namespace stretto::cpu
