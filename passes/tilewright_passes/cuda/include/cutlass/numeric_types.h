// CUTLASS's names for the narrow floats, where the author's flags name no CUTLASS.
#pragma once

namespace cutlass {
using ::bfloat16_t, ::half_t;
using float_e4m3_t = fp8_e4_t;
using float_e5m2_t = fp8_e5_t;
} // namespace cutlass
