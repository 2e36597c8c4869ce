//! The moving average of frozen, skipped and damaged tensors, and its swap with the weights.

use fusestep::{
    Adam, Config, Dtype, Gpu, Guard, GuardConfig, LossScale, Optimizer, ParamId, Params, StateFormat, cpu,
    wgpu,
};

use crate::common::*;

/// Two like tensors under a guard that skips. On a GPU one is misaligned, and both have 2 bytes after them.
struct Pair {
    ids: [ParamId; 2],
    dtype: Dtype,
    len: usize,
    place: Where,
}

enum Where {
    Gpu { gpu: &'static Gpu, adam: Box<Optimizer<Adam>>, guard: Box<Guard>, buffers: [wgpu::Buffer; 2] },
    Cpu { adam: Box<cpu::Optimizer<Adam>>, guard: cpu::Guard, weights: [Vec<u32>; 2] },
}

const STARTS: [u64; 2] = [16, 4];

/// Words, for their alignment, that start with `values`.
fn words(dtype: Dtype, values: &[f32]) -> Vec<u32> {
    let mut bytes = dtype.encode(values);
    bytes.resize(bytes.len() / 4 * 4 + 4, 0x5a);
    bytemuck::pod_collect_to_vec(&bytes)
}

impl Pair {
    fn each(dtype: Dtype, format: StateFormat, len: usize) -> [Self; 3] {
        let mut params = Params::new();
        let ids = ["a", "b"].map(|name| params.add(name, len as u64, dtype));
        let config = Config::new(adam()).state(format).average(0.5);
        let skipping = GuardConfig { loss_scale: LossScale::Fixed(1.0), ..Default::default() };
        let on = |gpu: &'static Gpu| Where::Gpu {
            gpu,
            adam: Box::new(Optimizer::new(gpu.device(), config.clone(), &params).unwrap()),
            guard: Box::new(Guard::new(gpu.device(), skipping).unwrap()),
            buffers: [(); 2].map(|()| {
                gpu.device().create_buffer(&wgpu::BufferDescriptor {
                    label: None,
                    size: 4 * len as u64 + 32,
                    usage: wgpu::BufferUsages::STORAGE
                        | wgpu::BufferUsages::COPY_SRC
                        | wgpu::BufferUsages::COPY_DST,
                    mapped_at_creation: false,
                })
            }),
        };
        let adam = Box::new(cpu::Optimizer::new(config.clone(), &params).unwrap());
        let on_cpu =
            Where::Cpu { adam, guard: cpu::Guard::new(skipping).unwrap(), weights: Default::default() };
        [on(gpu()), on(tiny()), on_cpu].map(|place| {
            let mut pair = Self { ids, dtype, len, place };
            (0..2).for_each(|tensor| pair.set(tensor, &[1.0]));
            pair
        })
    }

    fn repeated(&self, pattern: &[f32]) -> Vec<u32> {
        words(self.dtype, &pattern.iter().copied().cycle().take(self.len).collect::<Vec<_>>())
    }

    fn set(&mut self, tensor: usize, pattern: &[f32]) {
        let values = self.repeated(pattern);
        match &mut self.place {
            Where::Gpu { gpu, buffers, .. } => {
                gpu.queue().write_buffer(&buffers[tensor], STARTS[tensor], bytemuck::cast_slice(&values))
            }
            Where::Cpu { weights, .. } => weights[tensor] = values,
        }
    }

    /// With the bytes that follow them.
    fn bytes(&self, tensor: usize) -> Vec<u8> {
        match &self.place {
            Where::Gpu { gpu, buffers, .. } => {
                let slice =
                    buffers[tensor].slice(STARTS[tensor]..).slice(..4 * self.repeated(&[0.0]).len() as u64);
                gpu.submit(|encoder| gpu.read_back(encoder, slice)).unwrap().wait().unwrap()
            }
            Where::Cpu { weights, .. } => bytemuck::cast_slice(&weights[tensor]).to_vec(),
        }
    }

    fn weights(&self, tensor: usize) -> Vec<f32> {
        self.dtype.decode(&self.bytes(tensor))[..self.len].to_vec()
    }

    fn average(&self, tensor: usize) -> fusestep::Result<Vec<f32>> {
        Ok(match &self.place {
            Where::Gpu { gpu, adam, .. } => {
                adam.average(self.ids[tensor])?.into_iter().flat_map(|slice| contents(gpu, slice)).collect()
            }
            Where::Cpu { adam, .. } => adam.average(self.ids[tensor])?.to_vec(),
        })
    }

