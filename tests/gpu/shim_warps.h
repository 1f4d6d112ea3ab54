// Operations that take operands from all the lanes of a warp, once all have arrived.
namespace shim {
struct Shuffled {
  unsigned long long offered, taken;
  unsigned lane_mask;
};

static void shuffle_lanes() {
  for (unsigned lane = 0; lane < WARP; lane++) {
    auto& x = *(Shuffled*)warp[lane].operands;
    x.taken = ((Shuffled*)warp[(lane ^ x.lane_mask) % WARP].operands)->offered;
  }
}

// mma.m16n8k8 on tf32, with one term in a register, or m16n8k16 on bfloat16, with two.
// The fragments are those that the PTX manual gives to each lane.
template <unsigned PACKED> static void multiply_fragments() {
  constexpr unsigned DEPTH = 8 * PACKED;
  float a[16][DEPTH], b[DEPTH][8];
  for (unsigned lane = 0; lane < WARP; lane++) {
    auto& x = *(Fragment*)warp[lane].operands;
    for (unsigned part = 0; part < PACKED; part++) {
      auto term = [part](unsigned bits) {
        return __uint_as_float(PACKED == 1 ? (bits + 0x1000) & ~0x1fffu : bits >> 16 * part << 16);
      };
      unsigned group = lane / 4, k = lane % 4 * PACKED + part;
      for (unsigned n = 0; n < 4; n++) a[group + n % 2 * 8][k + n / 2 * DEPTH / 2] = term(x.a[n]);
      for (unsigned n = 0; n < 2; n++) b[k + n * DEPTH / 2][group] = term(x.b[n]);
    }
  }
  for (unsigned lane = 0; lane < WARP; lane++)
    for (unsigned n = 0; n < 4; n++) {
      float& sum = ((Fragment*)warp[lane].operands)->c[n];
      unsigned row = lane / 4 + n / 2 * 8, column = lane % 4 * 2 + n % 2;
      for (unsigned k = 0; k < DEPTH; k++) sum += a[row][k] * b[k][column];
    }
}
}  // namespace shim
