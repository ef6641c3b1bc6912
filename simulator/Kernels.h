// What the common instructions compute, as loops over threads.

#pragma once

#include <cstdint>
#include <string_view>

namespace tilewright::sim {

constexpr int kMaxSources = 4;

/// Which bits of a result are undefined, given those of its sources.
enum class Spread {
  /// All, if any is.
  Whole,
  /// The same bits.
  Parts,
  /// As `Whole` for one float32, and as `Parts` for a pair.
  Floats,
  /// The low bits of a sum or a product do not depend on the high bits of its operands.
  Upward,
  /// A defined 0 decides an `and`, and a defined 1 an `or`.
  And,
  Or,
  /// The kernel only rearranges the bits of its first one, two or four sources, as the rest direct.
  MovesOne,
  MovesTwo,
  MovesFour,
  /// The first source gives the upper 16 bits, and the second the lower.
  Halves,
};

/// The type of the first source, and a number whose meaning is the kernel's.
struct Variant {
  int bits;
  bool isSigned;
  uint64_t option;
};

/// Sources come extended to words, as their types say. The caller cuts the result to its type.
template <class Word>
using Loop = void (*)(Word *result, const Word *const *sources, int count, Variant variant);

struct Kernel {
  std::string_view name;
  Spread spread;
  Loop<uint32_t> narrow;
  Loop<uint64_t> wide;
};

/// Null if there is none of that name.
const Kernel *findKernel(std::string_view name);

} // namespace tilewright::sim
