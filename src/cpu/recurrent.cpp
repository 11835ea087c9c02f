// Runs the code of kernels/recurrent/ in one thread.
#include "backend/recurrent.hpp"

#include <vector>

#include "cpu/elements.hpp"

namespace stretto::cpu {
namespace {

constexpr const char* kHasNoChunks = "the CPU has only the token loop";

struct OneThread {
  static float load(const abi::View& view, abi::Index offset) {
    return SingleElements::load(view.data, view.dtype, offset);
  }
  static void store(const abi::View& view, abi::Index offset, float value) {
    SingleElements::store(view.data, view.dtype, offset, value);
  }
  template <int kCount>
  static void load(const abi::View& view, abi::Index offset, int count, float (&values)[kCount]) {
    for (int i = 0; i < kCount; ++i) values[i] = i < count ? load(view, offset + i * view.column_stride) : 0;
  }
  template <int kCount>
  static void store(const abi::View& view, abi::Index offset, int count, const float (&values)[kCount]) {
    for (int i = 0; i < kCount && i < count; ++i) store(view, offset + i * view.column_stride, values[i]);
  }
  template <class Function>
  static void for_each(int count, const Function& function) {
    for (int index = 0; index < count; ++index) function(index);
  }
};

}  // namespace

void launch(Host /*host*/, const detail::RecurrentWorkParams& params) {
  std::visit(
      [&](const auto& work) {
        for (int64_t index = 0; index < params.count; ++index) work.template at<OneThread>(index);
      },
      params.work);
}

bool launch(Host /*host*/, const detail::RecurrenceStepParams& /*step*/) { return false; }
bool launch(Host /*host*/, const detail::StateUpdateParams& /*params*/) { return false; }
bool launch(Host /*host*/, const detail::RotatingStepParams& /*params*/) { return false; }
bool launch(Host /*host*/, const detail::HeadNormParams& /*params*/) { return false; }
bool launch(Host /*host*/, const detail::ChunkedQuestion& /*question*/) { return false; }
bool launch(Host /*host*/, const detail::RotatingForwardParams& /*params*/) { return false; }
bool launch(Host /*host*/, const detail::RotatingBackwardParams& /*params*/) { return false; }

std::optional<std::string> launch(Host /*host*/, const detail::ChunkedForwardParams& /*params*/) {
  return kHasNoChunks;
}

std::optional<std::string> launch(Host /*host*/, const detail::ChunkedBackwardParams& /*params*/) {
  return kHasNoChunks;
}

std::optional<std::string> launch(Host /*host*/, const detail::ShortConvolution& /*call*/) {
  return "the CPU has only the general path";
}

void launch(Host /*host*/, const detail::GeneralRecurrenceParams& general) {
  abi::recurrent::TokenLoopParams params = general.loop;
  std::vector<float> scratch(params.team_floats());
  params.teams = 1;
  params.scratch = scratch.data();
  abi::recurrent::TokenLoop<OneThread>(params, 0).run();
}

}  // namespace stretto::cpu
