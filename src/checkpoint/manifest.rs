//! What a checkpoint says about itself, and the names of its arrays.

use std::collections::BTreeMap;

use safetensors::Dtype as FileDtype;
use serde::{Deserialize, Serialize};

use crate::formats::{Layout, Plane};
use crate::guard::Scaler;
use crate::rules::Structure;
use crate::state::{Field, SavedSettings};
use crate::{Dtype, Error, GuardConfig, Report, Result, StateFormat};

/// The version of the format that this release writes.
pub const VERSION: u64 = 2;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub version: u64,
    pub optimizers: Vec<SavedOptimizer>,
    pub guard: Option<SavedGuard>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedOptimizer {
    pub settings: SavedSettings,
    pub format: StateFormat,
    #[serde(default)]
    pub report: Report,
    pub tensors: BTreeMap<String, SavedTensor>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedTensor {
    pub len: u64,
    pub dtype: Dtype,
    pub group: usize,
    pub steps: u64,
    #[serde(default)]
    pub scalars: BTreeMap<String, f64>,
    /// In version 1, the unit of compact means.
    #[serde(default, skip_serializing)]
    pub ratio_scale: f32,
    /// Whether the moving average has a value yet.
    #[serde(default)]
    pub started: bool,
    /// The elements that the file holds, if not all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<(u64, u64)>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct SavedGuard {
    pub config: GuardConfig,
    pub scaler: Scaler,
}

impl Manifest {
    pub fn parse(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |error| Error::Checkpoint(format!("its description is damaged: {error}"));
        match serde_json::from_str::<Versioned>(json).map_err(damaged)?.version {
            1..=VERSION => serde_json::from_str(json).map_err(damaged),
            0 => Err(Error::Checkpoint("there is no format version 0".into())),
            newer => Err(Error::Checkpoint(format!(
                "its format version {newer} is newer than this release's {VERSION}; upgrade fusestep"
            ))),
        }
    }
}

impl SavedTensor {
    pub fn held(&self) -> std::ops::Range<u64> {
        self.shard.map_or(0..self.len, |(start, end)| start..end)
    }
}

/// The name and type in the file of each of a field's arrays.
pub(super) fn arrays(
    field: Field,
    tensor: &str,
    structure: &Structure,
    layout: &Layout,
) -> Vec<(String, FileDtype)> {
    let slot = |slot: usize| structure.slots[slot].0;
    let plane = |plane: &Plane| match *plane {
        Plane::F32(index) => (format!("state/{}/{tensor}", slot(index)), FileDtype::F32),
        Plane::Bf16(index) => (format!("state/{}/{tensor}", slot(index)), FileDtype::BF16),
        Plane::Moments(_) => (format!("moments/{tensor}"), FileDtype::U16),
        Plane::Ratio => (format!("ratio/{tensor}"), FileDtype::I8),
        Plane::Remainder => (format!("remainder/{tensor}"), FileDtype::I16),
    };
    let weights = match layout.weights {
        Dtype::F32 => FileDtype::F32,
        Dtype::Bf16 => FileDtype::BF16,
        Dtype::F16 => FileDtype::F16,
    };
    match field {
        Field::Planes => layout.planes.iter().map(plane).collect(),
        Field::Weights => vec![(format!("param/{tensor}"), weights)],
        Field::Average => vec![(format!("average/{tensor}"), FileDtype::F32)],
    }
}

/// The tensor that an array belongs to.
#[cfg(not(target_family = "wasm"))]
pub(super) fn owner(array: &str) -> Option<&str> {
    let (kind, rest) = array.split_once('/')?;
    if kind == "state" { Some(rest.split_once('/')?.1) } else { Some(rest) }
}
