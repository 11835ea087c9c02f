// What a tuned attention kernel is compiled for, and the source that says so.
#pragma once

#include <string>

#include "cuda/attention/mods.hpp"
#include "kernels/attention/abi.hpp"

namespace stretto::cuda::attention {

constexpr int kMaxHeadSize = 256;

/// TMA pads a head with zeros. Only 192 with 128 has kernels for two different sizes.
Variant variant_of(const Attention& call, const PassMods& mods);
/// A variant as the key of a Memo, as C++ and as words.
std::string key_of(const Variant& variant);
std::string in_source(const Variant& variant);
std::string describe(const Variant& variant, const std::string& schedule);

/// A kernel that calls the function `name` from the header of that name, for a struct with these members.
KernelSource source_of(const char* name, const std::string& params_type, const std::string& members,
                       int threads, int shared_bytes, int cluster = 1, const detail::ModPlan* mod = nullptr);

}  // namespace stretto::cuda::attention
