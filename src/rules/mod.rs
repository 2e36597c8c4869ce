//! The update rules, and the [`Rule`] trait for writing your own.
//!
//! In every rule's equations x is a weight, g its gradient, α the learning rate and t the
//! tensor's step, from 1. State starts at 0. Options keep the names and defaults of `torch.optim`.

mod declaration;
mod number;
#[macro_use]
mod options;
#[macro_use]
mod registry;

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use declaration::{Declaration, Kind};
pub(crate) use declaration::{Field, LARGEST_NUMBER, Structure};
pub use number::{Number, bias_correction, moving_average};

register! {
    sgd: Sgd;
    velocity: Velocity;
    averaged_momentum: AveragedMomentum;
    adagrad: Adagrad;
    rmsprop: RmsProp;
    adadelta: Adadelta;
    adam: Adam, AdamW;
    adamax: Adamax;
    nadam: NAdam;
    radam: RAdam;
    rprop: Rprop;
    asgd: Asgd;
    lion: Lion;
    adan: Adan;
    ademamix: AdEMAMix;
}

/// The most state values that a rule keeps for an element.
pub const MAX_STATE: usize = 4;

/// The arithmetic of one method on one weight, written in WGSL and again in Rust.
///
/// A rule knows nothing of buffers, number formats or threads. Unscaling, clipping, `maximize`,
/// weight decay and the check for non-finite values happen around it. The built-in rules use this
/// same trait; `examples/custom_rule.rs` adds one, and
/// [`conformance::check_rule`](crate::conformance::check_rule) holds the two halves together.
///
/// The WGSL defines `update`, and `prepare` if the Rust does:
///
/// ```wgsl
/// fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f
/// fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32
/// ```
///
/// The structs `Hyper` and `State` and the flags come from the [`Declaration`]. WGSL also has
/// [`moving_average`] and [`bias_correction`], which take a `Decay`. Checkpoints store a rule's
/// fields through serde.
pub trait Rule: Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Names the rule's WGSL, hyperparameters and state.
    fn declare(&self) -> Declaration;

    /// Works out up to four numbers for [`update`](Self::update), once a tensor and step.
    ///
    /// `lr` is the learning rate after scheduling, and `t` counts from 1. `saved` holds the
    /// [declared scalars](Declaration::scalar), which start at 0. The default gives `[lr, 0, 0, 0]`.
    fn prepare(&self, lr: f64, t: f64, saved: &mut [f64; 4]) -> [f64; 4] {
        let _ = (t, saved);
        [lr, 0.0, 0.0, 0.0]
    }

    /// Returns the new weight, and updates `state`, which is in the order declared.
    ///
    /// `k` is what [`prepare`](Self::prepare) returned. Mark it `#[inline(always)]`: only then is
    /// it compiled for the SIMD level chosen at run time.
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N;

    /// Hands `visitor` the concrete rule, so that [`AnyRule`] is matched outside the inner loop.
    #[doc(hidden)]
    fn visit<V: Visitor>(&self, visitor: V) -> V::Output {
        visitor.visit(self)
    }
}

#[doc(hidden)]
pub trait Visitor {
    type Output;
    fn visit<R: Rule>(self, rule: &R) -> Self::Output;
}
