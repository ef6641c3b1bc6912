// Conversions between float32 and the two 16-bit formats.

#pragma once

#include <cstdint>
#include <cstring>

namespace tilewright::sim {

inline float asFloat(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t asBits(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline uint32_t widenF16(uint32_t half) {
  uint32_t shifted = (half & 0x7FFF) << 13;
  // A subnormal is what remains of a number with its fraction, once the leading one is taken away.
  uint32_t subnormal = asBits(asFloat(shifted + (113 << 23)) - 0x1p-14f);
  uint32_t normal = shifted + (int32_t(shifted) >= 31 << 23 ? 224 << 23 : 112 << 23);
  return (half & 0x8000) << 16 | (int32_t(shifted) < 1 << 23 ? subnormal : normal);
}

/// Rounds to nearest even.
inline uint32_t narrowToF16(uint32_t bits) {
  int32_t size = bits & 0x7FFFFFFF;
  // Beside one half, a float32's last place is that of a subnormal float16.
  uint32_t subnormal = asBits(asFloat(size) + 0.5f) - asBits(0.5f);
  uint32_t normal = (uint32_t(size) - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  uint32_t payload = size >> 13 & 0x3FF;
  uint32_t large = size > 0x7F800000 ? 0x7C00 | payload | (payload == 0) : 0x7C00;
  return (bits >> 16 & 0x8000) | (size >= 143 << 23  ? large
                                  : size < 113 << 23 ? subnormal
                                                     : normal);
}

/// Rounds to nearest even.
inline uint32_t narrowToBF16(uint32_t bits) {
  bool isNan = int32_t(bits & 0x7FFFFFFF) > 0x7F800000;
  return isNan ? (bits >> 16 & 0x8000) | 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

} // namespace tilewright::sim
