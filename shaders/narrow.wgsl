// Tensor access 4 bytes at a time, for tails and misaligned tensors. On Metal and D3D a store to
// part of a vec4 may rewrite a neighbour's bytes.

const WIDE = false;

// Words beyond the first `count` repeat the last one's address, so nothing else is touched.
fn quad_address(at: u32, index: u32, count: u32) -> vec4u {
    return at + index * 4u + min(vec4u(0u, 1u, 2u, 3u), vec4u(count - 1u));
}
