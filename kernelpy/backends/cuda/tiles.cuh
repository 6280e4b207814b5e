// A box is a tile in shared memory: panels, each of Rows rows of 128 bytes. The 16-byte piece p of row r
// lies at p ^ (r % 8), which is how the tensor cores and the copy engine want it.
template <int Rows, class T = u16> __device__ u32 kp_place(u32 box, int row, int column) {
    constexpr int size = sizeof(T), run = 16 / size;
    return box + column / (8 * run) * (Rows * 128) + row * 128 + ((column / run ^ row) % 8 << 4) + column % run * size;
}

__device__ u32 kp_boxes(const u8* shared) { return ((u32)__cvta_generic_to_shared(shared) + 1023) & ~1023u; }

template <int Threads> __device__ void kp_barrier() { asm volatile("bar.sync 1, %0;" :: "n"(Threads) : "memory"); }

// A signal is an mbarrier. It completes a phase each time that all its arrivals have come.
__device__ void kp_open_signal(u32 signal, u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(signal), "r"(arrivals) : "memory");
}

// The copy engine must see that they are open. A fence over all memory, or one for each, would take microseconds.
__device__ void kp_publish_signals() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// The shuffle tells the compiler that the lanes agree, so it keeps what follows from this in uniform registers.
__device__ u32 kp_find_warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

__device__ void kp_arrive(u32 signal) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(signal) : "memory");
}

__device__ void kp_await(u32 signal, u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier."
#if __CUDA_ARCH__ >= 900
        "try_wait"
#else
        "test_wait"
#endif
        ".parity.shared.b64 done, [%0], %1; @!done bra again; }" :: "r"(signal), "r"(parity) : "memory");
}

__device__ void kp_release(u32 signal) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) kp_arrive(signal);
}

template <int Registers, bool Grows> __device__ void kp_set_registers() {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && !defined(KP_KEEP_REGISTERS)
    if (Grows) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Registers));
    else asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Registers));
#endif
}

struct __align__(64) kp_Map { u64 descriptor[16]; u32 is_valid; };

// Any matrix, as unsigned integers, with its strides in elements.
template <class T> struct kp_Matrix { const T* at; int rows, columns; i64 down, across; };

// A warp takes one row of a panel at a time, with a word for each lane. A thread waits for up to InFlight words at once.
template <int Rows, int Columns, int InFlight, class T>
__device__ __noinline__ void kp_copy_slowly(u32 box, kp_Matrix<T> matrix, int top, int left, T fill) {
    constexpr int in_word = 4 / sizeof(T), batch = Rows % (4 * InFlight) ? 4 : InFlight;
    #pragma unroll 1
    for (int column = threadIdx.x % 32 * in_word; column < Columns; column += 32 * in_word)
        #pragma unroll 1
        for (int row = threadIdx.x % 128 / 32; row < Rows; row += 4 * batch) {
            const u32 i = (u32)top + row, j = (u32)left + column;
            const T* from = matrix.at + (int)i * matrix.down + (int)j * matrix.across;
            u32 words[batch] = {};
            #pragma unroll
            for (int w = 0; w < batch; w++, from += 4 * matrix.down)
                #pragma unroll
                for (int k = 0; k < in_word; k++)
                    words[w] |= u32(i + 4 * w < matrix.rows && j + k < matrix.columns ? __ldg(from + k * matrix.across) : fill) << 16 * k;
            #pragma unroll
            for (int w = 0; w < batch; w++)
                asm volatile("st.shared.u32 [%0], %1;"
                    :: "r"(kp_place<Rows, T>(box, row + w % 2 * 4, column) + w / 2 * 1024), "r"(words[w]) : "memory");
        }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <int Rank> __device__ void kp_copy_panel(u32 to, const kp_Map& map, u32 signal, const int (&at)[5]) {
    #define COPY(rank, indices) if (Rank == rank) asm volatile( \
        "cp.async.bulk.tensor." #rank "d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {" indices "}], [%2];" \
        :: "r"(to), "l"(&map), "r"(signal), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory")
    COPY(2, "%3, %4"); COPY(3, "%3, %4, %5"); COPY(4, "%3, %4, %5, %6"); COPY(5, "%3, %4, %5, %6, %7");
    #undef COPY
}
#endif

// The 128 threads of the producer fill a box, and each arrives at `signal` once its part is there. The
// map is valid only if the rows are contiguous and aligned. `batch` is the indices before the row, last first.
template <int Rows, int Columns, int InFlight, class T, class... Batch>
__device__ void kp_fetch(u32 box, u32 signal, const kp_Map& map, kp_Matrix<T> matrix, T fill, int top, int left, Batch... batch) {
    constexpr int size = sizeof(T), run = 16 / size;
    if (!map.is_valid || fill || left % run) {
        kp_copy_slowly<Rows, Columns, InFlight>(box, matrix, top, left, fill);
        return kp_arrive(signal);
    }
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if (threadIdx.x % 128) return kp_arrive(signal);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(signal), "n"(Rows * Columns * size) : "memory");
    #pragma unroll
    for (int column = 0; column < Columns; column += 8 * run)
        kp_copy_panel<2 + sizeof...(Batch)>(box + column * Rows * size, map, signal, {left + column, top, batch...});
#else
    #pragma unroll
    for (int start = 0; start < Rows * Columns / run; start += 128) {
        const int piece = start + threadIdx.x % 128, row = piece / (Columns / run), column = piece % (Columns / run) * run;
        const u32 i = (u32)top + row, j = (u32)left + column;
        const u32 bytes = i < matrix.rows && j < matrix.columns ? size * min((u32)run, matrix.columns - j) : 0;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
            :: "r"(kp_place<Rows, T>(box, row, column)), "l"(matrix.at + (bytes ? i * matrix.down + j : 0)), "r"(bytes) : "memory");
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(signal) : "memory");
#endif
}

