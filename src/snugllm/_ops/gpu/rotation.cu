// `rotation_sign` of a dim (see cache_formats.py), times the factor that keeps lengths unchanged.
DEVICE float rotation_factor(unsigned dim, int block) {
  const unsigned mixed = (dim + 1) * 0x1E3779B1;
  return ((mixed ^ mixed >> 15) * 0x2C1B3C6D >> 31 ? -1 : 1) / sqrtf(block);
}
