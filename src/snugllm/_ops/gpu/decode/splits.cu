// The KV splits, and the means that each finds: see `KvSplits` and `Partials` in kv_splits.py.
// cuda_splits.py supplies the constants.

struct alignas(16) Split { int run, slot, start, end, position, unused[3]; };

// All that a plan points to is settled before the kernel in heads.py lets the next one start.
struct Plan {
  const Split* splits;
  const int* by_run;
  const int *lone_slot, *lone_position;  // if given, the others were never written
};

// Cuts the context of a batch's only run, as `_plan_splits` would.
struct LoneRun {
  int position, first, end;
  unsigned grains, count;

  __device__ __forceinline__ LoneRun(const Plan& plan, int query_len, unsigned entries)
      : position(__ldcg(plan.lone_position)),
        first(WINDOW ? max(position + 1 - WINDOW, 0) : 0),
        end(position + query_len),
        grains((end - 1) / GRAIN + 1 - first / GRAIN),
        count(min(entries, (grains + MIN_GRAINS - 1) / MIN_GRAINS)) {}

  __device__ __forceinline__ Split split(int slot, unsigned index) const {
    const int edge = max(min(EDGE_GRAINS, int(grains / count) - 2), 0);
    const auto border = [&](unsigned i) { return (first / GRAIN - edge + int(i * (grains + 2 * edge) / count)) * GRAIN; };
    return {0, slot, max(border(index), first), min(border(index + 1), end), position};
  }
};

// One split of one KV head. A split that is empty stands for no work.
struct Task { int entry, kv_head; Split split; };

// A lone run goes head by head, so that the blocks which start last find their part of the table in L2.
DEVICE Task task_at(unsigned index, const Plan& plan, int entries, int query_len) {
  if (plan.lone_slot) {
    const int slot = __ldcg(plan.lone_slot);
    const LoneRun run(plan, query_len, entries);
    const int entry = index % run.count, kv_head = index / run.count;
    return {entry, kv_head, kv_head < KV_HEADS ? run.split(slot, entry) : Split{}};
  }
  const int entry = index / KV_HEADS, kv_head = index % KV_HEADS;
  const Split* split = plan.splits + entry;
  const int4 fields = __ldcg((const int4*)split);
  return {entry, kv_head, {fields.x, fields.y, fields.z, fields.w, __ldcg(&split->position)}};
}

struct Entries { int first, count; };

DEVICE Entries entries_of(const Plan& plan, int run, int entries, int query_len) {
  if (plan.lone_slot) return {0, int(LoneRun(plan, query_len, entries).count)};
  return {__ldcg(plan.by_run + 2 * run), __ldcg(plan.by_run + 2 * run + 1)};
}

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

  // In the means' own precision, so only for a few terms whose weights add up to 1.
  __device__ __forceinline__ void add(const Means other, float weight) {
#pragma unroll
    for (int i = 0; i < WORDS; i++)
      words[i] = HALF_MEANS ? fma_pairs<false>(other.words[i], pack<false>(weight, weight), words[i])
                            : __float_as_uint((*this)[i] + weight * other[i]);
  }

  // Rounding may carry such a sum past the largest float16, which is one step below infinity.
  __device__ __forceinline__ void saturate() {
#pragma unroll
    for (int i = 0; HALF_MEANS && i < WORDS; i++) words[i] -= ((words[i] & 0x7c007c00) + 0x04000400) >> 15 & 0x00010001;
  }

  __device__ __forceinline__ float operator[](int i) const {
    return HALF_MEANS ? widen<false>(words[i / 2] >> i % 2 * 16) : __uint_as_float(words[i]);
  }
};
