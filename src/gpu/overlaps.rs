//! Weights share their bytes with nothing. Gradients may share theirs with each other.

use std::collections::HashMap;

use wgpu::Buffer;

use super::batch::{Segment, Span};
use crate::{Error, Params, Result};

/// The distinct buffers among some tensors, in the order met.
#[derive(Default)]
pub(super) struct Numbering<'a>(HashMap<&'a Buffer, usize>, pub Vec<Buffer>);

impl<'a> Numbering<'a> {
    pub fn of(&mut self, buffer: &'a Buffer) -> usize {
        *self.0.entry(buffer).or_insert_with(|| {
            self.1.push(buffer.clone());
            self.1.len() - 1
        })
    }
}

/// A span in use.
pub(super) struct Use<'a> {
    pub span: Span,
    tensor: &'a str,
    written: bool,
}

impl<'a> Use<'a> {
    pub fn of(segment: &Segment, params: &'a Params) -> impl Iterator<Item = Self> + use<'a> {
        let tensor = &params.list[segment.tensor].name;
        let gradient = (!segment.frozen).then_some(Self { span: segment.gradient, tensor, written: false });
        gradient.into_iter().chain([Self { span: segment.weights, tensor, written: true }])
    }
}

/// `role` names what is written, and `advice` ends the error.
pub(super) fn check(mut uses: Vec<Use<'_>>, role: &str, advice: &str) -> Result<()> {
    uses.sort_by_key(|used| used.span);
    // Of the gradients and of the weights so far, those that reach furthest.
    let mut furthest: [Option<&Use<'_>>; 2] = [None, None];
    for this in &uses {
        let mut earlier = furthest.iter().flatten();
        if let Some(other) =
            earlier.find(|other| (this.written || other.written) && other.span.overlaps(&this.span))
        {
            let (writer, other) = if this.written { (this, *other) } else { (*other, this) };
            let other_role = if other.written { role } else { "gradients" };
            let problem = format!("its {role} overlap the {other_role} of `{}`{advice}", other.tensor);
            return Err(Error::tensor(writer.tensor, problem));
        }
        let same = &mut furthest[usize::from(this.written)];
        if same.is_none_or(|same| (same.span.buffer, same.span.end) < (this.span.buffer, this.span.end)) {
            *same = Some(this);
        }
    }
    Ok(())
}
