use wgpu::{Buffer, CommandEncoder};

use crate::{Error, Gpu, Result, Vector};

/// A function to minimize on the GPU: passes of your own that work out its gradient.
///
/// [`WgslObjective`](super::WgslObjective) makes one from a single WGSL function. Implement this
/// for a vector of several [pieces](Vector::pieces), 16-bit elements, or more than one pass.
pub trait Objective {
    /// How many f32 terms, whose sum is the loss, the passes write for a vector of `len`: say one
    /// for each workgroup. With 0 there is no loss history.
    fn loss_terms(&self, len: u64) -> u32;

    /// Makes the bind groups for a run, and returns what records one evaluation. That must write
    /// the whole gradient and every loss term.
    fn bind(&self, buffers: Buffers<'_>) -> Result<impl FnMut(&mut CommandEncoder)>;
}

/// What an [`Objective`] reads and writes. All have `BufferUsages::STORAGE`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Buffers<'a> {
    /// The vector, to read.
    pub x: &'a Vector,
    /// The gradient, to write. It has the vector's length, type and pieces.
    pub gradient: &'a Vector,
    /// The loss terms, to write.
    pub loss_terms: &'a Buffer,
    /// One `u32`, to read: the number of steps taken so far.
    pub step: &'a Buffer,
}

pub(super) struct Workspace {
    gradient: Vector,
    loss_terms: Buffer,
    step: Buffer,
}

impl Workspace {
    pub async fn new(gpu: &Gpu, x: &Vector, objective: &impl Objective) -> Result<Self> {
        if x.is_empty() {
            return Err(Error::Setting("the vector to minimize over is empty".into()));
        }
        let terms_bytes = 4 * u64::from(objective.loss_terms(x.len()).max(1));
        if terms_bytes > gpu.resources.window {
            return Err(Error::Setting(format!(
                "a binding holds {} loss terms; sum them by workgroup",
                gpu.resources.window / 4
            )));
        }
        Ok(Self {
            gradient: gpu.zeros_async(x.len(), x.dtype()).await?,
            loss_terms: allocate(gpu, terms_bytes).await?,
            step: allocate(gpu, 4).await?,
        })
    }

    pub fn buffers<'a>(&'a self, x: &'a Vector) -> Buffers<'a> {
        Buffers { x, gradient: &self.gradient, loss_terms: &self.loss_terms, step: &self.step }
    }
}

pub(super) async fn allocate(gpu: &Gpu, needed: u64) -> Result<Buffer> {
    let buffer = gpu.resources.allocate("fusestep minimize", needed).await?;
    buffer.ok_or_else(|| Error::OutOfMemory { needed, advice: "a shorter vector leaves more room".into() })
}
