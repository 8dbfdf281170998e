// A CPU model of what ptx.cuh and hopper.cuh ask of a GPU. Each thread is a fiber that runs until it must wait.
// Shared memory starts as NaN, and asynchronous work happens as late as the kernel permits, so a missing wait shows.

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#define DEVICE static inline
#define KERNEL(threads, blocks) static void
#define KERNEL_WITH_REGISTERS(count) static void
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define threadIdx (Index{unsigned(current)})
using std::max, std::min;

constexpr unsigned ALL_LANES = 0xffffffff;

struct Index { unsigned x; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

// Work that was started, in committed groups.
struct Deferred {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void add(std::function<void()> work) { groups.back().push_back(work); }
  void commit() { groups.emplace_back(); }
  void finish(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};

struct Thread { ucontext_t context; bool done; int exchanges; Deferred copies, products; };
struct Meeting { int arrived, round; };

alignas(1024) static char shared_memory[228 * 1024];
static Index blockIdx, gridDim;
static std::vector<Thread> threads;
static ucontext_t scheduler;
static Meeting block_meetings[16], warp_meetings[32];
static int current;
static bool progressed;

template <class Ready> static void wait_until(Ready ready) {
  while (!ready()) swapcontext(&threads[current].context, &scheduler);
  progressed = true;
}

static void meet(Meeting& meeting, int count, bool wait = true) {
  const int round = meeting.round;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  wait_until([&] { return !wait || meeting.round != round; });
}

static void __syncwarp() { meet(warp_meetings[current / 32], 32); }
static void __syncthreads() { meet(block_meetings[0], threads.size()); }
static void sync_threads(int barrier, int count) { meet(block_meetings[barrier], count); }
static void arrive_threads(int barrier, int count) { meet(block_meetings[barrier], count, false); }

// Every lane's value.
template <class T> static const T* exchange(const T& value) {
  static T lanes[2][1024];
  T* warp = lanes[threads[current].exchanges++ % 2] + current / 32 * 32;
  warp[current % 32] = value;
  __syncwarp();
  return warp;
}

template <class T> static T __shfl_sync(unsigned, T x, int lane) { return exchange(x)[lane]; }
template <class T> static T __shfl_xor_sync(unsigned, T x, int mask) { return exchange(x)[current % 32 ^ mask]; }
static bool __any_sync(unsigned, bool x) { const bool* all = exchange(x); return std::count(all, all + 32, true); }

template <class T> static T __ldcg(const T* pointer) { return *pointer; }
template <class T> static T __ldcs(const T* pointer) { return *pointer; }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }

static unsigned __ballot_sync(unsigned, bool x) {
  const bool* all = exchange(x);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; lane++) bits |= unsigned(all[lane]) << lane;
  return bits;
}

static float __uint_as_float(unsigned bits) { float x; memcpy(&x, &bits, 4); return x; }
static unsigned __float_as_uint(float x) { return *(unsigned*)&x; }
static float __int_as_float(unsigned bits) { return __uint_as_float(bits); }
static float fast_exp2(float x) { return exp2f(x); }
static float fast_rsqrt(float x) { return 1 / sqrtf(x); }
static float fast_log2(float x) { return log2f(x); }

