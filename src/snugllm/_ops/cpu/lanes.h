// Vectors of floats in GCC's notation, which it maps to whatever the CPU has.

#pragma once
#include <math.h>
#include <stdint.h>

enum { LANES = 8 };
typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES)));  // a comparison gives all ones or all zeros
static const Integers LANE = {0, 1, 2, 3, 4, 5, 6, 7};

static inline float lane_sum(Lanes x) {
    return ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
}

static inline Lanes where(Integers condition, Lanes then, Lanes otherwise) {
    return (Lanes)(((Integers)then & condition) | ((Integers)otherwise & ~condition));
}

// 2 ** x for x <= 0. The whole part goes into the exponent's bits, and Taylor's series takes the rest.
static inline Lanes power_of_two(Lanes x) {
    const Integers negligible = x < -100;
    const Integers whole = __builtin_convertvector(x - 0.5f, Integers) & ~negligible;
    const Lanes rest = (x - __builtin_convertvector(whole, Lanes)) * (float)M_LN2;
    Lanes series = {0};
    for (int n = 8; n; n--) series = series * rest * (1.0f / n) + 1;
    return where(negligible, (Lanes){0}, series * (Lanes)((whole + 127) << 23));
}
