use std::sync::atomic::Ordering::Relaxed;

use wgpu::{BindGroup, ComputePass};

use super::Binding;
use super::dispatch::Dispatch;
use super::engine::Engine;
use super::layouts::Action;
use super::overlaps::{self, Numbering, Use};
use crate::Result;

/// An optimizer with the tensors of one step, from [`Optimizer::on`](crate::Optimizer::on).
#[must_use = "nothing is recorded until a guard takes it"]
pub struct Part<'a> {
    pub(super) engine: &'a Engine,
    pub(super) binding: &'a Binding,
    /// One for each of the binding's `prepares`.
    pub(super) numbers: Vec<BindGroup>,
}

impl Part<'_> {
    /// Records the tensors' `prepare`, and then `dispatches` over their elements.
    pub(super) fn record(
        &self,
        pass: &mut ComputePass<'_>,
        action: Action,
        verdict: &BindGroup,
        dispatches: &[Dispatch],
    ) {
        if self.engine.plan.averaged {
            self.engine.marks.lock().record(pass, action, self.binding.tensors());
        }
        for (prepare, numbers) in self.binding.prepares.iter().zip(&self.numbers) {
            pass.set_bind_group(1, numbers, &[]);
            pass.set_bind_group(2, verdict, &[]);
            prepare.dispatch.record(pass);
        }
        dispatches.iter().for_each(|dispatch| dispatch.record(pass));
    }

    pub(super) fn record_step(
        &self,
        pass: &mut ComputePass<'_>,
        verdict: &BindGroup,
        steps: &[Dispatch],
        has_norm: bool,
    ) {
        self.record(pass, Action::Step, verdict, steps);
        let measured = self.engine.measured.swap(0, Relaxed);
        self.engine
            .with_norms
            .store(if has_norm && measured == self.binding.serial { measured } else { 0 }, Relaxed);
    }

    pub(super) fn note_measured(&self) {
        self.engine.measured.store(self.binding.serial, Relaxed);
        self.engine.with_norms.store(0, Relaxed);
    }
}

/// Refuses weights that one of `parts` steps and another steps too, or reads as gradients.
pub(super) fn check_apart(parts: &[Part<'_>]) -> Result<()> {
    let (mut buffers, mut uses) = (Numbering::default(), Vec::new());
    for Part { engine, binding, .. } in parts {
        let numbers: Vec<_> = binding.segments.buffers.iter().map(|buffer| buffers.of(buffer)).collect();
        for mut used in binding.segments.stepped().flat_map(|segment| Use::of(&segment, &engine.plan.params))
        {
            used.span.buffer = numbers[used.span.buffer];
            uses.push(used);
        }
    }
    overlaps::check(
        uses,
        "weights",
        " in another optimizer under this guard; give each tensor to one optimizer",
    )
}
