//! What state may hold, whether it comes from a file or from the caller. Each error is about one tensor.

use std::iter::zip;

use half::bf16;

use crate::error::in_range;
use crate::formats::{Decoded, Layout, Plane, STATE_LIMIT};
use crate::guard::SCALES;
use crate::plan::Class;
use crate::rules::{Kind, Structure};
use crate::step::Counters;
use crate::{Report, Result};

/// A value that fails this would have every later step of its element refused.
pub(crate) fn check_values(
    structure: &Structure,
    slot: usize,
    mut values: impl Iterator<Item = f32> + Clone,
) -> Result<(), String> {
    let (name, kind) = structure.slots[slot];
    let valid = if kind == Some(Kind::Squares) { 0.0 } else { -STATE_LIMIT }..=STATE_LIMIT;
    // A count vectorizes, and a search does not.
    if values.clone().filter(|value| !valid.contains(value)).count() == 0 {
        return Ok(());
    }
    values
        .find(|value| !valid.contains(value))
        .map_or(Ok(()), |bad| Err(format!("`{name}` cannot be {bad:?}")))
}

pub(crate) fn check_planes(Class { structure, layout }: &Class, planes: &[Vec<u8>]) -> Result<(), String> {
    zip(&layout.planes, planes).try_for_each(|(plane, bytes)| match *plane {
        Plane::F32(slot) => {
            check_values(structure, slot, bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word)))
        }
        Plane::Bf16(slot) => {
            let values = bytes.as_chunks().0.iter().map(|half| bf16::from_le_bytes(*half).to_f32());
            check_values(structure, slot, values)
        }
        Plane::Moments(mean) => {
            let Decoded { slots, .. } = Decoded::new(layout, planes, bytes.len() / plane.size());
            [mean + 1, mean]
                .into_iter()
                .try_for_each(|slot| check_values(structure, slot, slots[slot].iter().copied()))
        }
        Plane::Ratio | Plane::Remainder => Ok(()),
    })
}

pub(crate) fn check_weights(layout: &Layout, weights: &[f32]) -> Result<(), String> {
    let valid = ..=layout.weight_limit();
    let bad = weights.iter().find(|weight| !valid.contains(&weight.abs()));
    bad.map_or(Ok(()), |bad| Err(format!("{} weights cannot be {bad:?}", layout.weights)))
}

pub(crate) fn check_counters(
    structure: &Structure,
    Counters { steps, saved, .. }: &Counters,
) -> Result<(), String> {
    if i64::try_from(*steps).is_err() {
        return Err(format!("a step count must be below 2⁶³, but is {steps}"));
    }
    let bad = zip(&structure.scalars, saved).find(|(_, value)| !(**value as f32).is_finite());
    bad.map_or(Ok(()), |(name, value)| Err(format!("its scalar `{name}` cannot be {value:?}")))
}

pub(crate) fn check_report(report: &Report) -> Result<()> {
    in_range("gradient_norm", report.gradient_norm.unwrap_or(0.0), 0.0..=f64::MAX)?;
    in_range("loss_scale", report.loss_scale, SCALES)
}
