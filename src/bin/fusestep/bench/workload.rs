//! One configuration to time.

use std::collections::HashMap;

use anyhow::Result;
use fusestep::conformance::{Case, Packing, Place};
use fusestep::{AnyRule, Config, Dtype, Gpu, GuardConfig, Launch, Params, StateFormat};
use serde::{Deserialize, Serialize, Serializer};

use super::timing::{self, Holds};
use crate::values::Method;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Packed,
    Separate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Model {
    Gpt2,
    Resnet50,
    Minilm,
}

impl Model {
    pub fn sizes(self) -> Vec<u64> {
        let all: HashMap<Self, Vec<u64>> =
            serde_json::from_str(include_str!("../../../../data/model-sizes.json")).expect("valid sizes");
        all[&self].clone()
    }
}

#[derive(Serialize)]
pub struct Workload {
    pub method: &'static str,
    pub size: u64,
    pub tensors: usize,
    pub model: Option<Model>,
    pub weights: Dtype,
    pub state: StateFormat,
    pub layout: Layout,
    pub clip: bool,
    pub rebind: bool,
    #[serde(serialize_with = "launch_as_pair")]
    pub launch: Option<Launch>,
    /// With its options, so that a peer can run the same.
    pub rule: AnyRule,
    #[serde(skip)]
    pub sizes: Vec<u64>,
}

fn launch_as_pair<S: Serializer>(launch: &Option<Launch>, serializer: S) -> Result<S::Ok, S::Error> {
    launch.map(|launch| [launch.workgroup_size, launch.units]).serialize(serializer)
}

#[derive(Clone, Copy, Serialize)]
pub struct Figures {
    /// The median wall time of a step: on a GPU, recording, submit and wait.
    pub ms: f64,
    /// The median time between timestamps, where the GPU has them.
    pub kernel_ms: Option<f64>,
    pub bytes_per_param: f64,
    /// By kernel time where there is one.
    pub gb_per_s: f64,
    pub dispatches: usize,
    /// Against the reference, in the steps before the timed ones.
    pub error: f64,
    /// Weights, gradients and state.
    pub resident_bytes: u64,
}

impl Workload {
    pub fn new(Method { name: method, rule }: Method, sizes: Vec<u64>) -> Self {
        let (size, tensors) = (sizes.iter().sum(), sizes.len());
        let (weights, state, layout) = (Dtype::F32, StateFormat::Full, Layout::Packed);
        Self {
            method,
            size,
            tensors,
            model: None,
            weights,
            state,
            layout,
            clip: false,
            rebind: false,
            launch: None,
            rule,
            sizes,
        }
    }

    pub fn label(&self) -> String {
        let parts = [
            Some(self.method.to_owned()),
            (self.weights != Dtype::F32).then(|| self.weights.to_string()),
            (self.state != StateFormat::Full).then(|| self.state.to_string()),
            self.model.map(|model| format!("{model:?}").to_lowercase()),
            (self.tensors > 1).then(|| format!("{} {:?}", self.tensors, self.layout).to_lowercase()),
            self.clip.then(|| "clipped".to_owned()),
            self.launch.map(|launch| format!("{}x{}", launch.workgroup_size, launch.units)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// Verifies the step on `gpu`, or else on the CPU, and then times it.
    pub async fn measure(&self, gpu: Option<&Gpu>) -> Result<Figures> {
        let mut params = Params::new();
        let ids: Vec<_> = self
            .sizes
            .iter()
            .enumerate()
            .map(|(index, &len)| params.add(index.to_string(), len, self.weights))
            .collect();
        let config = self.launch.into_iter().fold(Config::new(self.rule).state(self.state), Config::launch);
        let footprint = config.footprint(&params)?;
        let mut case = Case::new(self.label(), config, params);
        case.packing = if self.layout == Layout::Packed && self.tensors > 1 {
            Packing::Packed { gap: 0 }
        } else {
            Packing::Separate
        };
        case.guard = self.clip.then(|| GuardConfig::clip_norm(1.0));
        (case.steps, case.awkward, case.thorough) = (2, false, false);
        let (error, mut rig) = case.run(gpu.map_or(Place::Cpu, Place::Gpu)).await?;

        let mut dispatches = 0;
        let times = match gpu {
            Some(gpu) => timing::on_gpu(gpu, |encoder, stopwatch| {
                if self.rebind {
                    rig.set_present(ids.iter().copied());
                }
                rig.record_in_pass(&mut stopwatch.pass(encoder, Holds::Both)).map(|count| dispatches = count)
            })?,
            None => timing::on_cpu(|| rig.step().map(drop))?,
        };
        let moved = (footprint.moved + if self.clip { footprint.gradients } else { 0 }) as f64;
        Ok(Figures {
            ms: times.ms,
            kernel_ms: times.kernel_ms,
            bytes_per_param: moved / self.size as f64,
            gb_per_s: times.gb_per_s(moved),
            dispatches,
            error,
            resident_bytes: footprint.state + footprint.tensors,
        })
    }
}
