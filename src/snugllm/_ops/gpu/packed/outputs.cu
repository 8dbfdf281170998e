// What the product kernels do to a finished sum.

enum Activation { NO_ACTIVATION, GELU_TANH, SILU };

// As in activation.py.
DEVICE float activate(float x) {
  const float inner = ACTIVATION == GELU_TANH ? x * (1.5957691216057308f + 0.07135481627260025f * x * x) : x;
  return __fdividef(x, 1 + fast_exp2(-1.4426950408889634f * inner));
}

// Two outputs in the model's type. A float16 saturates, and NaN stays NaN.
DEVICE unsigned narrow(float low, float high) {
  const auto fitted = [](float x) { return !BFLOAT && fabsf(x) > 65504 ? copysignf(65504, x) : x; };
  return pack<BFLOAT>(fitted(low), fitted(high));
}

// Tells the compiler that all lanes agree on `x`, so that it and what follows from it stay in the warp's own registers.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// The sum of `x` over this lane and those before it.
DEVICE int running_sum(int x, int lane) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_sync(ALL_LANES, x, (lane - distance) & 31);
    if (lane >= distance) x += before;
  }
  return x;
}
