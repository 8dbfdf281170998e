// Merges what a run's splits found for one head of one row, and turns it into the model's basis: `_merge_splits` in
// kv_splits.py, with fewer waits. It lies between two kernels that wait for it, so only its latency counts.
//
// A *team* of threads takes every TEAMS-th split, and each of its threads four dims. The first team finishes.

constexpr int TEAM_WARPS = (DIM + 127) / 128, TEAM_THREADS = 32 * TEAM_WARPS;
constexpr int ROTATION_BLOCK = DIM & -DIM;  // see `rotation_block` in cache_formats.py

struct alignas(16) Dims { float x[4]; };
struct alignas(8) Output { unsigned pairs[2]; };

// A softmax over some of the splits.
struct Merged {
  Dims sums = {};
  float peak = -1e30f, total = 0;

  __device__ __forceinline__ void raise(float top) {
    const float decay = fast_exp2(peak - top);
    peak = top, total *= decay;
    for (float& sum : sums.x) sum *= decay;
  }

  template <class Four>
  __device__ __forceinline__ void add(const Four& other_sums, float other_total, float weight) {
    total += weight * other_total;
    for (int i = 0; i < 4; i++) sums.x[i] += weight * other_sums[i];
  }
};

struct Memory {
  Merged teams[TEAMS][TEAM_THREADS];
  Dims rotated[TEAM_THREADS];
  float dots[TEAM_WARPS];
};
static_assert(sizeof(Memory) <= SHARED_BYTES, "cuda_merge.py reserves too little shared memory");

DEVICE void reflect(Dims& dims, const Dims& householder, Memory& memory, int thread) {
  float dot = 0;
  for (int i = 0; i < 4; i++) dot += dims.x[i] * householder.x[i];
  for (int distance = 1; distance < 32; distance *= 2) dot += __shfl_xor_sync(ALL_LANES, dot, distance);
  if (TEAM_WARPS > 1) {
    memory.dots[thread / 32] = dot;
    sync_threads(1, TEAM_THREADS);
    dot = 0;
    for (float part : memory.dots) dot += part;
  }
  for (int i = 0; i < 4; i++) dims.x[i] -= dot * householder.x[i];
}

// The Hadamard matrix's butterflies: within a thread, between lanes, and between warps.
DEVICE void rotate(Dims& dims, Memory& memory, int thread) {
  const float a = dims.x[0], b = dims.x[1], c = dims.x[2], d = dims.x[3];
  dims = {(a + b) + (c + d), (a - b) + (c - d), (a + b) - (c + d), (a - b) - (c - d)};
#pragma unroll
  for (int distance = 1; distance < 32 && 4 * distance < ROTATION_BLOCK; distance *= 2)
    for (float& x : dims.x) x = __shfl_xor_sync(ALL_LANES, x, distance) + (thread & distance ? -1 : 1) * x;
  if (ROTATION_BLOCK <= 128) return;
  memory.rotated[thread] = dims;
  sync_threads(1, TEAM_THREADS);
  dims = {};
#pragma unroll
  for (int warp = 0; warp < TEAM_WARPS; warp++) {
    const Dims other = memory.rotated[warp * 32 + thread % 32];
    for (int i = 0; i < 4; i++) dims.x[i] += (__popc(warp & thread / 32) % 2 ? -1 : 1) * other.x[i];
  }
}

DEVICE float saturated(float x) { return BFLOAT || !(fabsf(x) > 65504) ? x : copysignf(65504, x); }

KERNEL(TEAMS * TEAM_THREADS, 2)
merge_splits(Plan plan, int entries, int query_len, const Means<4>* means, const float* log_sums, const Dims* bases,
             Output* out) {
  Memory& memory = *(Memory*)shared_memory;
  const int team = __shfl_sync(ALL_LANES, threadIdx.x / TEAM_THREADS, 0);  // tells the compiler that all lanes agree
  const int thread = threadIdx.x % TEAM_THREADS, lane = thread % 32;
  const bool live = thread < DIM / 4;
  const unsigned row = blockIdx.x / HEADS, head = blockIdx.x % HEADS, run = row / query_len;
  const auto [first, count] = entries_of(plan, run, entries, query_len);
  Dims channel_scales = {1, 1, 1, 1}, householder = {};
  if (bases && live && team == 0) {
    const Dims* basis = bases + head / GROUP * (2 * DIM / 4) + thread;
    channel_scales = basis[0], householder = basis[DIM / 4];
  }
  for (int i = 0; ROTATED && i < 4; i++) channel_scales.x[i] *= rotation_factor(4 * thread + i, ROTATION_BLOCK);
  const size_t entry = ((first + team) * query_len + row % query_len) * HEADS + head;
  const unsigned stride = TEAMS * query_len * HEADS;  // in entries, between a team's splits
  const Means<4>* next_means = means + entry * (DIM / 4) + min(thread, DIM / 4 - 1);
  const float* next_log = log_sums + entry + lane * stride;
  await_inputs();

  Merged merged;
#pragma unroll 1
  for (int left = (count - team + TEAMS - 1) / TEAMS; left > 0; left -= BATCH, next_log += BATCH * stride) {
    // Lane i weighs the batch's split i.
    const float log = lane < min(left, BATCH) ? *next_log : -3e38f;
    Means<4> found[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++, next_means += stride * (DIM / 4))
      if (i < left) found[i] = *next_means;
    float top = fmaxf(log, merged.peak);
    for (int distance = 1; distance < 32; distance *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, distance));
    merged.raise(top);
    const float weight = fast_exp2(log - top);
#pragma unroll
    for (int i = 0; i < BATCH; i++) merged.add(found[i], 1, __shfl_sync(ALL_LANES, weight, i));
  }
  if (TEAMS > 1) {
    memory.teams[team][thread] = merged;
    __syncthreads();
    if (team > 0) return;
    float top = merged.peak;
#pragma unroll
    for (int other = 1; other < TEAMS; other++) top = fmaxf(top, memory.teams[other][thread].peak);
    merged.raise(top);
#pragma unroll
    for (int other = 1; other < TEAMS; other++) {
      const Merged theirs = memory.teams[other][thread];
      merged.add(theirs.sums.x, theirs.total, fast_exp2(theirs.peak - top));
    }
  }

  Dims dims = merged.sums;
  reflect(dims, householder, memory, thread);
  if (ROTATED) rotate(dims, memory, thread);
  for (int i = 0; i < 4; i++) dims.x[i] = saturated(dims.x[i] * __fdividef(channel_scales.x[i], merged.total));
  if (live) out[blockIdx.x * (DIM / 4) + thread] = {pack<BFLOAT>(dims.x[0], dims.x[1]), pack<BFLOAT>(dims.x[2], dims.x[3])};
}
