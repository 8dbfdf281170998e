// Hopper's asynchronous hardware: bulk copies, the barriers that they signal, and warpgroup matrix products.

struct Barrier {
  unsigned long long state;

  __device__ __forceinline__ void expect_threads(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(count) : "memory");
  }

  __device__ __forceinline__ void arrive_if(bool chosen) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 :: "r"(shared_address(this)), "r"(int(chosen)) : "memory");
  }

  __device__ __forceinline__ void arrive() { arrive_if(true); }

  // Returns once the phase with this parity is complete. A new barrier has just completed an odd one.
  __device__ __forceinline__ void wait(int parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again;}"
                 :: "r"(shared_address(this)), "r"(parity) : "memory");
  }

  // Start a copy to shared memory, which counts as one arrival when it lands.
  __device__ __forceinline__ void copy(char* target, const char* source, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;\n"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(this)) : "memory");
  }
};

// Starts a copy of a multiple of 16 bytes from shared memory.
DEVICE void copy_out(void* target, const char* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" :: "l"(target), "r"(shared_address(source)), "r"(bytes) : "memory");
}

// Returns once this thread's `copy_out` have read their sources.
DEVICE void await_copies_out() { asm volatile("cp.async.bulk.commit_group;\n cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// See `await_inputs_alone` in launch.py.
DEVICE void await_inputs_alone() { asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory"); }

// Makes ordinary writes to shared memory visible to the asynchronous hardware.
DEVICE void publish_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The inverse of `load_matrices`.
DEVICE void store_matrices(char* row, const unsigned (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}

DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Starts to bring a multiple of 16 bytes into the L2 cache.
DEVICE void prefetch(const void* source, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(source), "r"(bytes));
}

// As `pack`, but float16 saturates where it would overflow.
template <bool BFLOAT> DEVICE unsigned pack_finite(float low, float high) {
  unsigned pair;
  if (BFLOAT) pair = pack<true>(low, high);
  else asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// As `mma` from zero, but the four results are float16 too, in two pairs.
DEVICE uint2 mma_halves(const unsigned (&a)[4], const unsigned (&b)[2]) {
  uint2 c;
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%8, %8};"
               : "=r"(c.x), "=r"(c.y) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(0));
  return c;
}

// Stores two 8 x 8 matrices, each transposed. Lane l names row l % 8 of what matrix l / 8 becomes.
DEVICE void store_transposed(char* row, const unsigned (&m)[2]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
               :: "r"(shared_address(row)), "r"(m[0]), "r"(m[1]) : "memory");
}

DEVICE void arrive_threads(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(COUNT)); }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory"); }

// A 64 x 64 result. Warp w holds rows 16w to 16w + 15, as eight of `mma`'s results side by side.
using Product = float[32];

// Keeps the compiler from moving a use of the result above the wait for it.
DEVICE void pin(Product& c) {
#pragma unroll
  for (int i = 0; i < 32; i++) asm volatile("" : "+f"(c[i]) :: "memory");
}

// Keeps the compiler from hoisting all that follows from `x` out of a loop, and into scarce registers.
DEVICE unsigned opaque(unsigned x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Describes swizzled rows of 128 bytes. `units` is their shared address, divided by 16.
DEVICE unsigned long long descriptor(unsigned units) { return 1ull << 62 | 64ull << 32 | units; }

#define EIGHT(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define WGMMA(type, accumulate, operands, ...)                                                                      \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " accumulate ", 0;\n"                                                 \
               "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, %8, " \
               "%9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, "     \
               "%28, %29, %30, %31}, " operands ";}"                                                                \
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) : __VA_ARGS__)

// c (+)= a[64 x 16] b[64 x 16]^T, with both in shared memory.
template <bool BFLOAT> DEVICE void product_by_rows(Product& c, unsigned a, unsigned b, bool accumulate) {
#define BY_ROWS(type) WGMMA(type, "%34", "%32, %33, p, 1, 1, 0, 0", "l"(descriptor(a)), "l"(descriptor(b)), "r"(int(accumulate)))
  if (BFLOAT) BY_ROWS("bf16"); else BY_ROWS("f16");
}

// c += a[64 x 16] b[16 x 64], with `a` in registers as for `mma`.
template <bool BFLOAT> DEVICE void product_by_columns(Product& c, const unsigned (&a)[4], unsigned b) {
#define BY_COLUMNS(type) \
  WGMMA(type, "1", "{%32, %33, %34, %35}, %36, p, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)))
  if (BFLOAT) BY_COLUMNS("bf16"); else BY_COLUMNS("f16");
}

// The same for two panels of `b` at once, which lie 8 KiB apart.
template <bool BFLOAT> DEVICE void product_by_columns(Product& c, Product& d, const unsigned (&a)[4], unsigned b) {
#define EIGHT_MORE(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define BY_TWO_PANELS(type)                                                                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, " \
               "%10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "   \
               "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, "   \
               "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "                                \
               "{%64, %65, %66, %67}, %68, 1, 1, 1, 1;"                                                                 \
               : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24), EIGHT_MORE(0), EIGHT_MORE(8), EIGHT_MORE(16), EIGHT_MORE(24) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b) | 8192 / 16 << 16))
  if (BFLOAT) BY_TWO_PANELS("bf16"); else BY_TWO_PANELS("f16");
}
