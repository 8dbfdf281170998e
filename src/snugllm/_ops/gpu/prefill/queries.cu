// Brings a job's queries into shared memory for hopper.cu, in panels that are swizzled as the keys' are.
//
// RAW queries get their norm and rope on the way, as they would in heads.py. Their rope turns every dim with the one
// half a head further on. So a thread takes four dims of each half, and a *team* of LANES threads takes a head.

constexpr int HALF = DIM / 2, LANES = HALF > 64 ? 32 : HALF > 32 ? 16 : 8, TEAMS = 32 / LANES;
constexpr int SHARING = GROUP % 2 ? 1 : 2;  // so many neighbouring queries are surely of one token

static_assert(!RAW || HALF <= 4 * LANES, "a team holds all that the norm sums");

using QueryPanels = char[QUERIES / 64][PANELS][PANEL_BYTES];

DEVICE unsigned offset_in_panels(unsigned query, unsigned dim) {
  return (query / 64 * PANELS + dim / 64) * PANEL_BYTES + query % 64 * 128 + (dim * 2 ^ query * 16) % 128;
}

DEVICE float element(const float4& x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

DEVICE float element(const uint2& x, int i) {
  const unsigned pair = i < 2 ? x.x : x.y;
  return BFLOAT_OUT && i % 2 ? __uint_as_float(pair & 0xffff0000) : widen<BFLOAT_OUT>(pair >> i % 2 * 16);
}

// What one thread holds of its team's queries.
template <int ROWS> struct Rows {
  uint2 halves[ROWS][2];
  float4 angles[ROWS / SHARING][2];  // cos and sin

  // A thread that is not `real` has no dims of its own, and only keeps its team company.
  __device__ __forceinline__ void finish(const uint2 (&weights)[2], float eps, bool real) {
    float turned[ROWS][2][4], squares[ROWS] = {};
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const float cos = element(angles[row / SHARING][0], i), sin = element(angles[row / SHARING][1], i);
        float x = element(halves[row][0], i), y = element(halves[row][1], i);
        if (real) squares[row] = fmaf(x, x, fmaf(y, y, squares[row]));
        if (NORM) x *= element(weights[0], i), y *= element(weights[1], i);
        turned[row][0][i] = x * cos - y * sin;
        turned[row][1][i] = x * sin + y * cos;
      }
    }
#pragma unroll
    for (int distance = 1; NORM && distance < LANES; distance *= 2) {
#pragma unroll
      for (int row = 0; row < ROWS; row++) squares[row] += __shfl_xor_sync(ALL_LANES, squares[row], distance);
    }
#pragma unroll
    for (int i = 0; i < 2 * ROWS; i++) {
      const float factor = NORM ? fast_rsqrt(squares[i / 2] * (1.0f / DIM) + eps) : 1, *x = turned[i / 2][i % 2];
      halves[i / 2][i % 2] = {pack_finite<BFLOAT>(x[0] * factor, x[1] * factor), pack_finite<BFLOAT>(x[2] * factor, x[3] * factor)};
    }
  }

  __device__ __forceinline__ void store(QueryPanels& panels, int query, int dim) const {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const unsigned first = offset_in_panels(query, dim + half * HALF);
#pragma unroll
      for (int i = 0; i < ROWS; i++) *(uint2*)((char*)panels + (first ^ i * 16) + i * 128) = halves[i][half];
    }
  }
};

struct QuerySource {
  const unsigned short *queries, *norm;
  const float* rope;
  int row_stride;
  float eps;

  __device__ __forceinline__ const unsigned short* heads(const Job& job, int row) const {
    return queries + (long long)row * row_stride + job.head * GROUP * DIM;
  }

  __device__ __forceinline__ void prefetch_row(const Job& job, int row) const {
    prefetch(heads(job, row), GROUP * DIM * 2);
    if (RAW) prefetch(rope + row * DIM, DIM * 4);
  }

  template <int ROWS> __device__ __forceinline__ void load(Rows<ROWS>& rows, const Job& job, int query, int dim) const {
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
      const int leader = query + i - i % SHARING, row = job.row(leader);
      const unsigned short* head = heads(job, row) + dim + job.member(leader) * DIM + i % SHARING * DIM;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        rows.halves[i][half] = *(const uint2*)(head + half * HALF);
        if (RAW) rows.angles[i / SHARING][half] = *(const float4*)(rope + (row * DIM + dim) + half * HALF);
      }
    }
  }

  // A warp takes ROWS queries for each team, from `first` on and again every `stride`.
  template <int ROWS>
  __device__ __forceinline__ void stage(QueryPanels& panels, const Job& job, int first, int end, int stride) const {
    static_assert(8 % ROWS == 0 && ROWS % SHARING == 0, "a team's rows lie within one turn of the swizzle");
    constexpr bool AHEAD = ROWS == 8;  // whoever has the registers for so many also has them for the next
    const int lane = threadIdx.x % 32, own = lane / LANES * ROWS;
#pragma unroll 1
    for (int first_dim = 0; first_dim < HALF; first_dim += 4 * LANES) {
      const bool real = HALF % (4 * LANES) == 0 || first_dim + lane % LANES * 4 < HALF;
      const int dim = real ? first_dim + lane % LANES * 4 : 0;
      uint2 weights[2] = {};
      if (NORM) weights[0] = *(const uint2*)(norm + dim), weights[1] = *(const uint2*)(norm + dim + HALF);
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
    }
    publish_writes();
  }
};
