use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::{Mutex, PoisonError};

use wgpu::{BindGroupLayout, ComputePipeline};

use super::device::{Access, Resources};
use super::source::{
    self, AVERAGE_BINDING, FIRST_WINDOW, HARDWARE_NORM, HARDWARE_STEP, LEDGER_BINDING, MAX_WINDOWS, Pass,
    RECORDS_BINDING, STATE_BINDING, Subject, Variant, Windows,
};
use crate::{Error, Launch, Result};

/// A software driver runs the code for all of a dispatch's windows, taken or not.
const SOFTWARE_WINDOWS: u32 = 8;

/// One class's kernels over its elements, each compiled when a step first needs it.
pub(super) struct Kernels {
    subject: Subject,
    step: Launch,
    norm: Launch,
    layouts: Mutex<HashMap<(Discriminant<Pass>, u32), BindGroupLayout>>,
    pipelines: Mutex<HashMap<Variant, ComputePipeline>>,
}

impl Kernels {
    /// Checks `launch`, and that the rule's `update` compiles.
    pub async fn new(resources: &Resources, subject: Subject, launch: Option<Launch>) -> Result<Self> {
        let step = launch.unwrap_or(resources.launch(HARDWARE_STEP));
        if resources.workgroup_size(step.workgroup_size.max(1)) != step.workgroup_size
            || !(1..=256).contains(&step.units)
        {
            let most = resources.workgroup_size(u32::MAX);
            return Err(Error::Setting(format!(
                "{step:?} needs a `workgroup_size` that is a power of two up to {most}, and `units` from 1 to 256"
            )));
        }
        let usual = source::kernel(
            &subject,
            Variant { pass: Pass::Step { clamps: false }, wide: true, windows: Windows::Apart },
            step,
            true,
        );
        let structure = &subject.class.structure;
        resources.checked_module(structure.name, structure.wgsl, &usual).await?;
        Ok(Self {
            subject,
            step,
            norm: resources.launch(HARDWARE_NORM),
            layouts: Mutex::default(),
            pipelines: Mutex::default(),
        })
    }

    fn launch(&self, pass: Pass) -> Launch {
        if pass == Pass::Norm { self.norm } else { self.step }
    }

    pub fn workgroup_elements(&self, pass: Pass) -> u32 {
        let Launch { workgroup_size, units } = self.launch(pass);
        workgroup_size * units * self.subject.tiling.unit as u32
    }

    /// The bindings of a pass other than its windows. The norm has its partial sums in the place of
    /// the records, and a swap its stash in that of the state.
    pub fn own_bindings(&self, pass: Pass) -> Vec<(u32, Access)> {
        let steps = matches!(pass, Pass::Step { .. });
        let has_state = pass == Pass::Swap || (steps && !self.subject.class.layout.planes.is_empty());
        let bindings = [
            (true, 0, Access::Read),
            (steps, LEDGER_BINDING, Access::Write),
            (true, RECORDS_BINDING, if pass == Pass::Norm { Access::Write } else { Access::Read }),
            (has_state, STATE_BINDING, Access::Write),
            (pass != Pass::Norm && self.subject.averaged, AVERAGE_BINDING, Access::Write),
        ];
        bindings
            .into_iter()
            .filter_map(|(present, number, access)| present.then_some((number, access)))
            .collect()
    }

    pub fn max_windows(&self, resources: &Resources, pass: Pass) -> u32 {
        let free =
            resources.limits.max_storage_buffers_per_shader_stage - self.own_bindings(pass).len() as u32;
        free.min(if resources.software { SOFTWARE_WINDOWS } else { MAX_WINDOWS })
    }

    pub fn layout(&self, resources: &Resources, pass: Pass, windows: Windows) -> BindGroupLayout {
        let mut layouts = self.layouts.lock().unwrap_or_else(PoisonError::into_inner);
        let layout = layouts.entry((discriminant(&pass), windows.count())).or_insert_with(|| {
            let windows = (0..windows.count()).map(|index| (FIRST_WINDOW + index, Access::Write));
            resources.layout(self.own_bindings(pass).into_iter().chain(windows))
        });
        layout.clone()
    }

    pub fn pipeline(&self, resources: &Resources, variant: Variant) -> Result<ComputePipeline> {
        let mut pipelines = self.pipelines.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = pipelines.get(&variant) {
            return Ok(pipeline.clone());
        }
        let pipeline = resources.caught(|| {
            let launch = self.launch(variant.pass);
            // SwiftShader, the software driver of browsers, takes minutes or more to compile eight
            // written-out elements inside the loop over units.
            let written_out = !(cfg!(target_family = "wasm") && resources.software);
            let text = source::kernel(&self.subject, variant, launch, written_out);
            let layout = self.layout(resources, variant.pass, variant.windows);
            Ok(resources.pipeline(
                &resources.module(self.subject.class.structure.name, &text),
                "main",
                &[&layout],
            ))
        })?;
        pipelines.insert(variant, pipeline.clone());
        Ok(pipeline)
    }
}

/// The bytes of a buffer from which every window that a dispatch leaves unused gets its own range.
pub(super) const SPARE_BYTES: u64 = MAX_WINDOWS as u64 * super::device::ALIGNMENT;
