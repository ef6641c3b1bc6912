// The integer code of a route, and the tree that finds the route of a call.
//
// Registers start with the call's variables. Each instruction but a guard appends one more.

#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace tilewright {

// An operator's position is its number in exported files, so new ones go last.
#define TILEWRIGHT_OPERATORS(X)                                                                    \
  X(Constant, "constant")                                                                          \
  X(Guard, "guard")                                                                                \
  X(Add, "+")                                                                                      \
  X(Subtract, "-")                                                                                 \
  X(Multiply, "*")                                                                                 \
  X(FloorDivide, "//")                                                                             \
  X(Modulo, "%")                                                                                   \
  X(ShiftLeft, "<<")                                                                               \
  X(ShiftRight, ">>")                                                                              \
  X(And, "&")                                                                                      \
  X(Or, "|")                                                                                       \
  X(Xor, "^")                                                                                      \
  X(Equal, "==")                                                                                   \
  X(Unequal, "!=")                                                                                 \
  X(Less, "<")                                                                                     \
  X(AtMost, "<=")                                                                                  \
  X(Minimum, "min")                                                                                \
  X(Maximum, "max")                                                                                \
  X(Select, "select")                                                                              \
  X(BitLength, "bit_length")                                                                       \
  X(ToFloat64, "float64")                                                                          \
  X(ToFloat32, "float32")                                                                          \
  X(ToFloat16, "float16")                                                                          \
  X(ToBFloat16, "bfloat16")                                                                        \
  X(Resident, "resident")                                                                          \
  X(SmCount, "sm_count")                                                                           \
  X(SharedBytes, "shared_bytes")                                                                   \
  X(Workspace, "workspace")

enum class Operator : int32_t {
#define TILEWRIGHT_ENUMERATOR(name, text) name,
  TILEWRIGHT_OPERATORS(TILEWRIGHT_ENUMERATOR)
#undef TILEWRIGHT_ENUMERATOR
};

// The operands are registers, except that a constant is `b`, and that a guard requires register
// `a` to hold `b`, for the reason numbered `c`. Integers behave as Python's do. A float is the bits
// of a double, which `ToFloat64` makes of an integer and the other conversions narrow.
struct Instruction {
  Operator op;
  int32_t a;
  int64_t b;
  int32_t c;
};

using Code = std::vector<Instruction>;

// Reads the little-endian 64-bit words and counted byte strings of a description.
class Reader {
public:
  explicit Reader(std::string_view bytes) : rest(bytes) {}
  int64_t word();
  std::vector<int64_t> words();
  std::string_view bytes();
  Code code();

private:
  std::string_view take(size_t size);
  std::string_view rest;
};

// False if the result is undefined or beyond 64 bits.
bool evaluate(const Instruction &instruction, const int64_t *registers, int64_t &result);

// The guarded code of several routes. Routes that begin alike share that part, and a guard on which
// they differ picks among them.
class Tree {
public:
  struct Match {
    int route = -1;
    size_t registers = 0; // How many are now filled.
    int reason = -1;      // That of the guard which failed last, if no route matched.
  };

  void add(const Code &code, int route);
  // The earliest route whose guards hold. `registers` needs room for `longest()` more.
  Match find(int64_t *registers, size_t variables) const;
  size_t longest() const { return mostInstructions; }

private:
  struct Branch {
    Code code;
    int route;
    // By the position of a guard, the branches for other values than it requires.
    std::unordered_map<size_t, std::unordered_map<int64_t, std::unique_ptr<Branch>>> forks;
  };
  static bool graft(Branch &root, const Code &code, int route);

  std::vector<std::unique_ptr<Branch>> roots;
  size_t mostInstructions = 0;
};

} // namespace tilewright
