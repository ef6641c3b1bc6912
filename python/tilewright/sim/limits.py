"""Hardware limits, and the few limits that are the simulator's own."""

WARP_THREADS = 32
WARPGROUP_THREADS = 128
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK_THREADS = 1024
MAX_CLUSTER_BLOCKS = 16
NAMED_BARRIERS = 16
MAX_MBARRIER_COUNT = 2**20 - 1

SM_THREADS = 2048
SM_BLOCKS = 32
SM_REGISTERS = 65536
SM_SHARED_BYTES = 228 * 1024
# The driver keeps the first KiB of each block's shared memory.
RESERVED_SHARED_BYTES = 1024
MAX_LOCAL_BYTES = 512 * 1024
MAX_CONSTANT_BYTES = 64 * 1024
MAX_PARAMETER_BYTES = 32764

TENSOR_LANES = 128
TENSOR_COLUMNS = 512

DEFAULT_SM_COUNT = 132
# At a millisecond or more for each, a run of more blocks would take hours.
MAX_BLOCKS = 1 << 20
DEFAULT_STEP_LIMIT = 2_000_000
# How often threads that count their tries may poll, while no memory changes, before it is deadlock.
MAX_IDLE_ROUNDS = 20_000
# A run that overwrites more than this cannot be undone, so it is the only one.
MAX_JOURNAL_BYTES = 1 << 29
MAX_FINDINGS = 100
MAX_GLOBAL_VARIABLE_BYTES = 4 << 30
