// How a warp of warp.cu scores a tile: with its queries in registers, as 16-bit floats.

// The queries' dims that meet a warp's share of one side, held as the second operand of every step and plane.
template <int DIM> struct Query {
  using S = Side<DIM>;
  static constexpr int P = PLANES;
  unsigned parts[COLUMN_TILES][S::STEPS][P][2];
  ByColumn sums;

  __device__ __forceinline__ void load(int c, const unsigned short* query, int lane) {
    struct alignas(4 * P) TwoWords { unsigned short dims[2][P]; };
#pragma unroll
    for (int unit = 0; unit < 2 * S::STEPS; unit++) {
      const TwoWords words = unit < S::UNITS ? *(const TwoWords*)(query + (unit * 8 + lane % 4 * 2) * P) : TwoWords{};
#pragma unroll
      for (int p = 0; p < P; p++) parts[c][unit / 2][p][unit % 2] = words.dims[0][p] | words.dims[1][p] << 16;
    }
  }

  __device__ __forceinline__ void sum_dims(int c, float score_scale) {
    ResultTile totals[2] = {};
#pragma unroll
    for (int i = 0; INTEGER && i < S::STEPS * P; i++)
      mma<false>(totals[i % 2], {ONES, ONES, ONES, ONES}, parts[c][i / P][i % P]);
    sums[2 * c] = (totals[0][0] + totals[1][0]) * score_scale;
    sums[2 * c + 1] = (totals[0][1] + totals[1][1]) * score_scale;
  }

  __device__ __forceinline__ void score(Result& scores, const S& side, const char* tile, const unsigned* scale_bits,
                                        float score_scale, int lane) const {
    Result dots[2] = {};  // two chains, whose products overlap. The odd planes' are in the second
#pragma unroll
    for (int step = 0; step < S::STEPS; step++) {
      unsigned words[4];
      load_matrices<false>(words, side.fragment(tile, step, lane));
#pragma unroll
      for (int p = 0; p < P; p++) {
        Operand plane;
        scored_operand(plane, words, p);
#pragma unroll
        for (int c = 0; c < COLUMN_TILES; c++) mma<BFLOAT>(tile_of(dots[(step * P + p) % 2], c), plane, parts[c][step][p]);
      }
    }
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++) dots[0][i] += dots[1][i] * (plane_unit(1) / plane_unit(0));
    add_scores(scores, dots[0], sums, scale_bits, score_scale, lane);
  }
};

struct Queries {
  Query<KEY_DIM> of_keys;
  Query<VALUE_DIM> of_values;

  // Each warp loads its own, so the block has nothing to do or to hold.
  struct Memory {};
  template <class Copy> DEVICE void prepare(const Job&, Memory&, int, int, Copy copy_first_tile) { copy_first_tile(); }

  __device__ __forceinline__ Queries(const Job& job, const Memory&, int member, int lane) {
#pragma unroll
    for (int c = 0; c < COLUMN_TILES; c++) {
      const unsigned short* query = job.query(8 * c + lane / 4);
      of_keys.load(c, query + member * Keys::DIMS, lane);
      if (COMPACT) of_values.load(c, query + KEY_DIM + member * Values::DIMS, lane);
    }
#pragma unroll
    for (int c = 0; c < COLUMN_TILES; c++) {
      of_keys.sum_dims(c, job.score_scale);
      if (COMPACT) of_values.sum_dims(c, job.score_scale);
    }
  }

  __device__ __forceinline__ void score(Result& scores, const Tiles& tiles, const Stage& stage) const {
    of_keys.score(scores, tiles.keys, stage.keys, stage.scales[0], tiles.job.score_scale, tiles.lane);
    if (COMPACT) of_values.score(scores, tiles.values, stage.values, stage.scales[1], tiles.job.score_scale, tiles.lane);
  }
};