static unsigned __byte_perm(unsigned a, unsigned b, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) result |= (((unsigned long long)b << 32 | a) >> (selectors >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

template <bool BFLOAT> static float widen(unsigned short word) {
  static const std::vector<float> halves = [] {
    std::vector<float> all;
    for (unsigned bits = 0; bits < 65536; bits++) all.push_back(*(_Float16*)&bits);
    return all;
  }();
  return BFLOAT ? __uint_as_float(word << 16) : halves[word];
}

template <bool BFLOAT> static unsigned pack(float low, float high) {
  const auto narrow = [](float x) -> unsigned {
    const _Float16 half = x;
    const unsigned bits = *(unsigned*)&x;
    return BFLOAT ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : *(unsigned short*)&half;
  };
  return narrow(low) | narrow(high) << 16;
}

template <bool BFLOAT> static unsigned pack_finite(float low, float high) {
  const float most = BFLOAT ? INFINITY : 65504;
  return pack<BFLOAT>(std::clamp(low, -most, most), std::clamp(high, -most, most));
}

template <bool BFLOAT> static unsigned fma_pairs(unsigned a, unsigned b, unsigned c) {
  const auto half = [&](int shift) { return fmaf(widen<BFLOAT>(a >> shift), widen<BFLOAT>(b >> shift), widen<BFLOAT>(c >> shift)); };
  return pack<BFLOAT>(half(0), half(16));
}

static unsigned pick_bytes(unsigned a, unsigned b, unsigned selectors) {
  unsigned bytes = __byte_perm(a, b, selectors);
  for (int i = 0; i < 4; i++)
    if (selectors >> 4 * i & 8) bytes = bytes >> 8 * i & 128 ? bytes | 255u << 8 * i : bytes & ~(255u << 8 * i);
  return bytes;
}

static unsigned mask_into(unsigned a, unsigned mask, unsigned b) { return a & mask | b; }
static unsigned select_bits(unsigned a, unsigned mask, unsigned b) { return a & mask | b & ~mask; }
template <int WORDS> static void stream(unsigned* words, const char* source) {
  if (size_t(source) % (4 * WORDS)) abort();
  memcpy(words, source, 4 * WORDS);
}
static unsigned twice(unsigned short half) { return half * 0x10001u; }
static float __fdividef(float a, float b) { return a / b; }

template <int LOW, int HIGH> static unsigned extend_bytes(unsigned word) {
  return (unsigned short)(signed char)(word >> 8 * LOW) | unsigned((signed char)(word >> 8 * HIGH)) << 16;
}

static void await_inputs() {}
static void await_inputs_alone() {}
static void publish_writes() {}
static void prefetch(const void* source, int bytes) { if ((size_t(source) | bytes) % 16) abort(); }
static void prefetch_stream(const char* source, int bytes) { prefetch(source, bytes); }
static void prefetch_word(const char*) {}
static void begin_products() {}
template <int> static void shrink_registers() {}
template <int> static void grow_registers() {}
static unsigned shared_address(const void* pointer) { return (const char*)pointer - shared_memory; }

static void copy_async(char* target, const char* source, bool real) {
  if ((size_t(target) | size_t(source)) % 16) abort();
  memset(target, 255, 16);
  threads[current].copies.add([=] { real ? memcpy(target, source, 16) : memset(target, 0, 16); });
}
static void copy_four_async(char* target, const char* source) {
  if ((size_t(target) | size_t(source)) % 4) abort();
  memset(target, 255, 4);
  threads[current].copies.add([=] { memcpy(target, source, 4); });
}
static char* per_lane(char* pointer) { return pointer; }
static void stream_async(char* target, const char* source, bool real) { copy_async(target, source, real); }
static void commit_copies() { threads[current].copies.commit(); }
template <int PENDING> static void await_copies() { threads[current].copies.finish(PENDING); }

static void copy_out(void* target, const char* source, int bytes) {
  if ((size_t(target) | size_t(source) | bytes) % 16) abort();
  threads[current].copies.add([=] { memcpy(target, source, bytes); });
}
static void await_copies_out() { commit_copies(), await_copies<0>(); }

template <bool TRANSPOSED> static void load_matrices(unsigned (&m)[4], const char* row) {
  const auto rows = exchange((const unsigned short*)row);
  const int major = current % 32 / 4, minor = current % 4 * 2;
  for (int i = 0; i < 4; i++)
    m[i] = TRANSPOSED ? rows[8 * i + minor][major] | rows[8 * i + minor + 1][major] << 16
                      : rows[8 * i + major][minor] | rows[8 * i + major][minor + 1] << 16;
  __syncwarp();
}

static void store_matrices(char* row, const unsigned (&m)[4]) {
  const auto rows = exchange((unsigned*)row);
  for (int i = 0; i < 4; i++) rows[8 * i + current % 32 / 4][current % 4] = m[i];
  __syncwarp();
}

struct Fragments { unsigned a[4], b[2]; };
static unsigned short element(unsigned word, int column) { return word >> column % 2 * 16; }
static unsigned short a_element(const Fragments* lanes, int row, int k) {
  return element(lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k);
}

static unsigned transpose(unsigned matrix) {
  const unsigned* lanes = exchange(matrix);
  const int major = current % 32 / 4, minor = current % 4 * 2;
  return element(lanes[minor * 4 + major / 2], major) | element(lanes[minor * 4 + 4 + major / 2], major) << 16;
}

static void store_transposed(char* row, const unsigned (&m)[2]) {
  for (int i = 0; i < 2; i++) {
    const unsigned word = transpose(m[i]);
    ((unsigned*)exchange(row)[8 * i + current % 32 / 4])[current % 4] = word;
  }
}

template <bool BFLOAT> static void mma(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const Fragments* lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 16; k++)
      c[i] += widen<BFLOAT>(a_element(lanes, current % 32 / 4 + i / 2 * 8, k)) *
              widen<BFLOAT>(element(lanes[(current % 4 * 2 + i % 2) * 4 + k % 8 / 2].b[k / 8], k));
}

static uint2 mma_halves(const unsigned (&a)[4], const unsigned (&b)[2]) {
  float c[4] = {};
  mma<false>(c, a, b);
  return {pack<false>(c[0], c[1]), pack<false>(c[2], c[3])};
}

template <bool SIGNED> static void mma_bytes(int (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  const Fragments* lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  for (int i = 0; i < 4; i++)
    for (int k = 0; k < 32; k++) {
      const unsigned char x = a_element(lanes, current % 32 / 4 + i / 2 * 8, k / 2) >> k % 2 * 8;
      const unsigned char y = lanes[(current % 4 * 2 + i % 2) * 4 + k % 16 / 4].b[k / 16] >> k % 4 * 8;
      c[i] += x * (SIGNED ? (signed char)y : y);
    }
}

struct Barrier {
  short expected, arrived;
  int phase : 2, awaited_bytes : 30;
  void expect_threads(int count) { expected = count, arrived = phase = awaited_bytes = 0; }
  void arrive_if(bool chosen) {
    __syncwarp();  // on a GPU, a warp's products finish together
    if (chosen) arrive();
  }
  void arrive() { if (++arrived == expected && !awaited_bytes) arrived = 0, phase ^= 1; }
  void wait(int parity) { wait_until([&] { return phase != parity; }); }
  void copy(char* target, const char* source, int bytes) { memcpy(target, source, bytes), arrive(); }
};

// The fields of tensor_map.py's.
struct TensorMap { long long address, height, width, box_height, box_width, swizzled; };

static void copy_expected_box(Barrier& barrier, void* target, const TensorMap& map, int row, int column, bool) {
  const int bytes = map.box_height * map.box_width * 2;
  barrier.awaited_bytes -= bytes;
  const unsigned start = shared_address(target), swizzle = map.swizzled ? map.box_width / 8 - 1 : 0;
  if (start % (128 * (swizzle + 1)) || max(map.box_height, map.box_width) > 256) abort();
  if (map.address % 16 || map.width % 8 || map.box_width % 8 || column % 8) abort();
  for (int i = 0; i < bytes / 2; i++) {
    const long long y = row + i / map.box_width, x = column + i % map.box_width;
    const unsigned place = start + 2 * i;
    *(short*)(shared_memory + (place ^ (place >> 7 & swizzle) << 4)) = y < map.height && x < map.width ? ((short*)map.address)[y * map.width + x] : 0;
  }
}

static void expect_bytes(Barrier& barrier, int bytes) { barrier.awaited_bytes += bytes; }
static void copy_box(Barrier& barrier, void* target, const TensorMap& map, int row, int column, int bytes, bool) {
  expect_bytes(barrier, bytes), copy_expected_box(barrier, target, map, row, column, false);
}
static bool elect_one() { return __syncwarp(), current % 32 == 0; }

// The copies land now, which is the latest that the barrier allows.
static void arrive_after_copies(Barrier& barrier) { commit_copies(), await_copies<0>(), barrier.arrive(); }

template <int COUNT> static void pin_sums(float (&)[COUNT]) {}
template <int BYTES> static void store_if(bool chosen, void* target, uint4 x) { if (chosen) memcpy(target, &x, BYTES); }
static void pin_operand(unsigned (&)[4]) {}

using Product = float[32];
static void pin(Product&) {}
static unsigned opaque(unsigned x) { return x; }
static void commit_products() { threads[current].products.commit(); }
template <int PENDING> static void await_products() { threads[current].products.finish(PENDING); }

static unsigned short swizzled_word(unsigned units, int row, int column) {
  const unsigned address = units * 16 + row * 128 + column * 2;
  return *(unsigned short*)(shared_memory + (address ^ (address >> 7 & 7) << 4));
}

template <bool BFLOAT> static float swizzled(unsigned units, int row, int column) { return widen<BFLOAT>(swizzled_word(units, row, column)); }

static int product_row(int i) { return current % 32 / 4 + i / 2 % 2 * 8; }
static int product_column(int i) { return i / 4 * 8 + current % 4 * 2 + i % 2; }

template <bool BFLOAT> static void product_by_rows(Product& c, unsigned a, unsigned b, bool accumulate) {
  threads[current].products.add([=, &c] {
    for (int i = 0; i < 32; i++) {
      if (!accumulate) c[i] = 0;
      for (int k = 0; k < 16; k++)
        c[i] += swizzled<BFLOAT>(a, current % 128 / 32 * 16 + product_row(i), k) * swizzled<BFLOAT>(b, product_column(i), k);
    }
  });
}

template <bool BFLOAT> static void product_by_columns(Product& c, const unsigned (&a)[4], unsigned b) {
  const Fragments* lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}});
  float left[2][16];
  for (int i = 0; i < 32; i++) left[i / 16][i % 16] = widen<BFLOAT>(a_element(lanes, product_row(i / 16 * 2), i % 16));
  threads[current].products.add([=, &c] {
    for (int i = 0; i < 32; i++)
      for (int k = 0; k < 16; k++) c[i] += left[i / 2 % 2][k] * swizzled<BFLOAT>(b, k, product_column(i));
  });
}

