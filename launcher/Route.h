// What a call does once its guards hold. `tilewright.runtime.description` writes it.

#pragma once

#include "Code.h"
#include "Workspaces.h"

namespace tilewright {

using Functions = std::vector<std::shared_ptr<Function>>;

// An element type is DLPack's code, then its bits, then its lanes, from the lowest byte up.
inline int64_t elementBytes(int64_t type) { return (type >> 8 & 0xFF) * (type >> 16) / 8; }

// Numbers in a route are registers, unless they are said to be otherwise. After those of the
// guarded code come the address of each output and that of the scratch memory, which the caller
// provides.
class Route {
public:
  struct Output {
    int64_t type; // No register.
    std::vector<int64_t> shape;
  };
  enum class Container { None, Single, List, Tuple };

  // `functions` are those that the description names by number.
  Route(Reader &reader, const Functions &functions);
  Route(Route &&) = default;

  // How many registers it needs beyond those of the guarded code.
  size_t registers() const { return outputs.size() + 1 + code.size(); }
  // Loads the kernels now, and not at their first launch.
  void load(Device &device) const;
  // `filled` registers hold their values, the addresses included.
  void launch(Device &device, CUstream stream, int64_t *registers, size_t filled,
              Lender &lender) const;

  std::vector<Output> outputs;
  int64_t scratchBytes;
  std::vector<int64_t> written; // Which of the call's arrays.
  Container container;
  std::vector<int64_t> results; // An output by its number, or one of the arrays by -1 - its number.

private:
  static constexpr int kMostDimensions = 5;
  // A tensor map, with the numbers that it was made of.
  struct Encoding {
    CUtensorMap map;
    cuuint64_t numbers[1 + 2 * kMostDimensions] = {}; // The address, sizes and strides.
    std::atomic_flag isInUse = ATOMIC_FLAG_INIT;
  };
  struct TensorMap {
    int64_t parameter, element, swizzleBytes; // No registers, and neither is the box.
    std::vector<int64_t> box, sizes, stridesBytes;
    int64_t reachBytes;
    std::unique_ptr<Encoding> last = std::make_unique<Encoding>();
  };
  struct Launch {
    std::shared_ptr<Function> function;
    bool isCooperative, startsEarly;
    std::vector<int64_t> grid;
    int64_t sharedBytes;
    std::vector<int64_t> parameters; // That of a tensor map holds the tensor's address.
    std::vector<TensorMap> maps;
  };
  // A step clears memory, or else launches.
  struct Step {
    int64_t cleared = 0, clearedBytes = 0;
    Launch launch;
  };

  static void encode(Device &device, const TensorMap &map, int64_t address,
                     const int64_t *registers, CUtensorMap &encoded);
  static void start(Device &device, CUstream stream, const Launch &launch, int64_t *registers);

  Code code; // It may ask about the device, and has no guards.
  std::vector<Step> steps;
};

} // namespace tilewright