    /// Steps the first tensors, one for each gradient's pattern; or else swaps the average in or out.
    fn run(&mut self, gradients: &[Option<&[f32]>], swap_in: Option<bool>) -> fusestep::Result<()> {
        let gradients: Vec<_> =
            gradients.iter().map(|pattern| pattern.map(|pattern| self.repeated(pattern))).collect();
        let (ids, dtype, size) = (self.ids, self.dtype, self.len * self.dtype.size());
        match &mut self.place {
            Where::Gpu { gpu, adam, guard, buffers } => {
                let upload = |words: &Vec<u32>| {
                    let usage = wgpu::BufferUsages::STORAGE;
                    let descriptor = wgpu::util::BufferInitDescriptor {
                        label: None,
                        contents: bytemuck::cast_slice(words),
                        usage,
                    };
                    wgpu::util::DeviceExt::create_buffer_init(gpu.device(), &descriptor)
                };
                let gradients: Vec<_> = gradients.iter().map(|words| words.as_ref().map(upload)).collect();
                let tensors = adam.bind(gradients.iter().enumerate().map(|(tensor, gradient)| {
                    let weights = buffers[tensor].slice(STARTS[tensor]..STARTS[tensor] + size as u64);
                    (ids[tensor], weights, gradient.as_ref().map(|buffer| buffer.slice(..size as u64)))
                }))?;
                gpu.submit(|encoder| match swap_in {
                    None => guard.step(encoder, [adam.on(&tensors)?]).map(drop),
                    Some(true) => adam.swap_in_average(encoder, &tensors),
                    Some(false) => adam.swap_out_average(encoder, &tensors),
                })
            }
            Where::Cpu { adam, guard, weights } => {
                let weights = weights.iter_mut().map(|words| {
                    cpu::Weights::from_bytes(dtype, &mut bytemuck::cast_slice_mut(words)[..size]).unwrap()
                });
                let weights = ids.into_iter().zip(weights).take(gradients.len());
                let gradients = gradients.iter().map(|words| match words {
                    Some(words) => {
                        cpu::Gradient::from_bytes(dtype, &bytemuck::cast_slice(words)[..size]).unwrap()
                    }
                    None => cpu::Gradient::NONE,
                });
                match swap_in {
                    None => guard.step([adam.on(weights.zip(gradients).map(|((id, x), g)| (id, x, g)))?]),
                    Some(true) => adam.swap_in_average(weights),
                    Some(false) => adam.swap_out_average(weights),
                }
            }
        }
    }

    fn step(&mut self, gradients: &[Option<&[f32]>]) {
        self.run(gradients, None).unwrap();
    }

    fn swap(&mut self, into: bool) {
        self.run(&[None, None], Some(into)).unwrap();
    }
}

const ONES: Option<&[f32]> = Some(&[1.0]);

#[test]
fn a_frozen_tensors_average_starts_at_its_weights_and_follows_them() {
    for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
        for mut pair in Pair::each(dtype, StateFormat::Full, 9001) {
            pair.set(1, &[3.0, -0.5, 0.25]);
            let frozen = pair.bytes(1);
            pair.step(&[ONES, None]);
            assert_eq!((pair.average(1).unwrap(), pair.bytes(1)), (pair.weights(1), frozen));

            pair.set(1, &[5.0, 0.5, 0.25]);
            pair.step(&[Some(&[f32::NAN]), None]);
            pair.step(&[ONES, None]);
            assert_eq!(pair.average(1).unwrap()[8997..], [4.0, 0.0, 0.25, 4.0]);
            // Its first real step is still Adam's first.
            pair.step(&[None, ONES]);
            assert_close(&pair.weights(1)[..1], &[4.9], 0.01);
            assert_close(&pair.average(0).unwrap()[9000..], &[0.825], 0.002);
        }
    }
}

#[test]
fn an_average_that_has_not_started_is_never_handed_out() {
    for mut pair in Pair::each(Dtype::F32, StateFormat::Full, 70) {
        assert_refused(pair.average(0), &["`a`", "not started", "frozen"]);
        // A GPU's host cannot know of the skip, so there the average must be the weights.
        pair.step(&[Some(&[f32::NAN])]);
        match pair.place {
            Where::Gpu { .. } => assert_eq!(pair.average(0).unwrap(), [1.0; 70]),
            Where::Cpu { .. } => assert_refused(pair.average(0), &["not started"]),
        }
        pair.step(&[ONES]);
        assert_close(&pair.average(0).unwrap(), &[0.9; 70], 1e-6);
        assert_refused(pair.average(1), &["`b`", "not started"]);
        pair.swap(true);
        assert_eq!(pair.weights(1), [1.0; 70]);
    }
}

