use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{Config, Dtype, Optimizer, Params, StateFormat, cpu};

use crate::common::*;

#[test]
fn every_length_at_every_offset_leaves_its_neighbours_alone() {
    // Each tensor has a slot of 256 f32, in which it starts at the offset.
    let (gpu, mut params) = (gpu(), Params::new());
    let ids: Vec<_> = (0..=130).map(|len| params.add(len.to_string(), len, Dtype::F32)).collect();
    for offset in 0..=64 {
        let (weights, gradient) = (buffer(gpu, &[1.0; 131 * 256]), buffer(gpu, &[1.0; 131 * 256]));
        let bytes = |len: u64| (len * 256 + offset) * 4..(len * 256 + offset + len) * 4;
        let mut adam = Optimizer::new(gpu.device(), adam(), &params).unwrap();
        let binding = adam
            .bind(
                (0..).zip(&ids).map(|(len, &id)| (id, weights.slice(bytes(len)), gradient.slice(bytes(len)))),
            )
            .unwrap();
        gpu.submit(|encoder| adam.step(encoder, &binding)).unwrap();
        let expected: Vec<_> =
            (0..131 * 256).map(|at| if bytes(at / 256).contains(&(at * 4)) { 0.9 } else { 1.0 }).collect();
        assert_close(&contents(gpu, weights.slice(..)), &expected, 1e-6);
    }
}

#[test]
fn every_length_at_every_offset_on_the_cpu() {
    for (len, offset) in (0..=130).flat_map(|len| (0..=64).map(move |offset| (len, offset))) {
        let (mut x, g) = ([1.0f32; 256], [1.0f32; 256]);
        let mut adam = cpu::Optimizer::new(adam(), &Params::vector(len as u64)).unwrap();
        adam.step_vector(&mut x[offset..][..len], &g[..len]).unwrap();
        let expected: Vec<_> =
            (0..256).map(|at| if (offset..offset + len).contains(&at) { 0.9 } else { 1.0 }).collect();
        assert_close(&x, &expected, 1e-6);
        assert_eq!(adam.report().non_finite, 0);
    }
}

#[test]
fn empty_tensors_first_last_and_among_others() {
    for place in [Place::Gpu(gpu()), Place::Gpu(tiny()), Place::Cpu] {
        let mut params = Params::new();
        let tensors: Vec<_> = (0..103)
            .map(|index| if index % 51 == 0 { 0 } else { 5 })
            .enumerate()
            .map(|(index, len)| (params.add(index.to_string(), len, Dtype::F32), len))
            .collect();
        let mut rig =
            block_on(Rig::new(place, adam().into(), &params, None, Packing::Packed { gap: 0 })).unwrap();
        for &(id, _) in &tensors {
            block_on(rig.set_weights(id, &[1.0])).unwrap();
            block_on(rig.set_gradient(id, &[1.0])).unwrap();
        }
        rig.step().unwrap();
        for (id, len) in tensors {
            assert_close(&block_on(rig.weights(id, 0..len)).unwrap(), &vec![0.9; len as usize], 1e-6);
        }
    }
}

#[test]
fn an_optimizer_with_no_elements_steps() {
    for place in places() {
        let mut one = One::with(place, adam(), 0, Dtype::F32, Some(fusestep::GuardConfig::clip_norm(1.0)));
        let report = one.step(&[]).report();
        assert_eq!((report.steps_taken, report.gradient_norm), (1, Some(0.0)));
    }
}

#[test]
fn how_a_vector_is_cut_does_not_change_its_bits() {
    for (dtype, format) in [(Dtype::F32, StateFormat::Full), (Dtype::Bf16, StateFormat::Compact)] {
        let [whole, cut] = [gpu(), tiny()].map(|gpu| {
            let mut one = One::with(Place::Gpu(gpu), Config::new(adam()).state(format), 50_003, dtype, None);
            one.set(&noise(0, 50_003)).step(&noise(1, 50_003)).step(&noise(2, 50_003)).x()
        });
        assert_eq!(whole, cut);
    }
}

#[test]
fn the_number_of_threads_does_not_change_the_bits() {
    let [one, many] = [1, 5].map(|threads| {
        rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap().install(|| {
            let config = Config::new(adam()).state(StateFormat::Minimal);
            let mut one = One::with(
                Place::Cpu,
                config,
                1_000_003,
                Dtype::Bf16,
                Some(fusestep::GuardConfig::clip_norm(1.0)),
            );
            (one.step(&noise(1, 9973)).step(&noise(2, 9973)).x(), one.report())
        })
    });
    assert_eq!(one, many);
}

/// Rewriting a neighbour's bytes with their old values shows only as a race, so neighbours in memory
/// are far apart in the dispatch, where different threads run them at once.
#[test]
fn tensors_that_touch_do_not_race() {
    let (gpu, mut params) = (gpu(), Params::new());
    let ids: Vec<_> = (0..4000).map(|index| params.add(index.to_string(), 1, Dtype::F32)).collect();
    let (weights, gradient) = (buffer(gpu, &[0.0; 4000]), buffer(gpu, &[1.0]));
    let mut sgd =
        Optimizer::new(gpu.device(), fusestep::Sgd { lr: 1.0, ..Default::default() }, &params).unwrap();
    let tensor = |(index, &id): (u64, &_)| {
        (id, weights.slice((index % 2000 * 2 + index / 2000) * 4..).slice(..4), &gradient)
    };
    let binding = sgd.bind((0..).zip(&ids).map(tensor)).unwrap();
    gpu.submit(|encoder| (0..500).try_for_each(|_| sgd.step(encoder, &binding))).unwrap();
    assert_close(&contents(gpu, weights.slice(..)), &[-500.0; 4000], 0.0);
}
