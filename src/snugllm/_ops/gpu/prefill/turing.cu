// Flash attention over the scratch memory on Turing, whose tensor cores Triton does not use.
//
// With 64 KiB of shared memory, a block holds only the panel it works on and the next. Queries come from the
// caches again for every tile. It follows softmax.cu, and cuda_prefill.py supplies the constants in capitals.

constexpr int THREADS = QUERIES * 2;

static_assert(QUERIES % 16 == 0, "each warp takes 16 queries");
static_assert(PANEL_UNITS % THREADS == 0, "all threads copy as much of a panel");
static_assert(2 * PANEL_BYTES <= SHARED_BYTES, "cuda_prefill.py reserves too little shared memory");

// Brings a job's panels in, one ahead of the arithmetic: Turing can only copy through registers.
struct Panels {
  uint4 next[PANEL_UNITS / THREADS];
  int parity = 0;

  __device__ __forceinline__ void request(const char* panel) {
#pragma unroll
    for (int i = 0; i < PANEL_UNITS / THREADS; i++) next[i] = ((const uint4*)panel)[i * THREADS + threadIdx.x];
  }

  __device__ __forceinline__ const char* receive() {
    char* panel = shared_memory + (parity ^= 1) * PANEL_BYTES;
#pragma unroll
    for (int i = 0; i < PANEL_UNITS / THREADS; i++) ((uint4*)panel)[i * THREADS + threadIdx.x] = next[i];
    __syncthreads();
    return panel;
  }
};

using Quarter = float[4];

// A lane takes 16 bytes of both sides at a time: a sum does not care which dims meet in which product.
DEVICE void add_scores(Flash& flash, const unsigned short* const (&queries)[2], const char* keys, int first_dim) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int unit = lane % 4 * 2 + half;
    const bool real = first_dim + unit * 8 < DIM;
    const uint4 upper = real ? *(const uint4*)(queries[0] + first_dim + unit * 8) : uint4{};
    const uint4 lower = real ? *(const uint4*)(queries[1] + first_dim + unit * 8) : uint4{};
#pragma unroll
    for (int run = 0; run < 8; run++) {
      const uint4 key = real ? *(const uint4*)(keys + (run * 8 + lane / 4) * 128 + (unit ^ lane / 4) * 16) : uint4{};
      Quarter& scores = *(Quarter*)&flash.scores[run * 4];
      mma<BFLOAT>(scores, {upper.x, lower.x, upper.y, lower.y}, {key.x, key.y});
      mma<BFLOAT>(scores, {upper.z, lower.z, upper.w, lower.w}, {key.z, key.w});
    }
  }
}

DEVICE void add_sums(Flash& flash, const char* values, int panel) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 16; i++) {
    const int step = i / 4, run = i % 4 * 2;
    unsigned value[4];
    load_matrices<true>(value, values + (step * 16 + lane % 16) * 128 + (run + lane / 16 ^ lane % 8) * 16);
    mma<BFLOAT_VALUES>(*(Quarter*)&flash.sums[panel][run * 4], flash.weights[step], {value[0], value[1]});
    mma<BFLOAT_VALUES>(*(Quarter*)&flash.sums[panel][run * 4 + 4], flash.weights[step], {value[2], value[3]});
  }
}

KERNEL(THREADS, 2)
attend_items(const unsigned short* queries, const char* scratch, const Item* items, const int* lookahead,
             unsigned short* out, float4* carry, int first_head, int heads, int tile_count, int jobs, float score_scale) {
  await_inputs();
  const Job job(items, blockIdx.x, heads);
  Flash flash;
  flash.begin(job, lookahead + job.row(0), carry);
  queries += first_head * GROUP * DIM;
  const unsigned short* const own[2] = {queries + job.offset(query()), queries + job.offset(query() + 8)};
  const char* keys = scratch + ((long long)job.head * tile_count + job.first_tile) * TILE_BYTES;
  Panels panels;
  panels.request(keys);
  for (int tile = job.first_tile; tile < job.end_tile; tile++, keys += TILE_BYTES) {
    const char* values = keys + (PANELS + job.part * VALUE_PANELS) * PANEL_BYTES;
#pragma unroll
    for (int i = 0; i < 32; i++) flash.scores[i] = 0;
#pragma unroll 1
    for (int panel = 0; panel < PANELS; panel++) {
      const char* current = panels.receive();
      panels.request(panel + 1 < PANELS ? keys + (panel + 1) * PANEL_BYTES : values);
      add_scores(flash, own, current, panel * 64);
    }
    flash.exponentiate(job, tile, score_scale);
#pragma unroll
    for (int panel = 0; panel < VALUE_PANELS; panel++) {
      const char* current = panels.receive();
      if (panel + 1 < VALUE_PANELS) panels.request(values + (panel + 1) * PANEL_BYTES);
      else if (tile + 1 < job.end_tile) panels.request(keys + TILE_BYTES);
      add_sums(flash, current, panel);
    }
  }
  if (job.suspends) flash.suspend(job, carry);
  else flash.write(job, out + first_head * GROUP * DIM, {flash.share(0), flash.share(1)});
}
