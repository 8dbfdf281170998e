// What the CUDA flash kernels share: their jobs, and the online softmax in a thread's registers.
//
// A tile is 64 tokens, and a *panel* is 64 dims of a tile's keys or values: see scratch.py. For each tile,
//
//     scores [queries x 64 tokens]  = sum over the panels of  Q [queries x 64 dims] * K^T [64 dims x 64 tokens]
//     sums   [queries x 64 dims]   += for each panel,  weights [queries x 64 tokens] * V [64 tokens x 64 dims]
//
// Q and K are float16 unless BFLOAT, and the weights and V unless BFLOAT_VALUES.
// A head whose sums overflow the registers is done in PARTS, each of which scores all of K.

constexpr int TILE = 64, PANEL_BYTES = TILE * 128, PANEL_UNITS = PANEL_BYTES / 16;
constexpr int PANELS = (DIM + 63) / 64, VALUE_PANELS = PANELS / PARTS;
constexpr int TILE_BYTES = 2 * PANELS * PANEL_BYTES;
constexpr float NO_PEAK = -1e30f;  // of a query that has seen no token yet
constexpr float MOST_WEIGHT = 4096;  // of a thread's 16 tokens together, and so of each: far below float16's largest
constexpr unsigned MINUS_INFINITY = 0xff800000;

static_assert(DIM % 16 == 0, "a product takes 16 dims at a time");
static_assert(PANELS % PARTS == 0, "the parts are equally wide");
static_assert(VALUE_PANELS <= 4, "a part's sums fit in the registers");
static_assert(Q_HEADS % GROUP == 0, "every KV head serves as many query heads");

// See `Pass` in passes.py.
struct alignas(16) Item { int first_row, first_query, length, first_token, first_tile, end_tile, resumes, suspends; };
static_assert(sizeof(Item) == 8 * sizeof(int), "an item is a row of `Pass.items`");

// A work item, for one KV head and one part of V's dims.
struct Job : Item {
  int head, part;

  __device__ __forceinline__ Job(const Item* items, int index, int heads)
      : Item(items[index / PARTS / heads]), head(index / PARTS % heads), part(index % PARTS) {}

  __device__ __forceinline__ int token(int query) const { return min(int(unsigned(first_query + query) / GROUP), length - 1); }
  __device__ __forceinline__ int member(int query) const { return unsigned(first_query + query) % GROUP; }
  __device__ __forceinline__ bool has(int query) const { return first_query + query < length * GROUP; }
  __device__ __forceinline__ int row(int query) const { return first_row + token(query); }

  // Where a query's head starts in `queries` and in `out`.
  __device__ __forceinline__ long long offset(int query) const {
    return ((long long)row(query) * Q_HEADS + head * GROUP + member(query)) * DIM;
  }

  // Where this thread's registers wait between two pieces of a context: the softmax's at 0, and then the sums'.
  __device__ __forceinline__ float4& carried(float4* carry, int index) const {
    constexpr int THREADS = 2 * QUERIES, COUNT = 1 + VALUE_PANELS * 8;
    return (carry + (first_query / QUERIES * PARTS + part) * COUNT * THREADS + threadIdx.x % THREADS)[index * THREADS];
  }
};

DEVICE float over_quad(float x, bool sum) {
  for (int distance = 1; distance < 4; distance *= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, x, distance);
    x = sum ? x + other : fmaxf(x, other);
  }
  return x;
}

// A warp holds 16 queries, and each thread parts of two: this one, and the one 8 further on.
//
// Its results are 16 x 64, as eight of `mma`'s side by side. Element i is query `i / 2 % 2`, and the column
// `i / 4 * 8 + i % 2` from this thread's first.
DEVICE int query() { return threadIdx.x / 32 % (QUERIES / 16) * 16 + threadIdx.x % 32 / 4; }

struct Softmax {
  float scores[32];
  unsigned weights[TILE / 16][4];
  float peaks[2], totals[2];
  int ahead[2];  // see `Chunk.lookahead`

  // `lookahead` starts at the job's first token.
  __device__ __forceinline__ void begin(const Job& job, const int* lookahead, float4* carry) {
    const float4 state = job.resumes ? job.carried(carry, 0) : float4{NO_PEAK, NO_PEAK, 0, 0};
    peaks[0] = state.x, peaks[1] = state.y, totals[0] = state.z, totals[1] = state.w;
#pragma unroll
    for (int q = 0; q < 2; q++) ahead[q] = WINDOW ? lookahead[job.token(query() + 8 * q) - job.token(0)] : 0;
  }

  __device__ __forceinline__ void suspend(const Job& job, float4* carry) const {
    job.carried(carry, 0) = {peaks[0], peaks[1], totals[0], totals[1]};
  }

  // Hides the tokens that lie after a query, or behind its window. Most tiles have none.
  __device__ __forceinline__ void mask(const Job& job, int tile) {
    const int first = tile * TILE - job.first_token;
    const bool meets_diagonal = first + TILE - 1 > job.token(0);
    if (meets_diagonal || (WINDOW && job.token(QUERIES - 1) - first >= WINDOW)) {
      const int column = first + threadIdx.x % 4 * 2;
      const int ages[2] = {job.token(query()) + ahead[0] - column, job.token(query() + 8) + ahead[1] - column};
#pragma unroll
      for (int i = 0; i < 32; i++) {
        const unsigned age = ages[i / 2 % 2] - (i / 4 * 8 + i % 2);  // a later token's wraps around
        if (age >= (WINDOW ? WINDOW + ahead[i / 2 % 2] : 1u << 31)) scores[i] = __int_as_float(MINUS_INFINITY);
      }
    }
  }

