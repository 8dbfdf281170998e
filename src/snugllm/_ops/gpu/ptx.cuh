// The few PTX instructions that the CUDA kernels are made of. NVRTC needs no other header.
//
// In an 8 x 8 matrix of 16-bit words, lane l holds words 2 * (l % 4) and 2 * (l % 4) + 1 of row l / 4.

#define DEVICE static __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// Without a stated budget, the compiler works addresses out anew in every turn of a loop, to save registers.
#define KERNEL_WITH_REGISTERS(count) extern "C" __global__ void __maxnreg__(count)

constexpr unsigned ALL_LANES = 0xffffffff;

extern __shared__ __align__(1024) char shared_memory[];

DEVICE unsigned shared_address(const void* pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

#if __CUDA_ARCH__ >= 800
// Start copying 16 bytes to shared memory. Where `real` is false, zeros arrive and nothing is read.
DEVICE void copy_async(char* target, const char* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(target)), "l"(source), "r"(real ? 16 : 0) : "memory");
}

DEVICE void copy_four_async(char* target, const char* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(target)), "l"(source) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory"); }
#else
// Turing copies through registers, and relies on other warps to fill the wait.
DEVICE void copy_async(char* target, const char* source, bool real) {
  *(uint4*)target = real ? __ldg((const uint4*)source) : uint4{};
}

DEVICE void copy_four_async(char* target, const char* source) { *(unsigned*)target = __ldg((const unsigned*)source); }
DEVICE void commit_copies() {}
template <int PENDING> DEVICE void await_copies() {}
#endif

#if __CUDA_ARCH__ == 900
// Changes nothing, but keeps the compiler from splitting a shared address into a lane's part and the warp's.
DEVICE char* per_lane(char* pointer) {
  unsigned address = shared_address(pointer);
  asm("min.u32 %0, %0, 0x100000;" : "+r"(address));
  return (char*)__cvta_shared_to_generic(address);
}

// `copy_async` for what is read once: L2 drops it first. The target must be a constant away from what `per_lane` gave,
// or NVRTC 13.0 makes an illegal instruction of this.
DEVICE void stream_async(char* target, const char* source, bool real) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
               "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy;}"
               :: "r"(shared_address(target)), "l"(source), "r"(real ? 16 : 0) : "memory");
}

// Starts to bring a multiple of 16 bytes into L2, which drops them first.
DEVICE void prefetch_stream(const char* source, int bytes) {
  asm volatile("{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
               "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy;}" :: "l"(source), "r"(bytes));
}

DEVICE void prefetch_word(const char* source) { asm volatile("prefetch.global.L2 [%0];" :: "l"(source)); }
#else
DEVICE void prefetch_stream(const char*, int) {}
DEVICE void prefetch_word(const char*) {}
DEVICE char* per_lane(char* pointer) { return pointer; }
DEVICE void stream_async(char* target, const char* source, bool real) { copy_async(target, source, real); }
#endif

// Load four 8 x 8 matrices. Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSED> DEVICE void load_matrices(unsigned (&m)[4], const char* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE unsigned transpose(unsigned matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. The quarters of `a` go down and then across; `b` is held transposed.
template <bool BFLOAT> DEVICE void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#if __CUDA_ARCH__ < 800
  for (int half = 0; half < 2; half++)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
#else
#define MMA(type)                                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                        \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (BFLOAT) MMA("bf16"); else MMA("f16");
#undef MMA
#endif
}

#if __CUDA_ARCH__ >= 800
// c[16 x 8] += a[16 x 32] b[32 x 8], in bytes. Those of `a` have no sign.
template <bool SIGNED> DEVICE void mma_bytes(int (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define MMA_BYTES(type)                                                          \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8." type ".s32 "          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if (SIGNED) MMA_BYTES("s8"); else MMA_BYTES("u8");
#undef MMA_BYTES
}
#endif

template <bool BFLOAT> DEVICE unsigned pack(float low, float high) {
  unsigned pair;
  if (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#if __CUDA_ARCH__ < 800
  else asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h};}" : "=r"(pair) : "f"(high), "f"(low));
#else
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

template <bool BFLOAT> DEVICE float widen(unsigned short half) {
  float x = __uint_as_float(half << 16);
  if (!BFLOAT) asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// a * b + c, for pairs of 16-bit floats.
template <bool BFLOAT> DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  if (BFLOAT) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// A pair of one 16-bit float, which `fma_pairs` takes at no cost.
DEVICE unsigned twice(unsigned short half) {
  unsigned pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}

// Two bytes of a word, each sign-extended to 16 bits.
template <int LOW, int HIGH> DEVICE unsigned extend_bytes(unsigned word) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "n"(0x8080 + LOW * 0x11 + HIGH * 0x1100));
  return word;
}

// `__byte_perm`, but where a selector has its top bit set, the byte's sign fills it.
DEVICE unsigned pick_bytes(unsigned a, unsigned b, unsigned selectors) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(a), "r"(b));
  return selectors;
}

// (a & mask) | b in one instruction, which the compiler does not find when both are constants.
DEVICE unsigned mask_into(unsigned a, unsigned mask, unsigned b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// The bits of `a` that are in the mask, and the others of `b`. Likewise.
DEVICE unsigned select_bits(unsigned a, unsigned mask, unsigned b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe2;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Load 1, 2 or 4 words that no kernel writes, past the L1 cache. The load starts where it is written.
template <int WORDS> DEVICE void stream(unsigned* words, const char* source) {
#define LOAD "ld.global.nc.L1::no_allocate"
  if (WORDS == 1) asm volatile(LOAD ".u32 %0, [%1];" : "=r"(words[0]) : "l"(source));
  if (WORDS == 2) asm volatile(LOAD ".v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(source));
  if (WORDS == 4)
    asm volatile(LOAD ".v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(source));
#undef LOAD
}

#if __CUDA_ARCH__ >= 890
#define NATIVE_FP8
// The two e4m3 codes in the low half of `codes`, as two float16.
DEVICE unsigned widen_e4m3(unsigned codes) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(codes) : "h"((unsigned short)codes));
  return codes;
}
#endif

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

// See `await_inputs` in launch.py.
DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}
