// A hash of 32 bits. The Rust twin is in src/formats/noise.rs.
fn scramble(value: u32) -> u32 {
    let a = (value ^ (value >> 16u)) * 0x2c1b3c6du;
    let b = (a ^ (a >> 13u)) * 0x297a2d39u;
    return b ^ (b >> 16u);
}
