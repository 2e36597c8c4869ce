// Tensor access 16 bytes at a time, for whole units that start on a 16-byte boundary.

const WIDE = true;
alias Granule = vec4u;

fn load_quad(window: u32, at: u32, index: u32, count: u32) -> vec4u {
    return load_granule(window, at + index);
}

fn store_quad(window: u32, at: u32, index: u32, count: u32, value: vec4u) {
    store_granule(window, at + index, value);
}
