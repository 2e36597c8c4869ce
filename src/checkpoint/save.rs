use std::io::{Seek, Write};
use std::iter::zip;

use safetensors::tensor::TensorInfo;
use serde::Serialize;

use super::Checkpoint;
use super::container::{Array, MAX_HEADER, Writer};
use super::manifest::{Manifest, SavedOptimizer, SavedTensor, VERSION, arrays};
use crate::plan::{Class, Plan};
use crate::state::{Field, Piece, batches, check_counters, check_planes};
use crate::step::Counters;
use crate::{Error, Result, State};

/// More than a header spends on the guard, or on an optimizer apart from its groups and tensors.
const FIXED_BYTES: u64 = 1024;

pub(super) async fn write(checkpoint: &mut Checkpoint<'_>, sink: impl Write + Seek) -> Result<()> {
    let declared = declare(&checkpoint.optimizers)?;
    checkpoint.require_distinct_names()?;
    let mut manifest = Manifest { version: VERSION, optimizers: Vec::new(), guard: None };
    for state in &mut checkpoint.optimizers {
        manifest.optimizers.push(describe(state).await?);
    }
    if let Some(guard) = &mut checkpoint.guard {
        manifest.guard = Some(guard.save().await?);
    }
    let mut file = Writer::create(sink, &manifest, declared)?;
    for state in &mut checkpoint.optimizers {
        write_arrays(state, &mut file).await?;
    }
    file.finish()
}

/// The fields that a checkpoint holds for a tensor.
fn fields(state: &State<'_>, tensor: usize) -> impl Iterator<Item = Field> + use<> {
    let all = [
        (Field::Planes, true),
        (Field::Average, state.plan.averaged),
        (Field::Weights, state.place.has_weights(tensor)),
    ];
    all.into_iter().filter_map(|(field, present)| present.then_some(field))
}

/// Lists the arrays, and stops at the first tensor that the header has no room for. Counts are taken at
/// their longest, so that a run that saves at its first step also saves at its last.
fn declare(optimizers: &[State<'_>]) -> Result<Vec<Array>> {
    let longest = Counters { steps: i64::MAX as u64, saved: [-f64::MIN_POSITIVE; 4], ..Counters::default() };
    let footprints = optimizers.iter().map(|state| state.plan.footprint());
    let last_offset = footprints.map(|footprint| footprint.state + footprint.tensors).sum::<u64>() as usize;
    let (mut declared, mut header, mut fitting) = (Vec::new(), FIXED_BYTES, 0);
    for state in optimizers {
        header += FIXED_BYTES + json_bytes(&json(&state.settings.save()?));
        for (tensor, param) in state.plan.params.list.iter().enumerate() {
            let Class { structure, layout } = state.plan.class(tensor);
            header += json_bytes(&json(&(&param.name, describe_tensor(state.plan, tensor, &longest))));
            for (role, dtype) in fields(state, tensor).flat_map(|field| arrays(field, structure, layout)) {
                let (name, data_offsets) = (role.of(&param.name), (last_offset, last_offset));
                header +=
                    json_bytes(&(&name, TensorInfo { dtype, shape: vec![param.len as usize], data_offsets }));
                declared.push(Array { name, dtype, len: param.len });
            }
            if header > MAX_HEADER {
                let all: usize = optimizers.iter().map(|state| state.plan.params.list.len()).sum();
                return Err(Error::Checkpoint(format!(
                    "only {fitting} of these {all} tensors fit in safetensors' header of {MAX_HEADER} bytes; \
                     join small tensors, shorten their names, or save several optimizers in a file each"
                )));
            }
            fitting += 1;
        }
    }
    Ok(declared)
}

fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a header has only strings for keys")
}

fn json_bytes(value: &impl Serialize) -> u64 {
    json(value).len() as u64
}

/// What a load would refuse must not replace a good file, so settings, counts and values are checked here too.
async fn describe(state: &mut State<'_>) -> Result<SavedOptimizer> {
    let plan = state.plan;
    state.settings.validate(plan)?;
    let (settings, report) = (state.settings.save()?, state.place.read_report().await?);
    let counters = state.place.read_counters(0..plan.params.list.len()).await?;
    let entry = |(tensor, counters): (usize, &Counters)| {
        plan.check_not_swapped(tensor, counters.swapped)?;
        check_counters(&plan.class(tensor).structure, counters)
            .map_err(|problem| state.error(tensor, problem))?;
        Ok((plan.params.list[tensor].name.clone(), describe_tensor(plan, tensor, counters)))
    };
    let tensors = counters.iter().enumerate().map(entry).collect::<Result<_>>()?;
    Ok(SavedOptimizer { settings, format: plan.format, report: Some(report), tensors })
}

fn describe_tensor(plan: &Plan, tensor: usize, counters: &Counters) -> SavedTensor {
    let (param, scalars) = (&plan.params.list[tensor], &plan.class(tensor).structure.scalars);
    SavedTensor {
        len: param.whole_len,
        dtype: param.weights,
        group: plan.group_of[tensor],
        steps: counters.steps,
        scalars: scalars.iter().map(|name| (*name).to_owned()).zip(counters.saved).collect(),
        ratio_scale: None,
        started: counters.started,
        shard: (param.len != param.whole_len).then_some((param.offset, param.offset + param.len)),
    }
}

async fn write_arrays(state: &mut State<'_>, file: &mut Writer<impl Write + Seek>) -> Result<()> {
    let plan = state.plan;
    for batch in batches(plan) {
        let mut pieces = Vec::new();
        for (tensor, chunk) in batch {
            pieces
                .extend(fields(state, tensor).map(|field| Piece::zeroed(plan, tensor, field, chunk.clone())));
        }
        state.place.read(&mut pieces).await?;
        for piece in pieces {
            let (class, name) = (plan.class(piece.tensor), &plan.params.list[piece.tensor].name);
            if piece.field == Field::Planes {
                check_planes(class, &piece.arrays).map_err(|problem| Error::tensor(name, problem))?;
            }
            for ((role, _), bytes) in zip(arrays(piece.field, &class.structure, &class.layout), &piece.arrays)
            {
                file.write(&role.of(name), piece.range.start, bytes)?;
            }
        }
    }
    Ok(())
}