#[test]
fn a_weight_that_is_not_finite_for_a_while_leaves_the_average_sound() {
    for dtype in [Dtype::F32, Dtype::F16] {
        for mut pair in Pair::each(dtype, StateFormat::Full, 70) {
            for weights in [[f32::NAN, 2.0], [4.0, f32::INFINITY], [2.0, 4.0]] {
                (0..2).for_each(|tensor| pair.set(tensor, &weights));
                pair.step(&[Some(&[0.0]), None]);
            }
            assert_eq!([0, 1].map(|tensor| pair.average(tensor).unwrap()), [[3.0; 70]; 2]);
        }
    }
}

#[test]
fn a_swap_shows_the_average_and_then_restores_every_bit() {
    for (dtype, format) in formats() {
        for (mut pair, mut unswapped) in
            Pair::each(dtype, format, 9001).into_iter().zip(Pair::each(dtype, format, 9001))
        {
            let train = |pair: &mut Pair, seed| {
                // Every third weight has no gradient, and stays an f16 subnormal.
                let gradient: Vec<_> = noise(seed, 99).chunks(3).flat_map(|g| [g[0], g[1], 0.0]).collect();
                pair.step(&[Some(&gradient), Some(&gradient)]);
            };
            for pair in [&mut pair, &mut unswapped] {
                (0..2).for_each(|tensor| pair.set(tensor, &[1.0, -0.01, 3e-7]));
                (0..3).for_each(|seed| train(pair, seed));
            }
            let all = |pair: &Pair| [0, 1].map(|tensor| (pair.bytes(tensor), pair.average(tensor).unwrap()));
            let before = all(&pair);
            pair.swap(true);
            pair.swap(true);
            for (tensor, (bytes, average)) in before.iter().enumerate() {
                let nearest = dtype.decode(&dtype.encode(average));
                let mut each = pair.weights(tensor).into_iter().zip(nearest).zip(average);
                assert!(each.all(|((x, nearest), average)| (x - average).abs() <= (nearest - average).abs()));
                assert_eq!(pair.bytes(tensor).last_chunk::<2>(), bytes.last_chunk());
            }
            assert_refused(pair.run(&[ONES], None), &["`a`", "swap_out_average"]);
            assert_refused(pair.average(1), &["`b`", "swap_out_average"]);
            pair.swap(false);
            pair.swap(false);
            assert!(all(&pair) == before, "{dtype} {format}");
            train(&mut pair, 3);
            train(&mut unswapped, 3);
            assert!(all(&pair) == all(&unswapped), "{dtype} {format}");
        }
    }
}

#[test]
fn a_swap_needs_an_average_and_a_dropped_encoder_changes_nothing() {
    let (x, g) = (gpu().vector(&[1.0f32; 9]).unwrap(), gpu().vector(&[1.0f32; 9]).unwrap());
    assert_refused(gpu().optimizer(adam(), &x, &g).unwrap().swap_in_average(), &["Config::average"]);

    let params = Params::vector(9);
    let mut adam = Optimizer::new(gpu().device(), Config::new(adam()).average(0.5), &params).unwrap();
    let tensors = adam.bind(params.ids().map(|id| (id, &x, &g))).unwrap();
    let (id, dropped) =
        (params.id("x").unwrap(), || gpu().device().create_command_encoder(&Default::default()));
    adam.step(&mut dropped(), &tensors).unwrap();
    assert_refused(adam.average(id), &["not started"]);
    gpu().submit(|encoder| adam.step(encoder, &tensors)).unwrap();
    adam.swap_in_average(&mut dropped(), &tensors).unwrap();
    gpu().submit(|encoder| adam.step(encoder, &tensors)).unwrap();

    gpu().submit(|encoder| adam.swap_in_average(encoder, &tensors)).unwrap();
    adam.swap_out_average(&mut dropped(), &tensors).unwrap();
    assert_refused(gpu().submit(|encoder| adam.step(encoder, &tensors)), &["swap_out_average"]);
    assert_close(&x.to_vec::<f32>().unwrap(), &[0.85; 9], 1e-6);
    gpu().submit(|encoder| adam.swap_out_average(encoder, &tensors)).unwrap();
    assert_close(&x.to_vec::<f32>().unwrap(), &[0.8; 9], 1e-6);
}

#[test]
fn a_swap_leaves_a_mask_of_infinities_in_place() {
    for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
        for mut pair in Pair::each(dtype, StateFormat::Full, 3) {
            for weights in [[f32::NEG_INFINITY, 2.0, 2.0], [f32::NEG_INFINITY, f32::NEG_INFINITY, 4.0]] {
                pair.set(0, &weights);
                pair.step(&[None]);
            }
            let before = (pair.bytes(0), pair.average(0).unwrap()[1..].to_vec());
            pair.swap(true);
            assert_eq!(pair.weights(0), [f32::NEG_INFINITY, f32::NEG_INFINITY, 3.0]);
            pair.swap(false);
            assert_eq!((pair.bytes(0), pair.average(0).unwrap()[1..].to_vec()), before);
        }
    }
}
