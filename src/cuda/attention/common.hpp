// What attention's tuned path and its general path both launch.
#pragma once

#include "backend/attention.hpp"
#include "cuda/launcher.hpp"
#include "kernels/attention/general_abi.hpp"

namespace stretto::cuda::attention {

using namespace abi::attention;  // NOLINT(google-build-using-namespace): the two halves of one kernel family.

/// The source of a kernel of kGeneralThreads threads that calls `function` from `header` in
/// kernels/attention/.
KernelSource small_kernel(const char* name, const char* header, const char* params_type,
                          const char* function);

/// A call's Problem, with the memory of its table and of its list of tiles if sequences are packed.
struct ListedProblem {
  Problem problem;
  detail::Buffer table;
  detail::Buffer list;  // Its first entry holds the length, and the tiles follow.
  int* cleared;         // One zero for each entry of the table, in the memory of the list.
};

/// Without a `tiling` there is no list.
ListedProblem list_sequences(Launcher& launcher, const Attention& call, std::optional<Tiling> tiling,
                             BoundaryFault* fault);

void sum_grad_sinks(Launcher& launcher, const Problem& problem, const detail::AttentionBackwardParams& params,
                    const float* delta);

/// The blocks of `rows` that cover one head of `length` rows, if each packed sequence starts a new one.
int blocks_covering(const Problem& problem, int length, int rows);

}  // namespace stretto::cuda::attention
