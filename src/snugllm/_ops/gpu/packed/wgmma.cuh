// Hopper's warpgroup product for any number of tokens. It follows hopper.cuh.

// Counts as this thread's arrival, once all of its `copy_async` so far have landed.
DEVICE void arrive_after_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(&barrier)) : "memory");
}

// Stores the first BYTES of `x`. With an `if`, the compiler would branch around each store and all that leads to it.
template <int BYTES> DEVICE void store_if(bool chosen, void* target, uint4 x) {
#define STORE(how) \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global." how ";}" :: "r"(int(chosen)), "l"(target), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w))
  if constexpr (BYTES == 2) STORE("b16 [%1], %2");
  else if constexpr (BYTES == 4) STORE("b32 [%1], %2");
  else if constexpr (BYTES == 8) STORE("v2.b32 [%1], {%2, %3}");
  else STORE("v4.b32 [%1], {%2, %3, %4, %5}");
#undef STORE
}

// As `pin`, for a result of any width.
template <int COUNT> DEVICE void pin_sums(float (&c)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(c[i]) :: "memory");
}

// Has an operand computed here, and not between the products that use it.
DEVICE void pin_operand(unsigned (&a)[4]) { asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])); }

#define NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_40 NAMES_32 ", %16, %17, %18, %19"
#define NAMES_48 NAMES_40 ", %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_96 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS_32 SUMS(0), SUMS(8)
#define SUMS_40 SUMS_32, "+f"(c[16]), "+f"(c[17]), "+f"(c[18]), "+f"(c[19])
#define SUMS_48 SUMS_32, SUMS(16)
#define SUMS_64 SUMS_48, SUMS(24)
#define SUMS_96 SUMS_64, SUMS(32), SUMS(40)
#define SUMS_128 SUMS_96, SUMS(48), SUMS(56)

#define TYPED_PRODUCT(n, types, operands)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" NAMES_##n "}, " operands   \
               : SUMS_##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor(b)))

// c[64 x n] += a[64 x 32 bytes] b[n x 32 bytes]^T, with `a` in registers as for `mma`, and `b` as for `descriptor`.
#define PRODUCT_BY_TOKENS(n, operands)                                                                                     \
  template <bool BFLOAT, bool E4M3> DEVICE void product_by_tokens(float (&c)[n / 2], const unsigned (&a)[4], unsigned b) { \
    if constexpr (E4M3) TYPED_PRODUCT(n, "k32.f32.e4m3.e4m3", operands ", 1, 1, 1;");                                      \
    else if constexpr (BFLOAT) TYPED_PRODUCT(n, "k16.f32.bf16.bf16", operands ", 1, 1, 1, 0;");                            \
    else TYPED_PRODUCT(n, "k16.f32.f16.f16", operands ", 1, 1, 1, 0;");                                                    \
  }

PRODUCT_BY_TOKENS(32, "{%16, %17, %18, %19}, %20")
PRODUCT_BY_TOKENS(40, "{%20, %21, %22, %23}, %24")
PRODUCT_BY_TOKENS(48, "{%24, %25, %26, %27}, %28")
PRODUCT_BY_TOKENS(64, "{%32, %33, %34, %35}, %36")
PRODUCT_BY_TOKENS(96, "{%48, %49, %50, %51}, %52")
PRODUCT_BY_TOKENS(128, "{%64, %65, %66, %67}, %68")
