use std::ops::Range;

use wgpu::{Buffer, BufferSlice, BufferUsages};

use super::Vector;
use crate::params::Param;
use crate::{Dtype, Error, Result};

/// Weights or gradients on the GPU: a `wgpu::BufferSlice`, a whole `&wgpu::Buffer` or a
/// [`&Vector`](Vector). A gradient may be an `Option` of one, which is `None` for a frozen tensor.
///
/// A slice starts on a 4-byte boundary and is exactly as long as the tensor; that of an odd number
/// of 16-bit elements may include the 2 bytes after them, which its buffer must have in any case.
/// Slices that start on 16 bytes run at full speed.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Slice(BufferSlice<'a>),
    Vector(&'a Vector),
    None,
}

impl<'a> From<BufferSlice<'a>> for Tensor<'a> {
    fn from(slice: BufferSlice<'a>) -> Self {
        Self(Source::Slice(slice))
    }
}

impl<'a> From<&'a Buffer> for Tensor<'a> {
    fn from(buffer: &'a Buffer) -> Self {
        buffer.slice(..).into()
    }
}

impl<'a> From<&'a Vector> for Tensor<'a> {
    fn from(vector: &'a Vector) -> Self {
        Self(Source::Vector(vector))
    }
}

impl<'a, T: Into<Self>> From<Option<T>> for Tensor<'a> {
    fn from(tensor: Option<T>) -> Self {
        tensor.map_or(Self::NONE, Into::into)
    }
}

impl<'a> Tensor<'a> {
    /// No gradient: the tensor is frozen, and only its moving average moves.
    pub const NONE: Self = Self(Source::None);

    pub(super) fn is_none(&self) -> bool {
        matches!(self.0, Source::None)
    }

    /// Checks that this can be `param`'s `role`, in buffers with `usage`.
    pub(super) fn check(&self, param: &Param, role: &str, dtype: Dtype, usage: BufferUsages) -> Result<()> {
        let slice = match self.0 {
            Source::Slice(slice) => slice,
            Source::None => {
                return Err(Error::tensor(
                    &param.name,
                    format!("its {role} are `None`; only a gradient may be"),
                ));
            }
            Source::Vector(vector) => {
                return param
                    .check_dtype(role, dtype, vector.dtype())
                    .and_then(|()| param.check_len(role, vector.len()));
            }
        };
        let (bytes, buffer) = (param.len * dtype.size() as u64, slice.buffer());
        let padded = bytes.next_multiple_of(4);
        let problem = if slice.size() != bytes && slice.size() != padded {
            format!("its {} {dtype} {role} take {bytes} bytes, but the slice has {}", param.len, slice.size())
        } else if bytes == 0 {
            return Ok(());
        } else if !slice.offset().is_multiple_of(4) {
            format!("its {role} start at byte {}; they must start on a multiple of 4", slice.offset())
        } else if slice.offset() + padded > buffer.size() {
            format!(
                "its {role} end in the middle of the buffer's last word; make the buffer's size a multiple of 4"
            )
        } else if !buffer.usage().contains(usage) {
            format!("the buffer of its {role} lacks {:?}; add that to its usage", usage - buffer.usage())
        } else {
            return Ok(());
        };
        Err(Error::tensor(&param.name, problem))
    }

    /// The longest run of whole words in one buffer that starts at byte `start` of the tensor, a
    /// multiple of 4, and reaches no further than it takes to hold byte `end - 1`.
    pub(super) fn run(&self, start: u64, end: u64) -> BufferSlice<'a> {
        let len = (end - start).next_multiple_of(4);
        match self.0 {
            Source::Slice(slice) => {
                slice.buffer().slice(slice.offset() + start..slice.offset() + start + len)
            }
            Source::Vector(vector) => {
                let (buffer, offset) = vector.locate(start);
                buffer.slice(offset..buffer.size().min(offset + len))
            }
            Source::None => unreachable!("`check` refuses it"),
        }
    }

    /// The whole words that hold the tensor's bytes `range`.
    pub(super) fn runs(&self, range: Range<u64>) -> impl Iterator<Item = BufferSlice<'a>> + use<'a> {
        let (tensor, mut start) = (*self, if range.is_empty() { range.end } else { range.start / 4 * 4 });
        std::iter::from_fn(move || {
            let run = (start < range.end).then(|| tensor.run(start, range.end))?;
            start += run.size();
            Some(run)
        })
    }
}
