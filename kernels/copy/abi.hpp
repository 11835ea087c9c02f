// The parameters of the kernel that copies or clears memory if a flag is set.
#pragma once

namespace stretto::abi {

constexpr int kCopyThreads = 256;

struct CopyIf {
  /// This many ranges keep the parameters within 4 KiB.
  static constexpr int kMaxRanges = 168;

  struct Range {
    char* target;
    const char* source;  // Null stands for zeros.
    long long bytes;
  };

  const float* flag;
  int count;
  Range ranges[kMaxRanges];
};

}  // namespace stretto::abi
