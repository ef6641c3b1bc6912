// A block's registers: a row for each, with a value and a mark for each thread.

#pragma once

#include "Objects.h"

#include <memory>

namespace tilewright::sim {

class Registers {
public:
  /// `sizes` has the bytes of each register. Those named by `constants` start with `values`.
  Registers(nb::handle sizes, nb::handle constants, nb::handle values, int width);

  struct Row {
    uint8_t *values;
    /// For each thread, a bit for each undefined byte.
    uint8_t *marks;
    int sizeBytes;
  };

  /// The row of a register that holds at least `usedBytes`.
  Row row(int64_t id, int64_t usedBytes = 1) const {
    require(uint64_t(id) < sizes.size() && usedBytes <= sizes[id], "there is no such register");
    return {values.data() + offsets[id], marks.get() + id * width, sizes[id]};
  }

  /// The union of some threads' marks.
  static uint8_t marksIn(const Row &row, Members threads);
  static void clearMarks(const Row &row, Members threads);

  /// An `Origin`, or the number of the register that nothing wrote.
  nb::object origin(int64_t id) const;

  const int width;
  Array values;
  std::vector<nb::object> origins;

private:
  std::vector<uint8_t> sizes;
  std::vector<size_t> offsets;
  std::unique_ptr<uint8_t[]> marks;
};

} // namespace tilewright::sim
