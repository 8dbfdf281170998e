// Brings a job's queries into shared memory for hopper.cu, in panels that are swizzled as the keys' are.
//
// RAW queries get their norm and rope on the way, as they would in heads.py. Their rope turns every dim with the one
// half a head further on. So a thread takes eight dims of each half, and a *team* of LANES threads takes a head.

constexpr int HALF = DIM / 2, LANES = HALF > 128 ? 32 : HALF > 64 ? 16 : HALF > 32 ? 8 : 4, TEAMS = 32 / LANES;
constexpr int SHARING = GROUP % 2 ? 1 : 2;  // so many neighbouring queries are surely of one token

static_assert(HALF <= 8 * LANES, "a team holds a whole head");

using QueryPanels = char[QUERIES / 64][PANELS][PANEL_BYTES];

DEVICE unsigned offset_in_panels(unsigned query, unsigned dim) {
  return (query / 64 * PANELS + dim / 64) * PANEL_BYTES + query % 64 * 128 + (dim * 2 ^ query * 16) % 128;
}

struct alignas(16) Floats { float at[8]; };

// Eight 16-bit floats.
struct alignas(16) Halves {
  unsigned pairs[4];

  __device__ __forceinline__ float operator[](int i) const {
    return BFLOAT_OUT && i % 2 ? __uint_as_float(pairs[i / 2] & 0xffff0000) : widen<BFLOAT_OUT>(pairs[i / 2] >> i % 2 * 16);
  }
};

// What one thread holds of its team's queries.
template <int ROWS> struct Rows {
  Halves dims[ROWS][2];
  Floats angles[ROWS / SHARING][2];  // cos and sin

  // A thread that is not `real` has no dims of its own, and only keeps its team company.
  __device__ __forceinline__ void finish(const Halves (&weights)[2], float eps, bool real) {
    float turned[ROWS][2][8], squares[ROWS] = {};
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
      for (int row = 0; row < ROWS; row++) {
        const float cos = angles[row / SHARING][0].at[i], sin = angles[row / SHARING][1].at[i];
        float x = dims[row][0][i], y = dims[row][1][i];
        squares[row] = fmaf(x, x, fmaf(y, y, squares[row]));
        if (NORM) x *= weights[0][i], y *= weights[1][i];
        turned[row][0][i] = x * cos - y * sin;
        turned[row][1][i] = x * sin + y * cos;
      }
    }
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      float sum = real ? squares[row] : 0;
#pragma unroll
      for (int distance = 1; NORM && distance < LANES; distance *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
      const float factor = NORM ? fast_rsqrt(sum * (1.0f / DIM) + eps) : 1;
#pragma unroll
      for (int i = 0; i < 8; i++) {
        const float* pair = &turned[row][i / 4][i % 4 * 2];
        dims[row][i / 4].pairs[i % 4] = pack_finite<BFLOAT>(pair[0] * factor, pair[1] * factor);
      }
    }
  }

  __device__ __forceinline__ void store(QueryPanels& panels, int query, int dim) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const unsigned first = offset_in_panels(query, dim + half * HALF);
#pragma unroll
      for (int i = 0; i < ROWS; i++) *(Halves*)((char*)panels + (first ^ i * 16) + i * 128) = dims[i][half];
    }
  }
};

struct QuerySource {
  const unsigned short *queries, *norm;
  const float* rope;
  int row_stride;
  float eps;

  __device__ __forceinline__ const unsigned short* heads(const Job& job, unsigned row) const {
    return queries + job.head * GROUP * DIM + (unsigned long long)row * unsigned(row_stride);
  }

  __device__ __forceinline__ void prefetch_row(const Job& job, int row) const {
    prefetch(heads(job, row), GROUP * DIM * 2);
    if (RAW) prefetch(rope + row * DIM, DIM * 4);
  }

  template <int ROWS> __device__ __forceinline__ void load(Rows<ROWS>& rows, const Job& job, int query, int dim) const {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const unsigned leader = query + i - i % SHARING, row = job.row(leader);
      const unsigned short* head = heads(job, row) + (dim + (GROUP > SHARING ? job.member(leader) * DIM : 0));
#pragma unroll
      for (int half = 0; half < 2; half++) {
        rows.dims[i][half] = *(const Halves*)(head + i % SHARING * DIM + half * HALF);
        if (RAW) rows.angles[i / SHARING][half] = *(const Floats*)(rope + (row * DIM + dim) + half * HALF);
      }
    }
  }

  // A warp takes ROWS queries for each team, from `first` on and again every `stride`.
  template <int ROWS>
  __device__ __forceinline__ void stage(QueryPanels& panels, const Job& job, int first, int end, int stride) const {
    static_assert(8 % ROWS == 0 && ROWS % SHARING == 0, "a team's rows lie within one turn of the swizzle");
    const int lane = threadIdx.x % 32, own = lane / LANES * ROWS;
    const bool real = HALF == 8 * LANES || lane % LANES * 8 < HALF;
    const int dim = real ? lane % LANES * 8 : 0;
    Halves weights[2] = {};
    if (NORM) weights[0] = *(const Halves*)(norm + dim), weights[1] = *(const Halves*)(norm + dim + HALF);
    constexpr bool AHEAD = ROWS > SHARING;  // whoever has the registers for two tokens also has them for the next two
    Rows<ROWS> rows, next;
    if (AHEAD) load(next, job, first + own, dim);
#pragma unroll 1
    for (int query = first; query < end; query += stride) {
      if (AHEAD) rows = next;
      else load(rows, job, query + own, dim);
      if (AHEAD && query + stride < end) load(next, job, query + stride + own, dim);
      __syncwarp();  // or the compiler puts off some of the loads, and waits for them one by one
      if (RAW) rows.finish(weights, eps, real);
      if (real) rows.store(panels, query + own, dim);
    }
    publish_writes();
  }
};
