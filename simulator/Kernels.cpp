#include "Kernels.h"

#include "Halves.h"

#include <algorithm>
#include <cmath>
#include <type_traits>

namespace tilewright::sim {
namespace {

template <class W> using Signed = std::make_signed_t<W>;
template <class W> constexpr W kBits = 8 * sizeof(W);

/// Defines a kernel by what one thread computes from the words a, b, c and d.
#define KERNEL(Name)                                                                               \
  struct Name {                                                                                    \
    template <class W> static inline W at(W a, W b, W c, W d, Variant v);                          \
  };                                                                                               \
  template <class W> W Name::at(W a, W b, W c, W d, Variant v)

template <class K, class W> void loop(W *__restrict out, const W *const *in, int n, Variant v) {
  const W *a = in[0], *b = in[1], *c = in[2], *d = in[3];
  for (int i = 0; i < n; ++i)
    out[i] = K::at(a[i], b[i], c[i], d[i], v);
}

// Integers

template <class W> W ones(W count) { return count >= kBits<W> ? ~W(0) : (W(1) << count) - 1; }
template <class W> W shiftLeft(W a, W count) { return count >= kBits<W> ? 0 : a << count; }

template <class W> W shiftRight(W a, W count, bool isSigned) {
  if (isSigned)
    return Signed<W>(a) >> std::min(count, kBits<W> - 1);
  return count >= kBits<W> ? 0 : a >> count;
}

template <class W> bool isLess(W a, W b, Variant v) {
  W flip = W(!v.isSigned) << (kBits<W> - 1);
  return Signed<W>(a ^ flip) < Signed<W>(b ^ flip);
}

/// PTX says that a field's place and length are cut to 8 bits. The hardware does so only for .b32.
template <class W> W fieldNumber(W number, Variant v) {
  return v.bits == 32 ? number & 255 : std::min<W>(number, 255);
}

KERNEL(Copy) { return a; }
KERNEL(Offset) { return a + W(v.option); }
KERNEL(Add) { return a + b; }
KERNEL(Subtract) { return a - b; }
KERNEL(Multiply) { return a * b; }
KERNEL(MultiplyAdd) { return a * b + c; }
KERNEL(Negate) { return -a; }
KERNEL(Magnitude) { return v.isSigned && Signed<W>(a) < 0 ? -a : a; }
KERNEL(Least) { return isLess(a, b, v) ? a : b; }
KERNEL(Greatest) { return isLess(a, b, v) ? b : a; }
KERNEL(Select) { return c ? a : b; }
KERNEL(And) { return a & b; }
KERNEL(Or) { return a | b; }
KERNEL(Xor) { return a ^ b; }
KERNEL(Not) { return ~a; }
KERNEL(ShiftLeft) { return shiftLeft(a, b); }
KERNEL(ShiftRight) { return shiftRight(a, b, v.isSigned); }
// The option is the bit at which the part starts.
KERNEL(Unpack) { return a >> (v.option & (kBits<W> - 1)); }

KERNEL(Pack) {
  W bits = v.bits;
  return a | shiftLeft(b, bits) | shiftLeft(c, 2 * bits) | shiftLeft(d, 3 * bits);
}

// The option is the truth table.
KERNEL(Lookup) {
  auto row = [&](int number) { return -W(v.option >> number & 1); };
  auto pick = [](W by, W one, W zero) { return (by & one) | (~by & zero); };
  return pick(a, pick(b, pick(c, row(7), row(6)), pick(c, row(5), row(4))),
              pick(b, pick(c, row(3), row(2)), pick(c, row(1), row(0))));
}

// The option says whether the count is clamped, and not wrapped.
KERNEL(FunnelLeft) {
  return (uint64_t(b) << 32 | a) << (v.option ? std::min<W>(c, 32) : c & 31) >> 32;
}

KERNEL(FunnelRight) { return (uint64_t(b) << 32 | a) >> (v.option ? std::min<W>(c, 32) : c & 31); }

KERNEL(ExtractField) {
  W position = fieldNumber(b, v), length = fieldNumber(c, v), mask = ones(length);
  W field = shiftRight(a, position, v.isSigned) & mask;
  bool isNegative = v.isSigned && length && shiftRight(a, position + length - 1, true) & 1;
  return isNegative ? field | ~mask : field;
}

KERNEL(InsertField) {
  W position = fieldNumber(c, v), mask = shiftLeft(ones(fieldNumber(d, v)), position);
  return (b & ~mask) | (shiftLeft(a, position) & mask);
}

// The option is zero, or the four selectors among which the low bits of the control choose.
KERNEL(Permute) {
  uint64_t both = uint64_t(b) << 32 | a, control = v.option ? v.option >> 16 * (c & 3) : c;
  W result = 0;
  for (int byte = 0; byte < 4; ++byte, control >>= 4) {
    int8_t picked = both >> 8 * (control & 7);
    result |= W(uint8_t(control & 8 ? picked >> 7 : picked)) << 8 * byte;
  }
  return result;
}

// Floats. Bit 0 of the option is .ftz, bit 1 is .sat, and bit 2 is .NaN.

uint32_t flushed(uint32_t bits, Variant v) {
  return bits & (bits & 0x7F800000 ? ~0u : ~(0x7FFFFFu * uint32_t(v.option & 1)));
}

/// A wide word holds two values.
template <float (*kFunction)(float, float, float, Variant)> struct Floats {
  static uint32_t at(uint32_t a, uint32_t b, uint32_t c, uint32_t, Variant v) {
    auto value = [&](uint32_t bits) { return asFloat(flushed(bits, v)); };
    float result = value(asBits(kFunction(value(a), value(b), value(c), v)));
    float saturated = result > 0 ? (result < 1 ? result : 1) : 0;
    uint32_t saturates = -uint32_t(v.option >> 1 & 1);
    return (asBits(saturated) & saturates) | (asBits(result) & ~saturates);
  }
};

template <class K> void loopOverPairs(uint64_t *out, const uint64_t *const *in, int n, Variant v) {
  const uint32_t *halves[kMaxSources];
  for (int i = 0; i < kMaxSources; ++i)
    halves[i] = reinterpret_cast<const uint32_t *>(in[i]);
  loop<K>(reinterpret_cast<uint32_t *>(out), halves, 2 * n, v);
}

#define FLOATS(name) inline float name(float a, float b, float c, Variant v)

FLOATS(sum) { return a + b; }
FLOATS(difference) { return a - b; }
FLOATS(product) { return a * b; }
FLOATS(fused) { return std::fma(a, b, c); }
FLOATS(quotient) { return a / b; }
// div.approx flushes 1/b to zero where that is subnormal.
FLOATS(roughQuotient) { return std::abs(b) > 0x1p126f ? a * std::copysign(0.f, b) : a / b; }
FLOATS(reciprocal) { return 1 / a; }
FLOATS(root) { return std::sqrt(a); }
FLOATS(negative) { return -a; }
FLOATS(magnitude) { return std::abs(a); }
// In float64, the approximate instructions come out correctly rounded.
FLOATS(reciprocalRoot) { return 1 / std::sqrt(double(a)); }
FLOATS(power) { return std::exp2(double(a)); }
FLOATS(logarithm) { return std::log2(double(a)); }
FLOATS(sine) { return std::sin(double(a)); }
FLOATS(cosine) { return std::cos(double(a)); }
FLOATS(hyperbolicTangent) { return std::tanh(double(a)); }

/// -0 is less than 0, and a NaN loses unless it is kept.
template <bool kIsMax> FLOATS(extreme) {
  float low = kIsMax ? b : a, high = kIsMax ? a : b;
  uint32_t keeps = v.option >> 2 & 1;
  uint32_t wins = (low < high) | ((a == b) & asBits(low) >> 31);
  return wins | (keeps & (a != a)) | (~keeps & (b != b)) ? a : b;
}

template <bool kIsMax> FLOATS(extremeOfThree) {
  return extreme<kIsMax>(extreme<kIsMax>(a, b, 0, v), c, 0, v);
}

KERNEL(FromF16) { return widenF16(a); }
KERNEL(FromBF16) { return a << 16; }
KERNEL(ToF16) { return narrowToF16(a); }
KERNEL(ToBF16) { return narrowToBF16(a); }
KERNEL(ToF16Pair) { return narrowToF16(a) << 16 | narrowToF16(b); }
KERNEL(ToBF16Pair) { return narrowToBF16(a) << 16 | narrowToBF16(b); }
KERNEL(ToF32) { return asBits(v.isSigned ? float(Signed<W>(a)) : float(a)); }

// Comparisons. Bit 0 of the option is .ftz. Bits 4 to 7 are the answers for less, equal, greater
// and unordered where the third source is false, and bits 8 to 11 where it is true.

template <class W> W answer(W less, W equal, W greater, W given, Variant v) {
  W answers = given ? W(v.option >> 8) : W(v.option >> 4), unordered = 1 ^ (less | equal | greater);
  return (answers & (less | equal << 1 | greater << 2 | unordered << 3)) != 0;
}

KERNEL(Compare) { return answer<W>(isLess(a, b, v), a == b, isLess(b, a, v), c, v); }

KERNEL(CompareFloats) {
  std::conditional_t<sizeof(W) == 4, float, double> x, y;
  if constexpr (sizeof(W) == 4)
    a = flushed(a, v), b = flushed(b, v);
  std::memcpy(&x, &a, sizeof x), std::memcpy(&y, &b, sizeof y);
  return answer<W>(x < y, x == y, y < x, c, v);
}

template <class K> constexpr Kernel both(std::string_view name, Spread spread) {
  return {name, spread, loop<K, uint32_t>, loop<K, uint64_t>};
}

template <class K> constexpr Kernel narrow(std::string_view name, Spread spread) {
  return {name, spread, loop<K, uint32_t>, nullptr};
}

template <float (*kFunction)(float, float, float, Variant)>
constexpr Kernel floats(std::string_view name) {
  return {name, Spread::Floats, loop<Floats<kFunction>, uint32_t>,
          loopOverPairs<Floats<kFunction>>};
}

constexpr Kernel kKernels[] = {
    both<Copy>("copy", Spread::MovesOne),
    both<Pack>("pack", Spread::MovesFour),
    both<Unpack>("unpack", Spread::MovesOne),
    both<Select>("selp", Spread::MovesTwo),
    both<Offset>("offset", Spread::Whole),
    both<Add>("add", Spread::Upward),
    both<Subtract>("sub", Spread::Upward),
    both<Multiply>("mul.lo", Spread::Upward),
    both<Multiply>("mul.wide", Spread::Whole),
    both<MultiplyAdd>("mad.lo", Spread::Upward),
    both<MultiplyAdd>("mad.wide", Spread::Whole),
    both<Negate>("neg", Spread::Upward),
    both<Magnitude>("abs", Spread::Whole),
    both<Least>("min", Spread::Whole),
    both<Greatest>("max", Spread::Whole),
    both<And>("and", Spread::And),
    both<Or>("or", Spread::Or),
    both<Xor>("xor", Spread::Parts),
    both<Not>("not", Spread::Parts),
    both<ShiftLeft>("shl", Spread::MovesOne),
    both<ShiftRight>("shr", Spread::MovesOne),
    both<ExtractField>("bfe", Spread::MovesOne),
    both<InsertField>("bfi", Spread::MovesTwo),
    narrow<Lookup>("lop3", Spread::Parts),
    narrow<FunnelLeft>("shf.l", Spread::MovesTwo),
    narrow<FunnelRight>("shf.r", Spread::MovesTwo),
    narrow<Permute>("prmt", Spread::MovesTwo),
    both<Compare>("setp", Spread::Whole),
    both<CompareFloats>("setp.float", Spread::Whole),
    floats<sum>("add.f32"),
    floats<difference>("sub.f32"),
    floats<product>("mul.f32"),
    floats<fused>("fma.f32"),
    floats<quotient>("div.f32"),
    floats<roughQuotient>("div.approx.f32"),
    floats<reciprocal>("rcp.f32"),
    floats<root>("sqrt.f32"),
    floats<reciprocalRoot>("rsqrt.f32"),
    floats<power>("ex2.f32"),
    floats<logarithm>("lg2.f32"),
    floats<sine>("sin.f32"),
    floats<cosine>("cos.f32"),
    floats<hyperbolicTangent>("tanh.f32"),
    floats<negative>("neg.f32"),
    floats<magnitude>("abs.f32"),
    floats<extreme<false>>("min.f32"),
    floats<extreme<true>>("max.f32"),
    floats<extremeOfThree<false>>("min3.f32"),
    floats<extremeOfThree<true>>("max3.f32"),
    narrow<FromF16>("cvt.f32.f16", Spread::Whole),
    narrow<FromBF16>("cvt.f32.bf16", Spread::Whole),
    narrow<ToF16>("cvt.f16.f32", Spread::Whole),
    narrow<ToBF16>("cvt.bf16.f32", Spread::Whole),
    narrow<ToF16Pair>("cvt.f16x2.f32", Spread::Halves),
    narrow<ToBF16Pair>("cvt.bf16x2.f32", Spread::Halves),
    both<ToF32>("cvt.f32.integer", Spread::Whole),
};

} // namespace

const Kernel *findKernel(std::string_view name) {
  for (const Kernel &kernel : kKernels)
    if (kernel.name == name)
      return &kernel;
  return nullptr;
}

} // namespace tilewright::sim
