use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use wgpu::{BindGroupLayout, ComputePipeline};

use super::device::{Access, Resources};
use super::source::{
    self, AVERAGE_BINDING, FIRST_WINDOW, HARDWARE_NORM, HARDWARE_STEP, MAX_WINDOWS, Pass, STATE_BINDING,
    Subject, Variant, Windows,
};
use crate::{Error, Launch, Result};

/// A software driver runs the code for all of a dispatch's windows, taken or not.
const SOFTWARE_WINDOWS: u32 = 8;

/// One class's kernels over its elements, each compiled when a step first needs it.
pub(super) struct Kernels {
    subject: Subject,
    step: Launch,
    norm: Launch,
    layouts: Mutex<HashMap<(Pass, u32), BindGroupLayout>>,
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
            Variant { pass: Pass::Step, wide: true, clamps: false, windows: Windows::Apart },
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

    pub fn launch(&self, pass: Pass) -> Launch {
        if pass == Pass::Step { self.step } else { self.norm }
    }

    /// The bindings of a pass other than its windows.
    fn own_bindings(&self, pass: Pass) -> Vec<(u32, Access)> {
        if pass == Pass::Norm {
            return vec![(0, Access::Read), (2, Access::Write)];
        }
        let mut bindings = vec![(0, Access::Read), (1, Access::Write), (2, Access::Read)];
        bindings
            .extend((!self.subject.class.layout.planes.is_empty()).then_some((STATE_BINDING, Access::Write)));
        bindings.extend(self.subject.averaged.then_some((AVERAGE_BINDING, Access::Write)));
        bindings
    }

    pub fn max_windows(&self, resources: &Resources, pass: Pass) -> u32 {
        let free =
            resources.limits.max_storage_buffers_per_shader_stage - self.own_bindings(pass).len() as u32;
        free.min(if resources.software { SOFTWARE_WINDOWS } else { MAX_WINDOWS })
    }

    pub fn layout(&self, resources: &Resources, pass: Pass, windows: Windows) -> BindGroupLayout {
        let mut layouts = self.layouts.lock().unwrap_or_else(PoisonError::into_inner);
        let layout = layouts.entry((pass, windows.count())).or_insert_with(|| {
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
