// The means that a split finds, as they lie in memory: see `Partials` in kv_splits.py.

template <int COUNT> struct alignas(COUNT * (HALF_MEANS ? 2 : 4)) Means {
  static constexpr int WORDS = HALF_MEANS ? COUNT / 2 : COUNT;
  unsigned words[WORDS];

  DEVICE Means of(const float (&x)[COUNT]) {
    Means means;
#pragma unroll
    for (int i = 0; i < WORDS; i++)
      means.words[i] = HALF_MEANS ? pack<false>(x[2 * i], x[2 * i + 1]) : __float_as_uint(x[i]);
    return means;
  }

  __device__ __forceinline__ float operator[](int i) const {
    return HALF_MEANS ? widen<false>(words[i / 2] >> i % 2 * 16) : __uint_as_float(words[i]);
  }
};
