#include "Code.h"

#include "Failure.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace tilewright {
namespace {

template <typename To, typename From> To bitsAs(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// The bits of the nearest 16-bit float that has so many bits after the point.
int64_t narrowed(double value, int fraction) {
  const int bias = (1 << (14 - fraction)) - 1;
  const int64_t sign = std::signbit(value) << 15, infinity = 0x7FFF >> fraction << fraction;
  if (!std::isfinite(value))
    return sign | infinity | (std::isnan(value) << (fraction - 1));
  const int exponent = value == 0 ? 1 - bias : std::max(std::ilogb(value), 1 - bias);
  // The leading one, and a carry out of the fraction, both add to the exponent's field.
  const auto steps = int64_t(std::nearbyint(std::ldexp(std::fabs(value), fraction - exponent)));
  return sign | std::min((int64_t(exponent + bias - 1) << fraction) + steps, infinity);
}

[[gnu::always_inline]] inline bool step(const Instruction &at, const int64_t *registers,
                                        int64_t &result) {
  if (at.op == Operator::Constant)
    return result = at.b, true;
  const int64_t a = registers[at.a], b = registers[at.b];
  switch (at.op) {
  case Operator::Add:
    return !__builtin_add_overflow(a, b, &result);
  case Operator::Subtract:
    return !__builtin_sub_overflow(a, b, &result);
  case Operator::Multiply:
    return !__builtin_mul_overflow(a, b, &result);
  case Operator::FloorDivide:
  case Operator::Modulo: {
    const bool isQuotient = at.op == Operator::FloorDivide;
    if (b > 0 && !(b & (b - 1)))
      return result = isQuotient ? a >> __builtin_ctzll(b) : a & (b - 1), true;
    if (b == 0 || (b == -1 && a == INT64_MIN))
      return false;
    const bool isRoundedUp = a % b && (a < 0) != (b < 0);
    return result = isQuotient ? a / b - isRoundedUp : a % b + isRoundedUp * b, true;
  }
  case Operator::ShiftLeft:
    return b >= 0 && b < 63 && !__builtin_mul_overflow(a, int64_t(1) << b, &result);
  case Operator::ShiftRight:
    return b >= 0 && (result = a >> std::min<int64_t>(b, 63), true);
  case Operator::And:
    return result = a & b, true;
  case Operator::Or:
    return result = a | b, true;
  case Operator::Xor:
    return result = a ^ b, true;
  case Operator::Equal:
    return result = a == b, true;
  case Operator::Unequal:
    return result = a != b, true;
  case Operator::Less:
    return result = a < b, true;
  case Operator::AtMost:
    return result = a <= b, true;
  case Operator::Minimum:
    return result = std::min(a, b), true;
  case Operator::Maximum:
    return result = std::max(a, b), true;
  case Operator::Select:
    return result = a ? b : registers[at.c], true;
  case Operator::BitLength:
    return result = a ? 64 - __builtin_clzll(a < 0 ? -uint64_t(a) : a) : 0, true;
  case Operator::ToFloat64:
    return result = bitsAs<int64_t>(double(a)), true;
  case Operator::ToFloat32:
    return result = bitsAs<uint32_t>(float(bitsAs<double>(a))), true;
  case Operator::ToFloat16:
    return result = narrowed(bitsAs<double>(a), 10), true;
  case Operator::ToBFloat16: // By way of float32, as `ml_dtypes` rounds for the simulator.
    return result = narrowed(float(bitsAs<double>(a)), 7), true;
  default:
    return false;
  }
}

} // namespace

std::string_view Reader::take(size_t size) {
  if (size > rest.size())
    throw Failure("the description of a launch ends early");
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size);
  return taken;
}

int64_t Reader::word() {
  int64_t value;
  std::memcpy(&value, take(sizeof value).data(), sizeof value);
  return value;
}

std::vector<int64_t> Reader::words() {
  std::vector<int64_t> found;
  for (int64_t count = word(); count > 0; --count)
    found.push_back(word());
  return found;
}

std::string_view Reader::bytes() { return take(word()); }

Code Reader::code() {
  Code found;
  for (int64_t count = word(); count > 0; --count)
    found.push_back({Operator(word()), int32_t(word()), word(), int32_t(word())});
  return found;
}

bool evaluate(const Instruction &instruction, const int64_t *registers, int64_t &result) {
  return step(instruction, registers, result);
}

void Tree::add(const Code &code, int route) {
  mostInstructions = std::max(mostInstructions, code.size());
  for (auto &root : roots)
    if (graft(*root, code, route))
      return;
  roots.emplace_back(new Branch{code, route, {}});
}

bool Tree::graft(Branch &root, const Code &code, int route) {
  Branch *branch = &root;
  size_t position = 0;
  for (auto added = code.begin(); added != code.end(); ++added) {
    if (position == branch->code.size())
      return false;
    const Instruction &known = branch->code[position++];
    const bool isGuard = known.op == Operator::Guard;
    if (known.op != added->op || known.a != added->a)
      return false;
    if (known.b == added->b && (isGuard || known.c == added->c))
      continue;
    if (!isGuard)
      return false;
    auto &fork = branch->forks[position - 1][added->b];
    if (!fork) {
      fork.reset(new Branch{Code(added + 1, code.end()), route, {}});
      return true;
    }
    branch = fork.get(), position = 0;
  }
  return position == branch->code.size();
}

Tree::Match Tree::find(int64_t *registers, size_t variables) const {
  Match match;
  for (const auto &root : roots) {
    int64_t *next = registers + variables;
    for (const Branch *branch = root.get(); branch;) {
      const Instruction *at = branch->code.data(), *const end = at + branch->code.size();
      while (at != end && (at->op == Operator::Guard ? registers[at->a] == at->b
                                                     : step(*at, registers, *next++)))
        ++at;
      if (at == end)
        return {branch->route, size_t(next - registers), -1};
      match.reason = at->op == Operator::Guard ? at->c : -1;
      const auto forks = branch->forks.find(at - branch->code.data());
      if (forks == branch->forks.end())
        break;
      const auto fork = forks->second.find(registers[at->a]);
      branch = fork == forks->second.end() ? nullptr : fork->second.get();
    }
  }
  return match;
}

} // namespace tilewright
