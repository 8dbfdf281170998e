// The ring of shared memory through which Hopper's kernels get their panels. Its slots are filled in turn.

constexpr int SLOT_BYTES = SLOT_PANELS * PANEL_BYTES;

// A place in the ring. The parity tells one lap from the next.
struct Cursor {
  int slot = 0, parity = 0;

  __device__ __forceinline__ void advance(int slots = 1) {
    slot += slots;
    if (slot >= SLOTS) {
      slot -= SLOTS;
      parity ^= 1;
    }
  }
};

struct Ring {
  char slots[SLOTS][SLOT_BYTES];
  Barrier filled[SLOTS], drained[SLOTS];

  // Each of a slot's reading warps must `release` it. The whole block calls this.
  __device__ __forceinline__ void open(int reading_warps) {
    if (threadIdx.x < SLOTS) {
      filled[threadIdx.x].expect_threads(1);
      drained[threadIdx.x].expect_threads(reading_warps);
    }
    publish_writes();
    __syncthreads();
  }

  __device__ __forceinline__ char* await_room(const Cursor& cursor) {
    drained[cursor.slot].wait(cursor.parity ^ 1);
    return slots[cursor.slot];
  }

  __device__ __forceinline__ void fill(Cursor& cursor, const char* panels) {
    filled[cursor.slot].copy(await_room(cursor), panels, SLOT_BYTES);
    cursor.advance();
  }

  // Waits for a slot, and gives its address in the units of a descriptor.
  __device__ __forceinline__ unsigned await(const Cursor& cursor) {
    filled[cursor.slot].wait(cursor.parity);
    begin_products();
    return shared_address(slots[cursor.slot]) / 16;
  }

  __device__ __forceinline__ void release(int slot) { drained[slot].arrive_if(threadIdx.x % 32 == 0); }
};
