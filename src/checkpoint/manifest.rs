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
    pub report: Option<Report>,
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ratio_scale: Option<f32>,
    /// Whether the moving average has a value yet.
    #[serde(default)]
    pub started: bool,
    /// The elements that the file holds, if not all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard: Option<(u64, u64)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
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

impl SavedOptimizer {
    /// Without a report, the run has come as far as its furthest tensor.
    pub fn report(&self) -> Report {
        let furthest = || self.tensors.values().map(|tensor| tensor.steps).max().unwrap_or(0);
        self.report.unwrap_or_else(|| Report { steps_taken: furthest(), ..Report::default() })
    }
}

impl SavedTensor {
    pub fn held(&self) -> std::ops::Range<u64> {
        self.shard.map_or(0..self.len, |(start, end)| start..end)
    }
}

/// What one of a tensor's arrays holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role<'a> {
    Weights,
    Average,
    Value(&'a str),
    Moments,
    Ratio,
    Remainder,
}

impl<'a> Role<'a> {
    /// The name of this array of `tensor`.
    pub fn of(self, tensor: &str) -> String {
        match self {
            Self::Weights => ["param/", tensor].concat(),
            Self::Average => ["average/", tensor].concat(),
            Self::Value(value) => ["state/", value, "/", tensor].concat(),
            Self::Moments => ["moments/", tensor].concat(),
            Self::Ratio => ["ratio/", tensor].concat(),
            Self::Remainder => ["remainder/", tensor].concat(),
        }
    }

    /// An array's role and its tensor.
    pub fn parse(array: &'a str) -> Result<(Self, &'a str)> {
        let parsed = array.split_once('/').and_then(|(kind, rest)| match kind {
            "param" => Some((Self::Weights, rest)),
            "average" => Some((Self::Average, rest)),
            "state" => rest.split_once('/').map(|(value, tensor)| (Self::Value(value), tensor)),
            "moments" => Some((Self::Moments, rest)),
            "ratio" => Some((Self::Ratio, rest)),
            "remainder" => Some((Self::Remainder, rest)),
            _ => None,
        });
        parsed.ok_or_else(|| stray(array))
    }
}

pub(super) fn stray(array: &str) -> Error {
    Error::Checkpoint(format!("`{array}` belongs to no tensor"))
}

pub(super) fn file_dtype(dtype: Dtype) -> FileDtype {
    match dtype {
        Dtype::F32 => FileDtype::F32,
        Dtype::Bf16 => FileDtype::BF16,
        Dtype::F16 => FileDtype::F16,
    }
}

/// The role and the type in the file of each of a field's arrays.
pub(super) fn arrays(
    field: Field,
    structure: &Structure,
    layout: &Layout,
) -> Vec<(Role<'static>, FileDtype)> {
    let plane = |plane: &Plane| match *plane {
        Plane::F32(slot) => (Role::Value(structure.slots[slot].0), FileDtype::F32),
        Plane::Bf16(slot) => (Role::Value(structure.slots[slot].0), FileDtype::BF16),
        Plane::Moments(_) => (Role::Moments, FileDtype::U16),
        Plane::Ratio => (Role::Ratio, FileDtype::U8),
        Plane::Remainder => (Role::Remainder, FileDtype::I16),
    };
    match field {
        Field::Planes => layout.planes.iter().map(plane).collect(),
        Field::Weights => vec![(Role::Weights, file_dtype(layout.weights))],
        Field::Average => vec![(Role::Average, FileDtype::F32)],
    }
}
