#include "backend/sampling.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/sampling/sampler.hpp"
#include "kernels/sampling/top_k.hpp"

namespace stretto::cpu {
namespace {

using abi::sampling::Bits;

struct OneThread {
  static float exp(float x) { return std::exp(x); }
  static float log(float x) { return std::log(x); }
  static float log1p(float x) { return std::log1p(x); }
  static float tanh(float x) { return std::tanh(x); }
  static unsigned nearby_max(unsigned key) { return key; }

  template <class Function>
  static void for_each(int count, Function function) {
    for (int index = 0; index < count; ++index) function(index);
  }
  template <class Function>
  static Bits sum(int count, Function function) {
    Bits total = 0;
    for_each(count, [&](int index) { total += function(index); });
    return total;
  }
  template <class Function>
  static Bits max(int count, Function function) {
    Bits largest = 0;
    for_each(count, [&](int index) { largest = std::max(largest, function(index)); });
    return largest;
  }
};

}  // namespace

void launch(Host /*host*/, const detail::SampleParams& params) {
  for (int64_t row = 0; row < params.rows; ++row)
    abi::sampling::Sampler<OneThread>(params.arguments, row).run();
}

void launch(Host /*host*/, const detail::TopKParams& params) {
  for (int row = 0; row < *params.arguments.row_count; ++row)
    abi::sampling::list_top_k<OneThread>(params.arguments, row);
}

}  // namespace stretto::cpu
