// The guard's probes, which ride behind a tile of V and so are multiplied by P at no cost. guard.h says what
// they are.
#pragma once

#include "guard.h"
#include "sm90/wgmma.cuh"

namespace vea::hopper {

// A whole warp calls it, once the tile's codes are there. The probes replace the last half of the ones. Their
// rows lie a multiple of 8 from those that they are made of, and so have the same swizzle.
template <int VDim>
__device__ __forceinline__ void write_probes(uint8_t (*rows)[HOPPER_TILE_KEYS], bool is_first) {
    static_assert(VEA_FIRST_PROBE == 4 && VEA_PROBES == 4 && VEA_PROBE_PARTNER % 8 == 0);
    const int channel = VEA_FIRST_PROBE + lane() / 8, run = lane() % 8;
    const auto at = [&](int row) -> uint4 & { return reinterpret_cast<uint4 *>(rows[row])[run]; };
    const uint4 own = at(channel), partner = at(channel + VEA_PROBE_PARTNER);
    const auto probe = [&](uint32_t codes, uint32_t others) {
        return codes ^ ((codes << 7 ^ others << (6 - lane() / 8)) & 0x80808080);
    };
    const uint32_t kept = is_first && run == channel ? ~0xffu : ~0u; // a sequence's first value is exact
    at(VDim + channel) = {probe(own.x, partner.x) & kept, probe(own.y, partner.y), probe(own.z, partner.z),
                          probe(own.w, partner.w)};
}

} // namespace vea::hopper