// A thread must outlast its copies, whose arrivals others wait for, even if a failed check makes it return early.
struct kp_Copier { __device__ ~kp_Copier() { asm volatile("cp.async.wait_all;" ::: "memory"); } };

template <bool IsBf16> __device__ u32 kp_pair(f32 low, f32 high) {
    u32 pair;
    if (IsBf16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}

// A factor of a product, as a box of Rows rows. If IsAcross, each row is one step of the depth.
template <int Rows, bool IsAcross> struct kp_Box {
    static constexpr bool is_across = IsAcross;
    u32 at;
    __device__ u32 address(int place, int step) const {
        return IsAcross ? kp_place<Rows>(at, step, place) : kp_place<Rows>(at, place, step);
    }
    // The start, the bytes between panels, the bytes between groups of 8 rows, and the 128-byte swizzle.
    // As a sum, it takes one instruction for each step.
    __device__ u64 descriptor(int place, int step) const {
        const u32 offset = IsAcross ? place / 64 * Rows * 128 + step * 128 : step / 64 * Rows * 128 + place * 128 + step % 64 * 2;
        return u32((at & 0x3ffff) / 16 + offset / 16 + ((IsAcross ? Rows * 8 : 1) << 16)) | 64ull << 32 | 1ull << 62;
    }
    // Four 8 by 8 blocks. Each lane names a row of one, given that block's first place and step.
    __device__ void load(u32* to, int place, int step) const {
        const int lane = threadIdx.x % 8;
        if (IsAcross) asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address(place, step + lane)) : "memory");
        else asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address(place + lane, step)) : "memory");
    }
};

// A left factor that a warp holds already: four pairs for each 16 steps of each block of 16 rows.
struct kp_Held { u32* pairs; };

// Waits until only so many products are running. The empty statements keep any use of the totals after that.
template <int Unfinished, int Count> __device__ void kp_finish_products(f32* totals) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Unfinished) : "memory");
    #pragma unroll
    for (int k = 0; k < Count; k++) asm volatile("" : "+f"(totals[k]) :: "memory");
#endif
}

// The accumulators of one block of 16 rows are in fours: two columns of one row, and of the row 8 below.
// Wgmma is a generated class whose `step` adds 16 steps for the 4 warps of a warpgroup. If AreZero, so are the totals.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
template <class Wgmma, int Blocks, int Warps, int Width, int Depth, int Unfinished, bool AreZero, class Left, class Right>
__device__ void kp_multiply(f32* totals, Left left, Right right, u32 warpgroup) {
    #pragma unroll
    for (int k = 0; k < Blocks * Width / 2; k++)
        if (AreZero) asm volatile("" : "=f"(totals[k]) :: "memory");
        else asm volatile("" : "+f"(totals[k]) :: "memory");
    if constexpr (Wgmma::is_held)
        #pragma unroll
        for (int k = 0; k < Blocks * Depth / 4; k++) asm volatile("" : "+r"(left.pairs[k]) :: "memory");
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    #pragma unroll
    for (int block = 0; block < Blocks; block++)
        #pragma unroll
        for (int step = 0; step < Depth; step += 16) {
            f32* into = totals + block * Width / 2;
            const bool adds = step || !AreZero;
            if constexpr (Wgmma::is_held) Wgmma::step(into, left.pairs + (block * Depth + step) / 4, right.descriptor(0, step), adds);
            else Wgmma::step(into, left.descriptor((block * Warps + warpgroup * 4) * 16, step), right.descriptor(0, step), adds);
        }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    kp_finish_products<Unfinished, Blocks * Width / 2>(totals);
}
#else
template <class Wgmma, int Blocks, int Warps, int Width, int Depth, int Unfinished, bool AreZero, class Left, class Right>
__device__ void kp_multiply(f32* totals, Left left, Right right, u32) {
    const int quarter = threadIdx.x % 32 / 8;
    #pragma unroll
    for (int step = 0; step < Depth; step += 16) {
        u32 a[Blocks][4], b[4];
        #pragma unroll
        for (int block = 0; block < Blocks; block++)
            if constexpr (Wgmma::is_held) memcpy(a[block], left.pairs + (block * Depth + step) / 4, 16);
            else left.load(a[block], (block * Warps + threadIdx.x / 32) * 16 + quarter % 2 * 8, step + quarter / 2 * 8);
        #pragma unroll
        for (int column = 0; column < Width; column += 16) {
            right.load(b, column + quarter / 2 * 8, step + quarter % 2 * 8);
            #pragma unroll
            for (int k = 0; k < 2 * Blocks; k++) {
                f32* d = totals + (k / 2 * Width + column) / 2 + k % 2 * 4;
                #define MMA(type) asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 " \
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
                    : "r"(a[k / 2][0]), "r"(a[k / 2][1]), "r"(a[k / 2][2]), "r"(a[k / 2][3]), "r"(b[k % 2 * 2]), "r"(b[k % 2 * 2 + 1]))
                if (Wgmma::is_bf16) MMA("bf16"); else MMA("f16");
                #undef MMA
            }
        }
    }
}
#endif