template <bool BFLOAT> static void product_by_columns(Product& c, Product& d, const unsigned (&a)[4], unsigned b) {
  product_by_columns<BFLOAT>(c, a, b);
  product_by_columns<BFLOAT>(d, a, b + 8192 / 16);
}

static float from_e4m3(unsigned byte) { return widen<false>((byte & 128) << 8 | (byte & 127) << 7) * 256; }

// A 16-bit word of either operand is one number, or two in E4M3.
template <bool BFLOAT, bool E4M3, int COUNT> static void product_by_tokens(float (&c)[COUNT], const unsigned (&a)[4], unsigned b) {
  const Fragments* lanes = exchange(Fragments{{a[0], a[1], a[2], a[3]}});
  unsigned short left[2][16];
  for (int i = 0; i < 32; i++) left[i / 16][i % 16] = a_element(lanes, product_row(i / 16 * 2), i % 16);
  threads[current].products.add([=, &c] {
    for (int i = 0; i < COUNT; i++)
      for (int k = 0; k < 16; k++) {
        const unsigned x = left[i / 2 % 2][k], y = swizzled_word(b, product_column(i), k);
        c[i] += E4M3 ? from_e4m3(x) * from_e4m3(y) + from_e4m3(x >> 8) * from_e4m3(y >> 8) : widen<BFLOAT>(x) * widen<BFLOAT>(y);
      }
  });
}

