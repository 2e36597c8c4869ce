//! One model and its gradients, trained by the ranks and by one plain optimizer.

use std::iter::zip;
use std::ops::Range;
use std::path::Path;

use bytemuck::{cast_slice, pod_collect_to_vec};
use fusestep::cpu::{self, Weights};
use fusestep::{Checkpoint, Config, Dtype, GuardConfig, LossScale, NAdam, ParamId, Params, Rule, bf16, f16};
use fusestep_mpi::{Job, Model, Optimizer, Place, Result, Step, Tensor};

use crate::launch::Outcome;

/// The first spans several messages, and the last three are shorter than three ranks.
pub const TENSORS: [(&str, usize, Dtype); 7] = [
    ("long", 300_007, Dtype::F32),
    ("bias", 10, Dtype::F32),
    ("brain", 1001, Dtype::Bf16),
    ("half", 77, Dtype::F16),
    ("pair", 2, Dtype::Bf16),
    ("scalar", 1, Dtype::F32),
    ("empty", 0, Dtype::F32),
];

/// At this step the last rank has a NaN, in the first rank's shard.
pub const OVERFLOW_STEP: usize = 2;
/// At this step `bias` has no gradient.
const PARTIAL_STEP: usize = 4;

/// Clips the odd steps, whose gradients are the larger, and changes its loss scale both ways.
pub fn guard() -> Option<GuardConfig> {
    let loss_scale = LossScale::Dynamic { initial: 2.0, growth: 2.0, backoff: 0.5, interval: 3 };
    Some(GuardConfig { loss_scale, ..GuardConfig::clip_norm(300.0) })
}

/// NAdam keeps a scalar for each tensor, which ranks with an empty shard must advance too.
pub fn nadam(ids: &[ParamId]) -> Config<NAdam> {
    let rule = NAdam { lr: 0.05, weight_decay: 0.1, ..Default::default() };
    Config::new(rule).group(NAdam { lr: 0.1, ..Default::default() }, [ids[1], ids[4]]).average(0.5)
}

pub fn place(job: &Job, scene: &str) -> Result<Place> {
    Ok(if scene.contains("gpu") { job.gpu()?.into() } else { Place::Cpu })
}

fn start(tensor: usize, rank: usize) -> Vec<u8> {
    let ((_, len, dtype), mut random) = (TENSORS[tensor], fastrand::Rng::with_seed(rank as u64));
    dtype.encode(&(0..len).map(|_| random.f32() - 0.5).collect::<Vec<_>>())
}

/// Differs on every rank, yet its mean is the same for any number of ranks, and exact in bf16.
fn gradient(tensor: usize, step: usize, rank: usize, ranks: usize) -> Vec<u8> {
    let (_, len, dtype) = TENSORS[tensor];
    let mut random = fastrand::Rng::with_seed((step * TENSORS.len() + tensor) as u64);
    let (side, unit) = ((2 * rank + 1) as f32 - ranks as f32, [1.0 / 64.0, 0.25][step % 2]);
    let element = |_| (f32::from(random.i8(-16..16)) + 0.5 + side * f32::from(random.i8(-8..8))) * unit;
    let mut values: Vec<_> = (0..len).map(element).collect();
    if (tensor, step, rank) == (0, OVERFLOW_STEP, ranks - 1) {
        values[5] = f32::NAN;
    }
    dtype.encode(&values)
}

fn takes_part(tensor: usize, step: usize) -> bool {
    (tensor, step) != (1, PARTIAL_STEP)
}

/// A tensor with room for its gradient.
pub enum Typed {
    F32(Tensor<f32>, Vec<f32>),
    Bf16(Tensor<bf16>, Vec<bf16>),
    F16(Tensor<f16>, Vec<f16>),
}

macro_rules! whatever_the_type {
    ($typed:expr, |$tensor:pat_param, $gradient:pat_param| $body:expr) => {
        match $typed {
            Typed::F32($tensor, $gradient) => $body,
            Typed::Bf16($tensor, $gradient) => $body,
            Typed::F16($tensor, $gradient) => $body,
        }
    };
}

pub struct Sharded<'j, R> {
    job: &'j Job,
    pub optimizer: Optimizer<'j, R>,
    tensors: Vec<Typed>,
}

impl<'j, R: Rule> Sharded<'j, R> {
    pub fn new(
        job: &'j Job,
        config: impl Fn(&[ParamId]) -> Config<R>,
        guard: Option<GuardConfig>,
        place: Place,
    ) -> Result<Self> {
        let mut model = Model::new(job);
        let add = |(tensor, (name, _, dtype))| {
            let start = start(tensor, job.rank());
            match dtype {
                Dtype::F32 => Typed::F32(model.add(name, pod_collect_to_vec(&start)), Vec::new()),
                Dtype::Bf16 => Typed::Bf16(model.add(name, pod_collect_to_vec(&start)), Vec::new()),
                Dtype::F16 => Typed::F16(model.add(name, pod_collect_to_vec(&start)), Vec::new()),
            }
        };
        let tensors: Vec<_> = TENSORS.into_iter().enumerate().map(add).collect();
        let ids: Vec<_> = tensors.iter().map(|it| whatever_the_type!(it, |tensor, _| tensor.id())).collect();
        Ok(Self { job, optimizer: Optimizer::new(model, config(&ids), guard, place)?, tensors })
    }

