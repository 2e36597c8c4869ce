// One unit's stored bits: its weights, gradients and state planes, each packed from some word on.
// Every index is a constant once calls are inlined, so the words live in registers.

// As loaded, and as they are to be stored. Fields are put into zeros, which takes no clearing.
var<private> words: array<u32, WORDS>;
var<private> results: array<u32, WORDS>;

fn set_quad(at: u32, value: vec4u) {
    set_pair(at, value.xy);
    set_pair(at + 2u, value.zw);
}

fn set_pair(at: u32, value: vec2u) {
    words[at] = value.x;
    words[at + 1u] = value.y;
}

fn quad(at: u32) -> vec4u {
    return vec4u(pair(at), pair(at + 2u));
}

fn pair(at: u32) -> vec2u {
    return vec2u(results[at], results[at + 1u]);
}

// `count` bits of `value`, moved from bit `source` on to bit `destination` on, among zeros.
fn moved_bits(value: u32, count: u32, source: u32, destination: u32) -> u32 {
    let shifted = select(value << (destination - source), value >> (source - destination), source > destination);
    return shifted & ((0xffffffffu >> (32u - count)) << destination);
}

// The `count` bits from bit `start` on, counted from word `at`, moved to bit `destination` on.
fn field(at: u32, start: u32, count: u32, destination: u32) -> u32 {
    return moved_bits(words[at + (start >> 5u)], count, start & 31u, destination);
}

fn signed_field(at: u32, start: u32, count: u32) -> i32 {
    return extractBits(bitcast<i32>(words[at + (start >> 5u)]), start & 31u, count);
}

// Sets such a field of the results, which is still 0, to the bits of `value` from `source` on.
fn put_field(at: u32, start: u32, count: u32, value: u32, source: u32) {
    results[at + (start >> 5u)] |= moved_bits(value, count, source, start & 31u);
}

// Entry `i` of the `bits`-wide entries from word `at`, in the top of the result.
fn entry(at: u32, bits: u32, i: u32) -> u32 {
    return field(at, i * bits, bits, 32u - bits);
}

fn put_entry(at: u32, bits: u32, i: u32, value: u32) {
    put_field(at, i * bits, bits, value, 32u - bits);
}

// Moves a plane's entries down by one, so that a loop can always work on entry 0. That entry goes
// round to the top: its result if `changed`, or else as it was.
fn rotate(at: u32, bits: u32, changed: bool) {
    let count = (UNIT * bits) >> 5u;
    let first = select(words[at], results[at], changed);
    rotate_pair(at, bits, 0u, count, first);
    rotate_pair(at, bits, 2u, count, first);
    rotate_pair(at, bits, 4u, count, first);
    rotate_pair(at, bits, 6u, count, first);
}

fn rotate_pair(at: u32, bits: u32, word: u32, count: u32, first: u32) {
    if word < count {
        let next = select(words[at + word + 2u], first, word + 2u == count);
        let old = vec3u(words[at + word], words[at + word + 1u], next);
        set_pair(at + word, select((old.xy >> vec2u(bits)) | (old.yz << vec2u(32u - bits)), old.yz, bits == 32u));
    }
}