template <class... Arguments, size_t... I> static void call(void (*kernel)(Arguments...), void** values, std::index_sequence<I...>) {
  kernel(*(Arguments*)values[I]...);
}

// Returns 1 if the threads deadlock.
template <class... Arguments> static int run_grid(void (*kernel)(Arguments...), int blocks, int count, void** values) {
  constexpr int STACK_BYTES = 1 << 16;
  static std::function<void()> body;
  body = [&] { call(kernel, values, std::index_sequence_for<Arguments...>()), threads[current].done = progressed = true; };
  std::vector<char> stacks(size_t(count) * STACK_BYTES);
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
    memset(shared_memory, 255, sizeof shared_memory);
    memset(block_meetings, 0, sizeof block_meetings), memset(warp_meetings, 0, sizeof warp_meetings);
    threads = std::vector<Thread>(count);
    for (int i = 0; i < count; i++) {
      ucontext_t& context = threads[i].context;
      getcontext(&context);
      context.uc_stack.ss_sp = &stacks[size_t(i) * STACK_BYTES], context.uc_stack.ss_size = STACK_BYTES, context.uc_link = &scheduler;
      makecontext(&context, +[] { body(); }, 0);
    }
    while (!std::all_of(threads.begin(), threads.end(), [](const Thread& thread) { return thread.done; })) {
      progressed = false;
      for (current = 0; current < count; current++)
        if (!threads[current].done) swapcontext(&scheduler, &threads[current].context);
      if (!progressed) return 1;
    }
  }
  return 0;
}
