// One unit's stored bits: its weights, gradients and state planes, each packed from some word on.
// Every index is a constant once calls are inlined, so the words live in registers.

var<private> words: array<u32, WORDS>;

fn quad(at: u32) -> vec4u {
    return vec4u(words[at], words[at + 1u], words[at + 2u], words[at + 3u]);
}

fn set_quad(at: u32, value: vec4u) {
    set_pair(at, value.xy);
    set_pair(at + 2u, value.zw);
}

fn pair(at: u32) -> vec2u {
    return vec2u(words[at], words[at + 1u]);
}

fn set_pair(at: u32, value: vec2u) {
    words[at] = value.x;
    words[at + 1u] = value.y;
}

// Entry `i` of the `bits`-wide entries from word `at`, in the top of the result, over zeros.
fn entry(at: u32, bits: u32, i: u32) -> u32 {
    let shift = 32u - bits - ((i * bits) & 31u);
    return (words[at + ((i * bits) >> 5u)] << shift) & (0xffffffffu << (32u - bits));
}

// The `count` bits from bit `start` on, counted from word `at`. They lie in one word.
fn field(at: u32, start: u32, count: u32) -> u32 {
    return extractBits(words[at + (start >> 5u)], start & 31u, count);
}

fn signed_field(at: u32, start: u32, count: u32) -> i32 {
    return extractBits(bitcast<i32>(words[at + (start >> 5u)]), start & 31u, count);
}

// Sets such a field to the low bits of `value`.
fn set_field(at: u32, start: u32, count: u32, value: u32) {
    words[at + (start >> 5u)] = insertBits(words[at + (start >> 5u)], value, start & 31u, count);
}

// The f32 bits of entry `i`.
fn value_bits(dtype: u32, at: u32, i: u32) -> u32 {
    return from_wide(dtype, entry(at, dtype_bits(dtype), i));
}
