//! The standalone way in.

use fusestep::{Dtype, bf16};

use crate::common::*;

#[test]
fn a_vector_spans_buffers_and_comes_back_whole() {
    let values = noise(0, 30_001);
    let vector = tiny().vector(&values).unwrap();
    assert_eq!(vector.to_vec::<f32>().unwrap(), values);
    let pieces: Vec<_> = vector.pieces().map(|piece| (piece.start, piece.len, piece.buffer.size())).collect();
    assert_eq!(pieces, [(0, 8192, 32768), (8192, 8192, 32768), (16384, 8192, 32768), (24576, 5425, 21700)]);
    assert_eq!(contents(tiny(), vector.pieces().nth(1).unwrap().buffer.slice(..)), values[8192..16384]);
}

#[test]
fn a_transfer_longer_than_its_staging_keeps_its_order() {
    let values = noise(0, 3_000_001);
    assert_eq!(gpu().vector(&values).unwrap().to_vec::<f32>().unwrap(), values);
}

#[test]
fn a_pattern_of_any_length_repeats_across_buffers() {
    for len in [1, 7, 5001, 20_001, 40_000] {
        let pattern = noise(0, len);
        let [full, half] = [Dtype::F32, Dtype::Bf16].map(|dtype| tiny().zeros(30_001, dtype).unwrap());
        [&full, &half].iter().for_each(|vector| vector.fill_with(&pattern).unwrap());
        let expected = || pattern.iter().copied().cycle().take(30_001);
        assert!(full.to_vec::<f32>().unwrap().into_iter().eq(expected()));
        assert!(half.to_vec::<bf16>().unwrap().into_iter().eq(expected().map(bf16::from_f32)));
    }
    tiny().zeros(0, Dtype::F32).unwrap().fill(1.0).unwrap();
}

#[test]
fn any_part_of_a_16_bit_vector_is_written_and_read() {
    let vector = tiny().zeros(20_001, Dtype::Bf16).unwrap();
    vector.fill(1.0).unwrap();
    let mut expected = vec![bf16::ONE; 20_001];
    for (start, len) in [(1, 1), (4, 1), (7, 2), (8191, 9000), (20_000, 1), (20_001, 0), (3, 0)] {
        let values: Vec<_> = noise(start as u64, len).into_iter().map(bf16::from_f32).collect();
        vector.upload(start as u64, &values).unwrap();
        expected[start..start + len].copy_from_slice(&values);
        let mut back = vec![bf16::ZERO; len];
        vector.download(start as u64, &mut back).unwrap();
        assert_eq!(back, values);
    }
    assert_eq!(vector.to_vec::<bf16>().unwrap(), expected);
}

#[test]
fn a_vector_steps_with_a_gradient_of_another_type() {
    let (x, g) = (tiny().zeros(30_001, Dtype::F32).unwrap(), tiny().zeros(30_001, Dtype::F16).unwrap());
    x.fill(20.0).unwrap();
    g.fill(1.0).unwrap();
    let mut adam = tiny().optimizer(adam(), &x, &g).unwrap();
    (0..100).for_each(|_| adam.step().unwrap());
    assert_close(&x.to_vec::<f32>().unwrap(), &[10.0; 30_001], 1e-3);
    assert_eq!(adam.report().unwrap().wait().unwrap().steps_taken, 100);
    let id = adam.id();
    assert_close(&adam.state().unwrap().values(id, "exp_avg", 30_000..).unwrap(), &[1.0], 1e-4);
}

#[test]
fn misuse_is_refused() {
    let vector = gpu().zeros(4, Dtype::F32).unwrap();
    assert_refused(vector.upload(2, &[0.0f32; 3]), &["pass the end"]);
    assert_refused(vector.fill_with(&[]), &["empty"]);
    assert_refused(vector.to_vec::<bf16>(), &["f32", "bf16"]);
    assert_refused(
        gpu().optimizer(adam(), &vector, &gpu().zeros(5, Dtype::F32).unwrap()),
        &["4 elements", "5"],
    );
    assert_refused(gpu().optimizer(adam(), &vector, &vector), &["overlap"]);
    assert_refused(gpu().zeros(u64::MAX, Dtype::F32), &["at most"]);
}

#[test]
fn a_vector_from_another_gpu_is_refused() {
    let [(first, own), (_second, foreign)] = [(); 2].map(|()| {
        let gpu = fusestep::Gpu::new().unwrap();
        let vectors = [(); 2].map(|()| gpu.vector(&[1.0f32; 4]).unwrap());
        (gpu, vectors)
    });
    assert_refused(first.optimizer(adam(), &foreign[0], &foreign[1]), &["Device"]);
    assert_eq!(own[0].to_vec::<f32>().unwrap(), [1.0; 4]);
}
