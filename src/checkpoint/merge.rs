#![cfg(not(target_family = "wasm"))]

use std::path::Path;

use serde_json::Value;

use super::container::{Array, Reader, Writer, size};
use super::disk;
use super::manifest::{Manifest, Role, stray};
use crate::state::chunks;
use crate::{Error, Result};

/// Joins the checkpoints of [shards](crate::Params::add_shard) into one of the whole tensors,
/// which any number of shards, or one whole optimizer, can load.
///
/// The shards must come from the same step and cover each tensor once. Like a save, it streams,
/// and leaves an old file at `whole` intact if it fails.
pub fn merge(shards: &[impl AsRef<Path>], whole: impl AsRef<Path>) -> Result<()> {
    let opened = shards.iter().map(|path| Reader::open(disk::open(path.as_ref())?));
    let (mut files, manifests): (Vec<_>, Vec<_>) = opened.collect::<Result<Vec<_>>>()?.into_iter().unzip();
    let merged = merge_manifests(&manifests)?;
    if let Some(odd) = files.iter().position(|file| !file.names().eq(files[0].names())) {
        return Err(Error::Checkpoint(format!(
            "shard {odd} has other arrays than shard 0; give every shard the same tensors' weights, empty ones too"
        )));
    }

    // For each array, each file's part of it, in order.
    let (mut declared, mut parts) = (Vec::new(), Vec::new());
    for name in files[0].names() {
        let (_, owner) = Role::parse(name)?;
        let find = |manifest: &Manifest| {
            let tensor = manifest.optimizers.iter().find_map(|optimizer| optimizer.tensors.get(owner));
            tensor.map(|tensor| (tensor.len, tensor.held())).ok_or_else(|| stray(name))
        };
        let ((dtype, _), first) = (files[0].array(name).ok_or_else(|| stray(name))?, parts.len());
        for (index, (file, manifest)) in files.iter().zip(&manifests).enumerate() {
            let (_, held) = find(manifest)?;
            file.expect(name, dtype, held.end - held.start)?;
            parts.push((name.to_owned(), size(dtype), index, held));
        }
        parts[first..].sort_by_key(|(.., held)| held.start);
        declared.push(Array { name: name.to_owned(), dtype, len: find(&merged)?.0 });
    }

    disk::replace(whole.as_ref(), |sink| {
        let (mut output, mut bytes) = (Writer::create(sink, &merged, declared)?, Vec::new());
        for (name, size, index, held) in parts {
            for chunk in chunks(0..held.end - held.start, held.end - held.start) {
                bytes.resize(((chunk.end - chunk.start) * size) as usize, 0);
                files[index].read(&name, chunk.start, &mut bytes)?;
                output.write(&name, held.start + chunk.start, &bytes)?;
            }
        }
        output.finish()
    })
}

fn merge_manifests(shards: &[Manifest]) -> Result<Manifest> {
    let mut merged =
        shards.first().ok_or_else(|| Error::Checkpoint("there are no shards to merge".into()))?.clone();
    clear_own(&mut merged);
    let json = |manifest: &Manifest| serde_json::to_value(manifest).unwrap_or_default();
    for (index, mut shard) in shards.iter().cloned().enumerate() {
        clear_own(&mut shard);
        let mut pairs = shard.optimizers.iter().zip(&merged.optimizers);
        if pairs.any(|(a, b)| a.settings != b.settings) || !alike(&json(&shard), &json(&merged)) {
            return Err(Error::Checkpoint(format!("shard {index} is from another run or step than shard 0")));
        }
    }
    for (index, optimizer) in merged.optimizers.iter_mut().enumerate() {
        if let Some(report) = &mut optimizer.report {
            let counts = shards.iter().map(|shard| shard.optimizers[index].report().non_finite);
            report.non_finite = counts.fold(0, u64::saturating_add);
        }
        for (name, tensor) in &optimizer.tensors {
            let mut ranges: Vec<_> =
                shards.iter().map(|shard| shard.optimizers[index].tensors[name].held()).collect();
            ranges.sort_by_key(|range| (range.start, range.end));
            let covered = ranges
                .iter()
                .try_fold(0, |end, range| (range.start == end && end <= range.end).then_some(range.end));
            if covered != Some(tensor.len) {
                return Err(Error::Checkpoint(format!(
                    "the shards {ranges:?} do not cover the {} elements of `{name}` once",
                    tensor.len
                )));
            }
        }
    }
    Ok(merged)
}

/// Removes a shard's own ranges and counts, leaving what all shards have in common.
fn clear_own(shard: &mut Manifest) {
    for optimizer in &mut shard.optimizers {
        optimizer.report.iter_mut().for_each(|report| report.non_finite = 0);
        optimizer.tensors.values_mut().for_each(|tensor| tensor.shard = None);
    }
}

/// Equality but for the rounding of fractions, which unlike devices work out for themselves.
fn alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| alike(a, b)),
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| alike(a, b))
        }
        _ => match a.as_f64().zip(b.as_f64()).filter(|_| a.is_f64()) {
            Some((a, b)) => (a - b).abs() <= 1e-4 * a.abs() + 1e-30,
            None => a == b,
        },
    }
}
