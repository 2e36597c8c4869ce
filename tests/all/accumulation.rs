//! Summing the gradients of micro-batches.

use fusestep::{Accumulator, Dtype, Element, Guard, GuardConfig, Optimizer, Params, Sgd, bf16, cpu, f16};

use crate::common::*;

/// The sums of `batches` on two GPUs and on the CPU, from sums that held NaN.
fn sums<T: Element>(batches: &[Vec<T>]) -> [Vec<f32>; 3] {
    let (len, mut params) = (batches[0].len(), Params::new());
    let id = params.add("w", len as u64, T::DTYPE);
    let [large, small] = [gpu(), tiny()].map(|gpu| {
        let (sum, gradient) = (gpu.vector(&vec![f32::NAN; len]).unwrap(), gpu.vector(&batches[0]).unwrap());
        let sums = Accumulator::new(gpu.device(), &params).unwrap().bind([(id, &sum, &gradient)]).unwrap();
        gpu.submit(|encoder| sums.start(encoder)).unwrap();
        for batch in &batches[1..] {
            gradient.upload(0, batch).and_then(|()| gpu.submit(|encoder| sums.add(encoder))).unwrap();
        }
        sum.to_vec().unwrap()
    });
    let mut on_cpu = vec![0.0; len];
    batches.iter().for_each(|batch| cpu::accumulate(&mut on_cpu, batch.as_slice()).unwrap());
    [large, small, on_cpu]
}

fn check<T: Element>() {
    let mut batches: Vec<_> = (0..4).map(|seed| noise(seed, 20_003)).collect();
    for start in [0, 20_000] {
        (batches[0][start], batches[1][start + 1], batches[3][start + 2]) =
            (f32::NAN, f32::INFINITY, f32::NEG_INFINITY);
    }
    let bytes: Vec<_> = batches.iter().map(|batch| T::DTYPE.encode(batch)).collect();
    let mut expected = vec![0.0; 20_003];
    for batch in &bytes {
        expected.iter_mut().zip(T::DTYPE.decode(batch)).for_each(|(sum, g)| *sum += g);
    }
    for sums in sums::<T>(&bytes.iter().map(|bytes| bytemuck::pod_collect_to_vec(bytes)).collect::<Vec<_>>())
    {
        let wrong = sums.iter().zip(&expected).position(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
        assert_eq!(wrong, None, "{}", T::DTYPE);
    }
}

#[test]
fn sums_are_those_of_f32_and_keep_nan_and_infinity() {
    check::<f32>();
    check::<bf16>();
    check::<f16>();
}

#[test]
fn an_optimizer_steps_on_the_sums_under_a_guard() {
    let mut params = Params::new();
    let id = params.add("w", 5, Dtype::Bf16);
    let [x, g] = [(); 2].map(|()| gpu().vector(&[bf16::ONE; 5]).unwrap());
    let (sum, accumulator) =
        (gpu().zeros(5, Dtype::F32).unwrap(), Accumulator::new(gpu().device(), &params).unwrap());
    assert_refused(accumulator.bind([(id, &x, &g)]), &["`w`", "sums", "f32"]);
    let sums = accumulator.bind([(id, &sum, &g)]).unwrap();
    let mut sgd =
        Optimizer::new(gpu().device(), Sgd { lr: 0.5, ..Default::default() }, &params.with_f32_gradients())
            .unwrap();
    let mut guard =
        Guard::new(gpu().device(), GuardConfig { multiplier: 1.0 / 300.0, ..GuardConfig::clip_norm(10.0) })
            .unwrap();
    let tensors = sgd.bind([(id, &x, &sum)]).unwrap();
    let train = |encoder: &mut _| {
        (0..300).try_for_each(|_| sums.add(encoder))?;
        guard.step(encoder, [sgd.on(&tensors)?])
    };
    gpu().submit(train).unwrap();
    assert_eq!(x.to_vec::<bf16>().unwrap(), [bf16::from_f32(0.5); 5]);
    assert_refused(cpu::accumulate(&mut [0.0; 2], [1.0f32; 3].as_slice()), &["2 sums", "3 elements"]);
}

#[test]
fn a_tensor_with_no_gradient_in_the_first_micro_batch_starts_from_zero() {
    let (params, [sum, g]) = (Params::vector(1001), [(); 2].map(|()| gpu().vector(&[1.0f32; 1001]).unwrap()));
    let accumulator = Accumulator::new(gpu().device(), &params).unwrap();
    let [absent, present] =
        [None, Some(&g)].map(|g| accumulator.bind(params.ids().map(|id| (id, &sum, g))).unwrap());
    gpu()
        .submit(|encoder| {
            absent.start(encoder).and_then(|()| present.add(encoder)).and_then(|()| absent.add(encoder))
        })
        .unwrap();
    assert_eq!(sum.to_vec::<f32>().unwrap(), [1.0; 1001]);
}
