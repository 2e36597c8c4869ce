use std::collections::{BTreeMap, HashSet};
use std::io::{Seek, Write};

use super::Checkpoint;
use super::file::Container;
use super::manifest::{Manifest, SavedGuard, SavedOptimizer, SavedTensor, VERSION, arrays};
use crate::state::{Field, chunks};
use crate::{Error, Result, State};

/// The fields that a checkpoint holds for a tensor.
pub(super) fn fields(state: &State<'_>, tensor: usize) -> Vec<Field> {
    let all = [
        (Field::Planes, true),
        (Field::Average, state.plan.averaged),
        (Field::Weights, state.place.has_weights(tensor)),
    ];
    all.into_iter().filter_map(|(field, present)| present.then_some(field)).collect()
}

pub(super) async fn write(checkpoint: &mut Checkpoint<'_>, sink: impl Write + Seek) -> Result<()> {
    let mut manifest = Manifest { version: VERSION, optimizers: Vec::new(), guard: None };
    let (mut declared, mut names) = (Vec::new(), HashSet::new());
    for state in &mut checkpoint.optimizers {
        manifest.optimizers.push(describe(state).await?);
        for (tensor, param) in state.plan.params.list.iter().enumerate() {
            if !names.insert(&param.name) {
                return Err(Error::tensor(
                    &param.name,
                    "two optimizers in one checkpoint have this name; give each tensor its own",
                ));
            }
            let class = state.plan.class(tensor);
            let own = fields(state, tensor)
                .into_iter()
                .flat_map(|field| arrays(field, &param.name, &class.structure, &class.layout));
            declared.extend(own.map(|(name, dtype)| (name, dtype, param.len)));
        }
    }
    if let Some(guard) = &mut checkpoint.guard {
        guard.config.validate()?;
        manifest.guard = Some(SavedGuard { config: *guard.config, scaler: guard.place.read().await? });
    }

    let mut file = Container::create(sink, &manifest, declared)?;
    let mut buffers = Vec::new();
    for state in &mut checkpoint.optimizers {
        for (tensor, param) in state.plan.params.list.iter().enumerate() {
            let class = state.plan.class(tensor);
            for field in fields(state, tensor) {
                let names = arrays(field, &param.name, &class.structure, &class.layout);
                for chunk in chunks(0..param.len, param.len) {
                    field.size(&class.layout, chunk.end - chunk.start, &mut buffers);
                    state.place.read(tensor, field, chunk.clone(), &mut buffers).await?;
                    for ((name, _), bytes) in names.iter().zip(&buffers) {
                        file.write(name, chunk.start, bytes)?;
                    }
                }
            }
        }
    }
    file.finish()
}

async fn describe(state: &mut State<'_>) -> Result<SavedOptimizer> {
    let plan = state.plan;
    // Settings that no step would accept must not replace a good file.
    state.settings.numbers(plan)?;
    let counters = state.place.read_counters(0..plan.params.list.len()).await?;
    let mut tensors = BTreeMap::new();
    for (tensor, (param, counters)) in plan.params.list.iter().zip(counters).enumerate() {
        let scalars: BTreeMap<_, _> = plan
            .class(tensor)
            .structure
            .scalars
            .iter()
            .map(|name| (*name).to_owned())
            .zip(counters.saved)
            .collect();
        if let Some((name, value)) = scalars.iter().find(|(_, value)| !value.is_finite()) {
            return Err(Error::tensor(
                &param.name,
                format!("its scalar `{name}` is {value}, which a checkpoint cannot hold"),
            ));
        }
        let saved = SavedTensor {
            len: param.whole_len,
            dtype: param.weights,
            group: plan.group_of[tensor],
            steps: counters.steps,
            scalars,
            ratio_scale: 0.0,
            started: counters.started,
            shard: (param.len != param.whole_len).then_some((param.offset, param.offset + param.len)),
        };
        tensors.insert(param.name.clone(), saved);
    }
    Ok(SavedOptimizer {
        settings: state.settings.save()?,
        format: plan.format,
        report: state.place.read_report().await?,
        tensors,
    })
}
