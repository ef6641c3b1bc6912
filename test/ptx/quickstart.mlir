// The quickstart on its way down, from the IR that the language makes of it.
// RUN: env PYTHONPATH=%S/../../examples TILEWRIGHT_TARGET=sm_90a python -c \
// RUN:   'import quickstart as q; print(q.linear_relu(4096, 4096, 4096).mlir("source"))' > %t
// RUN: tile-opt %t --through=scheduled | FileCheck %s --check-prefix=TILES
// RUN: tile-opt %t --through=threads | FileCheck %s --check-prefix=THREADS
// RUN: tile-opt %t --through=threads --emit-ptx | FileCheck %s --check-prefix=PTX

// TILES: threads(384) {{.*}}tile.cluster = 2
// TILES: tile.role 0 to 256
// TILES: tile.worker_id
// TILES: tile.gemm {{.*}}in_flight
// TILES: tile.mma_wait 1
// TILES: tile.write {{.*}} through
// TILES-NOT: tile.sync
// TILES: tile.role 256 to 384
// TILES: tile.tma_load {{.*}}multicast

// THREADS: nvgpu.mbarrier.init
// THREADS: nvvm.wgmma.mma_async
// THREADS: nvvm.stmatrix
// THREADS: nvgpu.tma.async.store
// THREADS: nvgpu.mbarrier.arrive.expect_tx
// THREADS: nvgpu.tma.async.load

// PTX: .target sm_90a
// PTX-DAG: setmaxnreg.inc.sync.aligned.u32 232
// PTX-DAG: wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16
// PTX-DAG: cp.async.bulk.tensor.2d.shared::cluster.global{{.*}}multicast::cluster
