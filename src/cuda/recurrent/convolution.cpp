// Launches the tuned kernels of the short causal convolution, which run on any card.
#include "backend/recurrent.hpp"
#include "cuda/codegen.hpp"
#include "cuda/recurrent/plan.hpp"
#include "support/arithmetic.hpp"
#include "support/memo.hpp"
#include "support/text.hpp"

namespace stretto::cuda {
namespace {

using namespace abi::recurrent;  // NOLINT(google-build-using-namespace): it is the same component.

constexpr int kVector = 8;

/// Whether each eight channels of a tensor are one aligned vector. That holds for an absent one.
bool has_vectors(const abi::View& view) {
  if (view.data == nullptr && view.row_stride == 0) return true;
  return view.row_stride == 1 && reinterpret_cast<uintptr_t>(view.data) % (uintptr_t{2} * kVector) == 0 &&
         view.batch_stride % kVector == 0 && view.head_stride % kVector == 0;
}

std::optional<std::string> fallback_reason(const Launcher& launcher, const detail::ShortConvolution& call) {
  const ShortConvolutionParams& params = call.params;
  if (launcher.context().force_general_path) return "the general path is forced";
  if (!is_half(params.x.dtype)) return text("`x` is ", params.x.dtype, ", not bfloat16 or float16");
  if (params.taps > kMaxShortTaps)
    return text("there are ", params.taps, " taps, not at most ", kMaxShortTaps);
  if (call.has_state) return "there is an initial state, or the final state has a gradient";
  if (params.channels % kVector != 0)
    return text("the ", params.channels, " channels are not a multiple of 8");
  if (params.x.row_stride != 1 || params.out.row_stride != 1 ||
      !std::ranges::all_of(std::array{params.x, params.out, params.grad_x}, has_vectors))
    return "the channels are not contiguous and aligned to 16 bytes";
  return std::nullopt;
}

const KernelSource& source_for(const ShortConvolutionConfig& config) {
  static Memo<KernelSource> sources;
  std::string key;
  add_to_key(key, config.dtype, config.taps, config.applies_silu, config.is_backward);
  return sources.get(key, [&] {
    constexpr int kResident = 4;
    return recurrent::source_of(
        config.is_backward ? "convolution_backward" : "convolution", "short_convolution",
        "ShortConvolutionParams",
        text("ShortConvolution<ShortConvolutionConfig{stretto::", name_in_source(config.dtype), ", ",
             config.taps, ", ", config.applies_silu, ", ", config.is_backward, "}>::run"),
        kThreads, kResident, 0);
  });
}

}  // namespace

std::optional<std::string> launch(Launcher& launcher, const detail::ShortConvolution& call) {
  if (std::optional<std::string> reason = fallback_reason(launcher, call)) return reason;
  ShortConvolutionParams params = call.params;
  const ShortConvolutionConfig config{params.x.dtype, params.taps, params.applies_silu, call.is_backward};
  const int64_t runs = params.batch * ceil_div(int64_t{params.sequences.tokens}, config.run_tokens());
  const int64_t sums = (params.taps + int64_t{1}) * params.channels;
  const detail::Buffer partial_sums =
      call.sum_taps ? launcher.allocate(DType::Float32, runs * sums, 1) : detail::Buffer{};
  params.partial_sums = static_cast<float*>(partial_sums.data);
  if (const int64_t blocks =
          runs * ceil_div(int64_t{params.channels}, int64_t{kThreads} * config.thread_channels())) {
    launcher.launch(
        source_for(config),
        text("a thread for each ", config.thread_channels(), " channels of ", config.run_tokens(), " tokens"),
        {blocks}, params);
  }
  if (std::optional<SumTaps> sum = call.sum_taps) {
    sum->partial_sums = params.partial_sums;
    sum->runs = runs;
    launch(launcher, detail::RecurrentWorkParams{*sum, sums});
  }
  return std::nullopt;
}

}  // namespace stretto::cuda