  template <class Decay> __device__ __forceinline__ void raise_peaks(float score_scale, Decay decay) {
    float tops[2] = {scores[0], scores[2]};
#pragma unroll
    for (int i = 0; i < 32; i++) tops[i / 2 % 2] = fmaxf(tops[i / 2 % 2], scores[i]);
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const float peak = fmaxf(over_quad(tops[q], false) * score_scale, peaks[q]);
      const float factor = fast_exp2(peaks[q] - peak);
      peaks[q] = peak;
      totals[q] *= factor;
      decay(q, factor);
    }
  }

  // Returns the sum of this thread's weights, for either query.
  __device__ __forceinline__ float2 weigh(float score_scale) {
    float added[2];
#pragma unroll
    for (int pair = 0; pair < 16; pair++) {
      const float low = fast_exp2(scores[2 * pair] * score_scale - peaks[pair % 2]);
      const float high = fast_exp2(scores[2 * pair + 1] * score_scale - peaks[pair % 2]);
      added[pair % 2] = pair < 2 ? low + high : added[pair % 2] + (low + high);
      weights[pair / 4][pair % 4] = pack<BFLOAT_VALUES>(low, high);
    }
    return {added[0], added[1]};
  }

  // Turns `scores` into `weights`. Where a query's peak rises, it calls `decay(q, factor)`, at most once.
  //
  // A peak may lag behind the scores as long as no weight overflows, so most tiles need no maximum. If the weights'
  // sums come out too large, the peaks are raised and the tile is weighed again. That branch also keeps the compiler
  // from putting off the exponentials into a warpgroup's turn in hopper.cu.
  template <class Decay>
  __device__ __forceinline__ void exponentiate(const Job& job, int tile, float score_scale, Decay decay) {
    mask(job, tile);
    float2 added;
#pragma unroll 1
    for (bool raise = __any_sync(ALL_LANES, fminf(peaks[0], peaks[1]) == NO_PEAK);; raise = true) {
      if (raise) raise_peaks(score_scale, decay);
      added = weigh(score_scale);
      if (raise || !__any_sync(ALL_LANES, fmaxf(added.x, added.y) > MOST_WEIGHT)) break;
    }
    totals[0] += added.x, totals[1] += added.y;
  }

  __device__ __forceinline__ float share(int q) const { return 1 / over_quad(totals[q], true); }
};

// The weighted sums of one part of V's dims.
struct Sums {
  float sums[VALUE_PANELS][32];

  __device__ __forceinline__ void begin(const Job& job, float4* carry) {
#pragma unroll
    for (int i = 0; i < VALUE_PANELS * 32; i++) sums[i / 32][i % 32] = 0;
    if (!job.resumes) return;
#pragma unroll
    for (int i = 0; i < VALUE_PANELS * 8; i++) {
      const float4 x = job.carried(carry, 1 + i);
      float* four = &sums[i / 8][i % 8 * 4];
      four[0] = x.x, four[1] = x.y, four[2] = x.z, four[3] = x.w;
    }
  }

  __device__ __forceinline__ void suspend(const Job& job, float4* carry) const {
#pragma unroll
    for (int i = 0; i < VALUE_PANELS * 8; i++) {
      const float* four = &sums[i / 8][i % 8 * 4];
      job.carried(carry, 1 + i) = {four[0], four[1], four[2], four[3]};
    }
  }

  __device__ __forceinline__ void decay(int q, float factor) {
#pragma unroll
    for (int i = 0; i < VALUE_PANELS * 16; i++) sums[i / 16][i % 16 / 2 * 4 + q * 2 + i % 2] *= factor;
  }

  __device__ __forceinline__ void write(const Job& job, unsigned short* out, const float (&shares)[2]) const {
#pragma unroll
    for (int q = 0; q < 2; q++) {
      const int first_dim = job.part * VALUE_PANELS * 64 + threadIdx.x % 4 * 8;
      unsigned short* target = out + job.offset(query() + 8 * q) + first_dim;
      const bool real = job.has(query() + 8 * q);
#pragma unroll
      for (int run = 0; run < VALUE_PANELS * 2; run++) {
        unsigned words[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float* pair = &sums[run / 2][run % 2 * 16 + i * 4 + q * 2];
          words[i] = pack<BFLOAT_OUT>(pair[0] * shares[q], pair[1] * shares[q]);
        }
        transpose_quad(words);
        if (real && first_dim + run * 32 < DIM) *(uint4*)(target + run * 32) = {words[0], words[1], words[2], words[3]};
      }
    }
  }

  // Lane i of four ends up with everyone's word i, and so with 16 bytes in a row.
  __device__ __forceinline__ void transpose_quad(unsigned (&words)[4]) const {
#pragma unroll
    for (int swap = 0; swap < 4; swap++) {
      const int bit = 1 + swap / 2, low = swap % 2 * (3 - bit);
      const bool upper = threadIdx.x & bit;
      const unsigned received = __shfl_xor_sync(ALL_LANES, upper ? words[low] : words[low + bit], bit);
      words[low] = upper ? received : words[low];
      words[low + bit] = upper ? words[low + bit] : received;
    }
  }
};

// Both in the same registers.
struct Flash : Softmax, Sums {
  __device__ __forceinline__ void begin(const Job& job, const int* lookahead, float4* carry) {
    Softmax::begin(job, lookahead, carry);
    Sums::begin(job, carry);
  }

  __device__ __forceinline__ void exponentiate(const Job& job, int tile, float score_scale) {
    const bool has_sums = tile > job.first_tile || job.resumes;
    Softmax::exponentiate(job, tile, score_scale, [&](int q, float factor) { if (has_sums) decay(q, factor); });
  }

  __device__ __forceinline__ void suspend(const Job& job, float4* carry) const {
    Softmax::suspend(job, carry);
    Sums::suspend(job, carry);
  }
};
