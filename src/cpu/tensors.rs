use crate::{Dtype, Element, Error, Result};

/// A tensor's weights: a mutable slice of any [`Element`], through `.into()`.
#[derive(Debug)]
pub struct Weights<'a> {
    pub(super) dtype: Dtype,
    pub(super) bytes: &'a mut [u8],
}

/// A tensor's gradient: a slice of any [`Element`], or an `Option` of one, through `.into()`.
#[derive(Clone, Copy, Debug)]
pub struct Gradient<'a> {
    pub(super) dtype: Dtype,
    pub(super) bytes: &'a [u8],
    pub(super) present: bool,
}

impl<'a> Weights<'a> {
    /// Weights whose type is known only at run time. `bytes` must be aligned for that type.
    pub fn from_bytes(dtype: Dtype, bytes: &'a mut [u8]) -> Result<Self> {
        Gradient::from_bytes(dtype, bytes)?;
        Ok(Self { dtype, bytes })
    }

    pub(super) fn len(&self) -> u64 {
        (self.bytes.len() / self.dtype.size()) as u64
    }
}

impl<'a> Gradient<'a> {
    /// No gradient: the tensor is frozen, and only its moving average moves.
    pub const NONE: Self = Self { dtype: Dtype::F32, bytes: &[], present: false };

    /// A gradient whose type is known only at run time. `bytes` must be aligned for that type.
    pub fn from_bytes(dtype: Dtype, bytes: &'a [u8]) -> Result<Self> {
        let size = dtype.size();
        if bytes.is_empty() || (bytes.as_ptr().addr() | bytes.len()).is_multiple_of(size) {
            return Ok(Self { dtype, bytes, present: true });
        }
        Err(Error::Setting(format!("{dtype} data must start and end on a multiple of {size} bytes")))
    }

    /// Its parts of at most `size` bytes.
    pub(super) fn chunks(self, size: usize) -> impl Iterator<Item = Self> {
        self.bytes.chunks(size).map(move |bytes| Self { bytes, ..self })
    }

    pub(super) fn len(&self) -> u64 {
        (self.bytes.len() / self.dtype.size()) as u64
    }
}

impl<'a, T: Element> From<&'a mut [T]> for Weights<'a> {
    fn from(slice: &'a mut [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice_mut(slice) }
    }
}

impl<'a, T: Element> From<&'a [T]> for Gradient<'a> {
    fn from(slice: &'a [T]) -> Self {
        Self { dtype: T::DTYPE, bytes: bytemuck::cast_slice(slice), present: true }
    }
}

impl<'a, T: Element> From<Option<&'a [T]>> for Gradient<'a> {
    fn from(slice: Option<&'a [T]>) -> Self {
        slice.map_or(Self::NONE, Self::from)
    }
}
