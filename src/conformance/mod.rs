//! Holding the kernels against the reference: for your own [`Rule`], or to vet a new device.
//!
//! ```
//! # let gpu = fusestep::Gpu::new()?;
//! fusestep::conformance::check_rule(&gpu, fusestep::Lion::default())?;
//! # Ok::<(), fusestep::Error>(())
//! ```

mod case;
mod compare;
mod data;
mod gpu_tensors;
mod rig;
mod suite;

pub use case::Case;
pub use gpu_tensors::Packing;
pub use rig::{Place, Rig};
pub use suite::{boundary_cases, overflow_cases, rule_cases, step_cases};

use crate::{Error, Gpu, Params, Result, Rule, reference};

/// Checks that a rule's WGSL on `gpu`, and its Rust on SIMD lanes, both follow its Rust in f64:
/// weights and state, over several steps, in every format.
///
/// The error names the first value that differs.
pub async fn check_rule_async<R: Rule>(gpu: &Gpu, rule: R) -> Result<()> {
    check_schedule(&rule)?;
    for case in suite::format_cases(rule.declare().structure.name, &rule) {
        case.run(Place::Gpu(gpu)).await?;
        case.run(Place::Cpu).await?;
    }
    Ok(())
}

/// Blocking form of [`check_rule_async`].
#[cfg(not(target_family = "wasm"))]
pub fn check_rule<R: Rule>(gpu: &Gpu, rule: R) -> Result<()> {
    pollster::block_on(check_rule_async(gpu, rule))
}

/// Both halves of a rule can agree in ignoring `lr_factor`.
fn check_schedule<R: Rule>(rule: &R) -> Result<()> {
    let after = |lr_factor| {
        let (mut optimizer, mut x) = (reference::Optimizer::new(rule.clone(), &Params::vector(1))?, [0.0]);
        optimizer.config_mut().lr_factor = lr_factor;
        (0..3).try_for_each(|_| optimizer.step_vector(&mut x, &[1.0])).map(|()| x)
    };
    let declared = rule.declare();
    if declared.lr > 0.0 && after(1.0)? == after(0.5)? {
        let name = declared.structure.name;
        return Err(Error::Mismatch(format!(
            "{name} ignores `lr_factor`; take the learning rate from `prepare`'s `lr` or from `k`"
        )));
    }
    Ok(())
}
