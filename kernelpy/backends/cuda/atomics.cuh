template <class T> __device__ T kp_cas(T* at, T expected, T x) {
    typedef typename kp_Word<sizeof(T)>::type Word;
    return kp_bits<T>(atomicCAS((Word*)at, kp_bits<Word>(expected), kp_bits<Word>(x)));
}

template <class T, class F> __device__ T kp_update(T* at, T x, F combine) {
    for (T old = *(volatile T*)at;;) {
        const T seen = kp_cas(at, old, combine(old, x));
        if (kp_bits<u64>(seen) == kp_bits<u64>(old)) return old;
        old = seen;
    }
}

// Other threads may change the rest of the word meanwhile. A bool is stored as a byte, and any but 0 is true.
template <class T, class Stored> __device__ T kp_narrow_cas(Stored* at, T expected, T x) {
    u32* const word = (u32*)((u64)at & ~3ull);
    const u32 shift = 8 * ((u64)at & 3), mask = ((1u << 8 * sizeof(Stored)) - 1) << shift;
    for (u32 old = *(volatile u32*)word;;) {
        const T found = T(Stored(old >> shift));
        if (found != expected) return found;
        const u32 seen = atomicCAS(word, old, (old & ~mask) | ((u32)x << shift & mask));
        if (seen == old) return found;
        old = seen;
    }
}

// The hardware's atomic flushes subnormals. From 2**-100 on, a term can neither give one nor be changed by one.
__device__ f32 kp_atomic_add_exact(f32* at, f32 x) {
    if (!(fabsf(x) < 7.8886091e-31f)) return atomicAdd(at, x);
    for (f32 old = *(volatile f32*)at;;) {
        const f32 sum = __fadd_rn(old, x);
        if (__float_as_uint(sum) == __float_as_uint(old)) return old;
        const f32 seen = kp_cas(at, old, sum);
        if (__float_as_uint(seen) == __float_as_uint(old)) return old;
        old = seen;
    }
}

__device__ f16 kp_atomic_add_f16(f16* at, f16 x) {
    asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(x) : "l"(at) : "memory");
    return x;
}

__device__ bf16 kp_atomic_add_bf16(bf16* at, bf16 x) {
#if __CUDA_ARCH__ >= 900
    asm volatile("atom.add.noftz.bf16 %0, [%1], %0;" : "+h"(x) : "l"(at) : "memory");
    return x;
#else
    for (bf16 old = *(volatile bf16*)at;;) {
        const f32 sum = __fadd_rn(__uint_as_float((u32)old << 16), __uint_as_float((u32)x << 16));
        const bf16 seen = kp_narrow_cas<bf16>(at, old, kp_narrow_bf16(sum));
        if (seen == old) return old;
        old = seen;
    }
#endif
}
