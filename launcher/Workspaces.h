// The memory that some kernels need beside their arguments: counters, and room for partial sums.
//
// Launches that may run at the same time must not share it. Those on one stream do not, so each
// stream keeps its own. A graph may be replayed on any stream, so it gets counters of its own, and
// borrows the rest from its caller, as it does scratch tensors. A kernel leaves its counters at
// zero, so they are cleared only once.

#pragma once

#include "Driver.h"

namespace tilewright {

// Gives memory that the stream may use until the work of this call has ended.
struct Lender {
  virtual CUdeviceptr lend(int64_t sizeBytes) = 0;

protected:
  ~Lender() = default;
};

// The device's context must be current.
CUdeviceptr workspace(Device &device, CUstream stream, bool isZeroed, int64_t sizeBytes,
                      Lender &lender);

// While any stream is captured, the driver refuses to allocate unless the thread says so.
class DespiteCaptures {
public:
  explicit DespiteCaptures(Device &device) : device(device) {
    TILEWRIGHT_CALL(device, cuThreadExchangeStreamCaptureMode, &mode);
  }
  ~DespiteCaptures() { device.driver.cuThreadExchangeStreamCaptureMode(&mode); }

private:
  Device &device;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
};

} // namespace tilewright
