// The tensor cores would cut the low bits off, which makes every product too small.
__device__ u32 kp_tf32(f32 x) {
#if __CUDA_ARCH__ >= 900
    u32 bits; asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x)); return bits;
#else
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fffffff : bits + 0xfff + (bits >> 13 & 1);
#endif
}

// A factor of f32, as a box of Rows rows. If IsAcross, each row is one step of the depth.
template <int Rows, bool IsAcross> struct kp_Words {
    u32 at;
    // An even step and the next.
    __device__ float2 load(int place, int step) const {
        float2 two;
        if (IsAcross) asm volatile("ld.shared.f32 %0, [%2]; ld.shared.f32 %1, [%3];" : "=&f"(two.x), "=f"(two.y)
            : "r"(kp_place<Rows, u32>(at, step, place)), "r"(kp_place<Rows, u32>(at, step + 1, place)) : "memory");
        else asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(two.x), "=f"(two.y)
            : "r"(kp_place<Rows, u32>(at, place, step)) : "memory");
        return two;
    }
};

// Hopper's wgmma can neither round nor transpose words, so every GPU takes mma.sync. That gives lane t of a four
// the steps t and t + 4. Any order will do if both factors have it, so it gets 2t and 2t + 1, as in the totals.
// If IsHeld, the left factor is an array of registers in that order.
template <int Blocks, int Warps, int Width, int Depth, bool IsHeld, class Left, class Right>
__device__ void kp_multiply_tf32(f32* totals, Left left, Right right) {
    const int four = threadIdx.x % 32 / 4, own = threadIdx.x % 4 * 2;
    #pragma unroll
    for (int step = 0; step < Depth; step += 8) {
        u32 a[Blocks][4];
        #pragma unroll
        for (int k = 0; k < 2 * Blocks; k++) {
            const int block = k / 2, lower = k % 2, held = (block * Depth + step) / 2 + 2 * lower;
            float2 two;
            if constexpr (IsHeld) two = {left[held], left[held + 1]};
            else two = left.load((block * Warps + threadIdx.x / 32) * 16 + lower * 8 + four, step + own);
            a[block][lower] = kp_tf32(two.x), a[block][2 + lower] = kp_tf32(two.y);
        }
        #pragma unroll
        for (int column = 0; column < Width; column += 8) {
            const float2 two = right.load(column + four, step + own);
            const u32 b[] = {kp_tf32(two.x), kp_tf32(two.y)};
            #pragma unroll
            for (int block = 0; block < Blocks; block++) {
                f32* d = totals + (block * Width + column) / 2;
                asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                    : "r"(a[block][0]), "r"(a[block][1]), "r"(a[block][2]), "r"(a[block][3]), "r"(b[0]), "r"(b[1]));
            }
        }
    }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // A signal alone does not stop the copy engine from refilling a box under loads that are still in flight.
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
