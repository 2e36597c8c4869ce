// Tensor access 4 bytes at a time, for tails and misaligned tensors. It touches only `count` words:
// on Metal and D3D a store to part of a vec4 may rewrite a neighbour's bytes.

const WIDE = false;
alias Granule = u32;

fn load_quad(window: u32, at: u32, index: u32, count: u32) -> vec4u {
    var value = vec4u();
    for (var word = 0u; word < count; word++) {
        value = select(value, vec4u(load_granule(window, at + index * 4u + word)), vec4u(0u, 1u, 2u, 3u) == vec4u(word));
    }
    return value;
}

fn store_quad(window: u32, at: u32, index: u32, count: u32, value: vec4u) {
    var rest = value;
    for (var word = 0u; word < count; word++) {
        store_granule(window, at + index * 4u + word, rest.x);
        rest = rest.yzwx;
    }
}
