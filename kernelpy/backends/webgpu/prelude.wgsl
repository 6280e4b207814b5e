// The driver cannot know that `zero` is 0, so it cannot fold, reorder or reject what passes through these.
fn kp_f32(bits: u32) -> f32 { return bitcast<f32>(bits ^ kp_args.zero); }

fn kp_f64(bits: u64) -> f64 { return bitcast<f64>(bits ^ u64(kp_args.zero)); }

// Mesa 22 gets it wrong when it sees an i32 widened and then compared with a constant.
fn kp_i64(x: i32) -> i64 { return i64(x) ^ i64(kp_args.zero); }

fn kp_split(bits: u64) -> vec2<u32> { return vec2(u32(bits), u32(bits >> 32u)); }

fn kp_join(words: vec2<u32>) -> u64 { return u64(words.x) | (u64(words.y) << 32u); }

fn kp_faulted() -> bool { return atomicLoad(&kp_log[KP_FAULTED_LAUNCH]) == kp_args.serial; }

fn kp_put(at: u32, words: vec2<u32>) {
    atomicStore(&kp_log[at], words.x);
    atomicStore(&kp_log[at + 1u], words.y);
}

// These two return where a record may go, or 0 if it is not wanted.
fn kp_claim_fault(words: u32) -> u32 {
    atomicStore(&kp_log[KP_FAULTED_LAUNCH], kp_args.serial);
    if (atomicLoad(&kp_log[KP_HAS_FAULT]) != 0u) { return 0u; }
    return select(0u, KP_FAULT, atomicExchange(&kp_log[KP_HAS_FAULT], 1u) == 0u);
}

fn kp_claim_print(words: u32) -> u32 {
    if (atomicLoad(&kp_log[KP_PRINTED]) > KP_LINE_WORDS) { return 0u; }
    let at = atomicAdd(&kp_log[KP_PRINTED], words);
    return select(0u, KP_LINES + at, at + words <= KP_LINE_WORDS);
}

// Old lavapipe ends every loop after one trip, once a thread has made 65535 in all.
fn kp_notice_truncation() {
    var trips = 0u;
    while (trips < 2u + kp_args.zero) { trips += 1u + (trips & kp_args.zero); }
    if (trips < 2u) { atomicStore(&kp_log[KP_TRUNCATED], kp_args.kernel); }
}
