//! How far a compact format's step is from the same rule's with full state. The tests use it too.

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{AnyRule, Config, Dtype, Params, StateFormat};
use pollster::block_on;

/// Gaussian gradients, each element with a scale of its own.
#[derive(Clone, Copy)]
pub struct Gradients {
    /// Scales are `scale`·e^(`spread`·N(0, 1)).
    pub scale: f32,
    pub spread: f32,
    /// The mean, as a share of the noise.
    pub drift: f32,
    /// An element has a gradient once in so many steps.
    pub rarity: usize,
    /// Multiplies all gradients after the first third of the steps.
    pub later: f32,
}

pub const DENSE: Gradients = Gradients { scale: 1.0, spread: 1.0, drift: 0.0, rarity: 1, later: 1.0 };

pub const FORMATS: [(Dtype, StateFormat); 3] = [
    (Dtype::F32, StateFormat::Compact),
    (Dtype::Bf16, StateFormat::Compact),
    (Dtype::Bf16, StateFormat::Minimal),
];

pub struct Quality {
    /// ‖step − full step‖ / ‖full step‖.
    pub error: f64,
    /// How much longer the step is along the full step.
    pub bias: f64,
}

fn gaussian(random: &mut fastrand::Rng) -> f32 {
    (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos()
}

/// Measures over the last 100 of `steps`.
pub fn measure(
    place: Place<'_>,
    rule: impl Into<AnyRule>,
    (dtype, format): (Dtype, StateFormat),
    gradients: Gradients,
    len: usize,
    steps: usize,
) -> Quality {
    let (rule, mut params) = (rule.into(), Params::new());
    let id = params.add("x", len as u64, dtype);
    let mut rigs = [(place, format), (Place::Cpu, StateFormat::Full)].map(|(place, format)| {
        block_on(Rig::new(place, Config::new(rule).state(format), &params, None, Packing::Separate)).unwrap()
    });
    let mut random = fastrand::Rng::with_seed(0);
    let scales: Vec<_> =
        (0..len).map(|_| gradients.scale * (gradients.spread * gaussian(&mut random)).exp()).collect();
    let pool: Vec<_> = (0..len + (1 << 18)).map(|_| gaussian(&mut random)).collect();

    let (mut errors, mut along, mut sizes) = (0.0, 0.0, 0.0);
    for step in 0..steps {
        let factor = if 3 * step < steps { 1.0 } else { gradients.later };
        let mut gradient: Vec<_> = scales
            .iter()
            .zip(&pool[random.usize(..1 << 18)..])
            .map(|(scale, noise)| factor * scale * (noise + gradients.drift))
            .collect();
        if gradients.rarity > 1 {
            gradient.iter_mut().filter(|_| random.usize(..gradients.rarity) != 0).for_each(|g| *g = 0.0);
        }
        let measured = step + 100 >= steps;
        let [actual, full] = rigs.each_mut().map(|rig| {
            block_on(rig.set_gradient(id, &gradient)).unwrap();
            if measured {
                // From 0, the new weight is the step itself.
                rig.state().unwrap().set_weights(id, 0, &vec![0.0; len]).unwrap();
            }
            rig.step().unwrap();
            block_on(rig.weights(id, 0..if measured { len as u64 } else { 0 })).unwrap()
        });
        for (actual, full) in actual.into_iter().zip(full) {
            (errors, along, sizes) =
                (errors + (actual - full).powi(2), along + actual * full, sizes + full * full);
        }
    }
    Quality { error: (errors / sizes).sqrt(), bias: along / sizes - 1.0 }
}