    pub fn step(&mut self, step: usize) -> Result<Step> {
        for (tensor, typed) in self.tensors.iter_mut().enumerate() {
            let bytes = gradient(tensor, step, self.job.rank(), self.job.ranks());
            whatever_the_type!(typed, |_, values| *values = pod_collect_to_vec(&bytes));
        }
        let given = self.tensors.iter().enumerate().filter(|(tensor, _)| takes_part(*tensor, step));
        self.optimizer.step(given.map(|(_, it)| whatever_the_type!(it, |tensor, g| tensor.gradient(g))))
    }

    pub fn train(&mut self, mut steps: Range<usize>) -> Result<()> {
        steps.try_for_each(|step| self.step(step).map(drop))
    }

    pub fn weights(&self) -> Result<Vec<Vec<u8>>> {
        let bytes = |it: &Typed| {
            Ok(whatever_the_type!(it, |tensor, _| cast_slice(self.optimizer.weights(*tensor)?).to_vec()))
        };
        self.tensors.iter().map(bytes).collect()
    }

    pub fn assert_matches(&mut self, plain: &Plain<R>) -> Outcome {
        assert_weights_match(&self.weights()?, &plain.weights);
        for (typed, id) in zip(&self.tensors, &plain.ids) {
            if let Ok(expected) = plain.optimizer.average(*id) {
                let average = whatever_the_type!(typed, |tensor, _| self.optimizer.average(*tensor)?);
                assert_close("a moving average", &average, expected, 1e-4);
            }
        }
        let (ours, theirs) = (self.optimizer.report()?, plain.optimizer.report());
        assert_eq!(
            (ours.steps_taken, ours.steps_skipped, ours.non_finite, ours.loss_scale),
            (theirs.steps_taken, theirs.steps_skipped, theirs.non_finite, theirs.loss_scale)
        );
        let norm = |norm: Option<f64>| Vec::from_iter(norm.map(|norm| norm as f32));
        assert_close("the norm", &norm(ours.gradient_norm), &norm(theirs.gradient_norm), 1e-5);
        assert_eq!(self.optimizer.loss_scale()?, plain.guard.as_ref().map_or(1.0, cpu::Guard::loss_scale));
        Ok(())
    }
}

/// One process with whole tensors, given the mean gradient.
pub struct Plain<R> {
    pub optimizer: cpu::Optimizer<R>,
    guard: Option<cpu::Guard>,
    ids: Vec<ParamId>,
    pub weights: Vec<Vec<u8>>,
}

impl<R: Rule> Plain<R> {
    pub fn new(config: impl Fn(&[ParamId]) -> Config<R>, guard: Option<GuardConfig>) -> Self {
        let mut params = Params::new();
        let ids = TENSORS.map(|(name, len, dtype)| params.add(name, len as u64, dtype)).to_vec();
        Self {
            optimizer: cpu::Optimizer::new(config(&ids), &params).unwrap(),
            guard: guard.map(|guard| cpu::Guard::new(guard).unwrap()),
            weights: (0..ids.len()).map(|tensor| start(tensor, 0)).collect(),
            ids,
        }
    }

    pub fn train(&mut self, steps: Range<usize>) -> &mut Self {
        for step in steps {
            let gradients: Vec<_> = (0..TENSORS.len()).map(|tensor| gradient(tensor, step, 0, 1)).collect();
            let given = typed(&self.ids, &mut self.weights).enumerate();
            let given =
                given.filter(|(tensor, _)| takes_part(*tensor, step)).map(|(tensor, (id, weights))| {
                    (id, weights, cpu::Gradient::from_bytes(TENSORS[tensor].2, &gradients[tensor]).unwrap())
                });
            match &mut self.guard {
                Some(guard) => guard.step([self.optimizer.on(given).unwrap()]).unwrap(),
                None => self.optimizer.step(given).unwrap(),
            }
        }
        self
    }

    pub fn save(&mut self, path: &Path) {
        self.checkpoint().save(path).unwrap();
    }

    pub fn load(&mut self, path: &Path) -> &mut Self {
        self.checkpoint().load(path).unwrap();
        self
    }

    fn checkpoint(&mut self) -> Checkpoint<'_> {
        let state = self.optimizer.state_with_weights(typed(&self.ids, &mut self.weights)).unwrap();
        match &mut self.guard {
            Some(guard) => Checkpoint::new(state).guard(guard.state()),
            None => Checkpoint::new(state),
        }
    }
}

fn typed<'a>(ids: &'a [ParamId], weights: &'a mut [Vec<u8>]) -> impl Iterator<Item = (ParamId, Weights<'a>)> {
    zip(zip(ids, weights), TENSORS)
        .map(|((id, bytes), (.., dtype))| (*id, Weights::from_bytes(dtype, bytes).unwrap()))
}

/// 16-bit weights may fall on either side of a rounding boundary.
pub fn assert_weights_match(actual: &[Vec<u8>], expected: &[Vec<u8>]) {
    for ((name, _, dtype), (actual, expected)) in zip(TENSORS, zip(actual, expected)) {
        let tolerance = match dtype {
            Dtype::F32 => 1e-5,
            Dtype::Bf16 => bf16::EPSILON.to_f32(),
            Dtype::F16 => f16::EPSILON.to_f32(),
        };
        assert_close(name, &dtype.decode(actual), &dtype.decode(expected), tolerance);
    }
}

fn assert_close(what: &str, actual: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(actual.len(), expected.len(), "the length of {what}");
    for (index, (actual, expected)) in zip(actual, expected).enumerate() {
        let close = (actual - expected).abs() <= tolerance * expected.abs() + 1e-5;
        assert!(close, "element {index} of {what} is {actual}, not {expected}");
    }
}
