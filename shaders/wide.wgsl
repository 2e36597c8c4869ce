// Tensor access 16 bytes at a time, for whole units that start on a 16-byte boundary.

const WIDE = true;

fn quad_address(at: u32, index: u32, count: u32) -> u32 {
    return at + index;
}
