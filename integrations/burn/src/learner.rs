//! Carries an [`Optimizer`] through Burn's `Learner`, which holds only a `ModuleOptimizer`.
//!
//! That type is opaque and calls its optimizers a tensor at a time. So [`optimize`] steps one
//! stand-in parameter through it, and the carrier inside answers by handing itself over. The
//! stand-in's "state" is the whole checkpoint, which is how the learner saves and restores it.

use std::cell::Cell;
use std::io::Cursor;
use std::sync::{Arc, Mutex, MutexGuard};

use burn::lr_scheduler::module_lr_scheduler::ModuleLearningRate;
use burn::module::{Module, Param, ParamGroup, ParamId};
use burn::optim::{
    DynOptimizer, DynState, GradientsParams, LearningRate, ModuleOptimizer, SgdConfig, StateSink, StateSource,
};
use burn::tensor::kind::BridgeTensor;
use burn::tensor::{DType, Device, Tensor, TensorData};

use crate::{Optimizer, Result};

const STAND_IN_ID: u64 = 0;
const CHECKPOINT_KEY: &str = "fusestep";

/// The body of `TrainStep::optimize` for a model that a `Learner` trains with an [`Optimizer`].
///
/// ```text
/// fn optimize(self, optim: &mut ModuleOptimizer, lr: ModuleLearningRate, grads: GradientsParams) -> Self {
///     fusestep_burn::optimize(self, optim, lr, grads)
/// }
/// ```
///
/// Then pass `optimizer.into()` to `Learner::new`. One of Burn's own optimizers works there too.
///
/// # Panics
///
/// Where [`Optimizer::step`] returns an error, since a `Learner` takes none.
pub fn optimize<M: Module>(
    mut model: M,
    optim: &mut ModuleOptimizer,
    lr: ModuleLearningRate,
    grads: GradientsParams,
) -> M {
    let Some(carrier) = model.devices().first().and_then(|device| Carrier::inside(optim, device)) else {
        return optim.step(lr, model, grads);
    };
    assert!(
        !optim.has_gradient_clipping(),
        "fusestep: clip with `OptimizerConfig`, not with `ModuleOptimizer`"
    );
    or_panic(carrier.lock().step(lr, &mut model, grads));
    model
}

/// For `Learner::new`; see [`optimize`]. Clones of the result share one state.
impl From<Optimizer> for ModuleOptimizer {
    fn from(optimizer: Optimizer) -> Self {
        // Only a group takes a `DynOptimizer`, and this one leaves nothing to the SGD.
        let carrier = Carrier(Arc::new(Mutex::new(optimizer)));
        SgdConfig::new().init().with_group(ParamGroup::all(), carrier, None)
    }
}

#[derive(Default)]
enum Handover {
    #[default]
    Idle,
    Asked,
    Answered(Carrier),
}

thread_local! {
    static HANDOVER: Cell<Handover> = Cell::default();
}

#[derive(Clone)]
struct Carrier(Arc<Mutex<Optimizer>>);

impl Carrier {
    fn inside(optim: &mut ModuleOptimizer, device: &Device) -> Option<Self> {
        let (id, tensor) = (ParamId::from(STAND_IN_ID), Tensor::<1>::empty([1], &device.clone().inner()));
        let mut grads = GradientsParams::new();
        grads.register(id, tensor.clone());
        HANDOVER.set(Handover::Asked);
        optim.step(0.0, Param::initialized(id, tensor.autodiff()), grads);
        match HANDOVER.take() {
            Handover::Answered(carrier) => Some(carrier),
            Handover::Idle | Handover::Asked => None,
        }
    }

    fn lock(&self) -> MutexGuard<'_, Optimizer> {
        self.0.lock().expect("fusestep: an earlier use of this optimizer panicked")
    }
}

impl DynOptimizer for Carrier {
    fn step_dyn(
        &self,
        rank: usize,
        _: LearningRate,
        stand_in: BridgeTensor,
        _: BridgeTensor,
        _: Option<DynState>,
    ) -> (BridgeTensor, Option<DynState>) {
        assert!(
            matches!(HANDOVER.take(), Handover::Asked),
            "fusestep steps a whole module on one device: call `fusestep_burn::optimize` in `TrainStep::optimize`"
        );
        HANDOVER.set(Handover::Answered(self.clone()));
        (stand_in, Some(DynState::create((), rank)))
    }

    fn to_device_dyn(&self, state: DynState, _: &Device) -> DynState {
        state
    }

    fn state_flatten(&self, prefix: &str, _: &DynState, out: &mut StateSink) {
        let mut bytes = Vec::new();
        or_panic(self.lock().checkpoint().write(Cursor::new(&mut bytes)));
        let shape = [bytes.len()];
        out.push_tensor(prefix, CHECKPOINT_KEY, TensorData::from_bytes_vec(bytes, shape, DType::U8));
    }

    fn state_unflatten(
        &self,
        rank: usize,
        prefix: &str,
        source: &mut StateSource,
        _: &Device,
    ) -> Option<DynState> {
        // `None` would tell Burn to go on silently with fresh state.
        let saved = source.take_tensor(prefix, CHECKPOINT_KEY);
        let saved = saved.expect("fusestep: this optimizer record was saved by another optimizer");
        or_panic(self.lock().checkpoint().read(Cursor::new(saved.as_bytes())));
        Some(DynState::create((), rank))
    }
}

fn or_panic<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| panic!("fusestep: {error}"))
}
