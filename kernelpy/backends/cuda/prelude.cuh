typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned u32; typedef unsigned long long u64;
typedef u8 f8e4m3; typedef u8 f8e5m2; typedef u16 f16; typedef u16 bf16; typedef float f32; typedef double f64;

template <class To, class From> __device__ To kp_bits(From x) { To y = 0; memcpy(&y, &x, sizeof x); return y; }

template <class T, int N> struct __align__(sizeof(T) * N) kp_Pack { T at[N]; };

// Signed overflow is undefined in C, and narrow operands become signed.
template <int Bytes> struct kp_Word { typedef u32 type; };
template <> struct kp_Word<8> { typedef u64 type; };

template <class T> __device__ T kp_add(T a, T b) { return (typename kp_Word<sizeof(T)>::type)a + b; }

template <class T> __device__ T kp_sub(T a, T b) { return (typename kp_Word<sizeof(T)>::type)a - b; }

template <class T> __device__ T kp_mul(T a, T b) { return (typename kp_Word<sizeof(T)>::type)a * b; }

template <class T> __device__ T kp_shl(T a, T n) { return (typename kp_Word<sizeof(T)>::type)a << (n & (8 * sizeof(T) - 1)); }

template <class T> __device__ T kp_shr(T a, T n) { return a >> (n & (8 * sizeof(T) - 1)); }

template <class T> __device__ T kp_fence(T x) {
    if constexpr (sizeof(T) == 8) { asm("" : "+l"(x)); return x; }
    i32 word = x;
    asm("" : "+r"(word));
    return word;
}

// Where NVRTC 13.0 sees that two bytes come from packs, it may test the sign of their sum in 16 bits.
template <class T, int N> __device__ T kp_byte(kp_Pack<T, N> pack, int position) {
    u32 word;
    memcpy(&word, pack.at + (position & ~3), 4);
    return T(kp_fence(word >> 8 * (position & 3)));
}

// The compiler must now assume that the array is written, even if it finds every store to it needless.
__device__ void kp_escape(void* array) { asm volatile("" :: "l"(array)); }

// NaN wins, and -0 is below +0.
template <class T> __device__ T kp_min(T a, T b) { return a != a ? a : b != b ? b : (T)min(a, b); }
#if __CUDA_ARCH__ >= 800
template <> __device__ f32 kp_min(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

template <class T> __device__ T kp_max(T a, T b) { return a != a ? a : b != b ? b : (T)max(a, b); }
#if __CUDA_ARCH__ >= 800
template <> __device__ f32 kp_max(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#endif

// It flushes a subnormal result, for which `exp2f` would spend three more instructions.
__device__ f32 kp_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }

__device__ f32 kp_exp(f32 x) { return kp_exp2(x * 1.442695f); }

// Good to about 1e-6, where the GPU's own instruction keeps only 11 bits. Near zero the difference would cancel.
__device__ f32 kp_tanh(f32 x) {
    f32 inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + kp_exp2(x * 2.88539f)));
    const f32 square = x * x, series = fmaf(square, fmaf(square, fmaf(square, -17.f / 315, 2.f / 15), -1.f / 3), 1);
    f32 result = fmaf(-2, inverse, 1);
    asm("slct.f32.f32 %0, %0, %1, %2;" : "+f"(result) : "f"(x * series), "f"(square - 0.0625f));
    return result;
}

// Correctly rounded, if nothing on the way overflows or underflows.
__device__ f32 kp_divide(f32 a, f32 b) {
    f32 inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(b));
    inverse = fmaf(inverse, fmaf(-b, inverse, 1), inverse);
    const f32 near = __fmul_rn(a, inverse);
    return fmaf(inverse, fmaf(-b, near, a), near);
}

__device__ f32 kp_widen(f16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }

__device__ f16 kp_narrow(f32 x) { f16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }

__device__ bf16 kp_narrow_bf16(f32 x) {
#if __CUDA_ARCH__ >= 800
    bf16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
#else
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : bits + 0x7fff + (bits >> 16 & 1) >> 16;
#endif
}

struct __align__(64) kp_TensorMap { u64 words[16]; };

struct kp_Launch { u32* log; u32 kernel, serial; };

template <class... T> __device__ void kp_record(u32* at, u32 kernel, u32 site, T... values) {
    const u64 words[] = {kernel | (u64)site << 32, kp_bits<u64>(values)...};
    for (u32 k = 0; k <= sizeof...(T); k++) ((u64*)at)[k] = words[k];
}

template <class... T> __device__ __noinline__ void kp_fault(kp_Launch launch, u32 site, T... values) {
    volatile u32* log = launch.log;
    log[KP_FAULTED_LAUNCH] = launch.serial;
    if (!log[KP_HAS_FAULT] && !atomicExch(launch.log + KP_HAS_FAULT, 1u))
        kp_record(launch.log + KP_FAULT, launch.kernel, site, values...);
}

__device__ bool kp_faulted(kp_Launch launch) { return ((volatile u32*)launch.log)[KP_FAULTED_LAUNCH] == launch.serial; }

template <class... T> __device__ __noinline__ void kp_print(kp_Launch launch, u32 site, T... values) {
    if (((volatile u32*)launch.log)[KP_PRINTED] > KP_LINE_WORDS) return;
    const u32 words = 2 + 2 * sizeof...(T), at = atomicAdd(launch.log + KP_PRINTED, words);
    if (at + words <= KP_LINE_WORDS) kp_record(launch.log + KP_LINES + at, launch.kernel, site, values...);
}
