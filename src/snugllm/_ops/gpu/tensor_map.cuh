// Hopper's tensor memory accelerator (TMA), with which one thread copies a whole box of a matrix. It follows hopper.cuh.

// Made by the driver. A kernel takes it as a `const __grid_constant__` parameter.
struct alignas(64) TensorMap { char opaque[128]; };

// The barrier's phase now also waits for so many bytes of boxes. The thread arrives only after this.
DEVICE void expect_bytes(Barrier& barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" :: "r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Start copying the box whose corner is at `row`, and at `column` in 16-bit units. Whatever lies outside the matrix
// arrives as zeros.
//
// A swizzle moves each 16 bytes within their row: of 8 such units in a row, unit u lands at u ^ row % 8, and of 4, at
// u ^ row / 2 % 4. What is `read_once` is the first to leave the L2 cache, which then keeps other kernels' code and data.
DEVICE void copy_expected_box(Barrier& barrier, void* target, const TensorMap& map, int row, int column, bool read_once) {
  constexpr unsigned long long EVICT_FIRST = 0x12f0ull << 48, EVICT_NORMAL = 0x1000ull << 48;
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%1], [%2, {%4, %3}], [%0], %5;"
               :: "r"(shared_address(&barrier)), "r"(shared_address(target)), "l"(&map), "r"(row), "r"(column),
                  "l"(read_once ? EVICT_FIRST : EVICT_NORMAL) : "memory");
}

DEVICE void copy_box(Barrier& barrier, void* target, const TensorMap& map, int row, int column, int bytes, bool read_once) {
  expect_bytes(barrier, bytes);
  copy_expected_box(barrier, target, map, row, column, read_once);
}

// True in one lane of the warp. Told so, the compiler starts boxes back to back, and not in a loop over the lanes.
DEVICE bool elect_one() {
  unsigned elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}
