use wgpu::Buffer;

use super::Gpu;
use super::fill::fill;
use super::transfer::Transfer;
use crate::{Dtype, Element, Error, MAX_ELEMENTS, Result};

/// A vector of any length on a [`Gpu`], split over as many buffers as it takes.
///
/// Like a `wgpu::Buffer` it is a handle: clones share the same memory.
#[derive(Clone, Debug)]
pub struct Vector {
    gpu: Gpu,
    dtype: Dtype,
    len: u64,
    /// The elements in every piece but the last.
    piece_len: u64,
    buffers: Vec<Buffer>,
}

/// One buffer of a [`Vector`]. Vectors of one length on one device are cut at the same elements,
/// whatever their types.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Piece<'a> {
    /// The number in the vector of its first element.
    pub start: u64,
    /// Its elements.
    pub len: u64,
    /// Holds just these elements, in whole 4-byte words, and fits one binding. Its usages are
    /// `STORAGE`, `COPY_SRC` and `COPY_DST`.
    pub buffer: &'a Buffer,
}

impl Vector {
    pub(super) async fn zeros(gpu: &Gpu, len: u64, dtype: Dtype) -> Result<Self> {
        if len > MAX_ELEMENTS {
            return Err(Error::Setting(format!("a vector has at most {MAX_ELEMENTS} elements, not {len}")));
        }
        let (resources, size) = (&gpu.resources, dtype.size() as u64);
        let out_of_memory = || Error::OutOfMemory {
            needed: len * size,
            advice: "a shorter vector, or a 16-bit one, needs less".into(),
        };
        if !resources.may_hold(len * size) {
            return Err(out_of_memory());
        }
        let piece_len = 1 << (resources.window / Dtype::F32.size() as u64).ilog2();
        let mut buffers = Vec::new();
        for piece in 0..len.div_ceil(piece_len) {
            let bytes = (len - piece * piece_len).min(piece_len) * size;
            buffers.push(
                resources
                    .allocate("fusestep vector", bytes.next_multiple_of(4))
                    .await?
                    .ok_or_else(out_of_memory)?,
            );
        }
        Ok(Self { gpu: gpu.clone(), dtype, len, piece_len, buffers })
    }

    /// The number of elements.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The type of the elements.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The buffers, in order, for passes of your own.
    pub fn pieces(&self) -> impl ExactSizeIterator<Item = Piece<'_>> {
        self.buffers.iter().enumerate().map(|(index, buffer)| {
            let start = index as u64 * self.piece_len;
            Piece { start, len: self.piece_len.min(self.len - start), buffer }
        })
    }

    /// The whole vector as one slice, if it has exactly one piece.
    pub fn slice(&self) -> Result<wgpu::BufferSlice<'_>> {
        match &self.buffers[..] {
            [buffer] => Ok(buffer.slice(..)),
            _ => Err(Error::Setting(format!(
                "one binding holds from 1 to {} elements on this device, not {}; use `pieces`",
                self.piece_len, self.len
            ))),
        }
    }

    /// Overwrites the elements from `start` on with `values`, through 4 MiB of staging memory.
    pub async fn upload_async<T: Element>(&self, start: u64, values: &[T]) -> Result<()> {
        let start = self.byte_of::<T>(start, values.len())?;
        let mut transfer = self.transfer();
        transfer.write_tensor(self.into(), start, bytemuck::cast_slice(values)).await?;
        transfer.finish().await
    }

    /// Fills `values` with the elements from `start` on, through 4 MiB of staging memory.
    pub async fn download_async<T: Element>(&self, start: u64, values: &mut [T]) -> Result<()> {
        let start = self.byte_of::<T>(start, values.len())?;
        self.transfer().read_tensor(self.into(), start, bytemuck::cast_slice_mut(values)).await
    }

    /// Downloads every element.
    pub async fn to_vec_async<T: Element>(&self) -> Result<Vec<T>> {
        let values = usize::try_from(self.len).ok().and_then(|len| bytemuck::try_zeroed_vec(len).ok());
        let needed = self.len * size_of::<T>() as u64;
        let mut values = values.ok_or_else(|| Error::OutOfMemory {
            needed,
            advice: "`download` takes a part at a time".into(),
        })?;
        self.download_async(0, &mut values).await?;
        Ok(values)
    }

    blocking! {
        fn upload = upload_async<T: Element>(&self; start: u64, values: &[T]) -> ();
        fn download = download_async<T: Element>(&self; start: u64, values: &mut [T]) -> ();
        fn to_vec = to_vec_async<T: Element>(&self;) -> Vec<T>;
    }

    /// Sets every element to `value`, rounded to the vector's type. It submits and does not wait.
    pub fn fill(&self, value: f32) -> Result<()> {
        self.fill_with(&[value])
    }

    /// Like [`fill`](Self::fill), with `pattern` repeated from the first element to the last.
    pub fn fill_with(&self, pattern: &[f32]) -> Result<()> {
        if pattern.is_empty() {
            return Err(Error::Setting("the pattern to fill a vector with is empty".into()));
        }
        let bytes = (self.len * self.dtype.size() as u64).next_multiple_of(4);
        fill(&self.gpu, &self.dtype.encode(pattern), &[(self.into(), 0..bytes)])
    }

    /// The buffer that holds byte `at` of the vector, and where.
    pub(super) fn locate(&self, at: u64) -> (&Buffer, u64) {
        let piece_bytes = self.piece_len * self.dtype.size() as u64;
        (&self.buffers[(at / piece_bytes) as usize], at % piece_bytes)
    }

    fn transfer(&self) -> Transfer<'_> {
        self.gpu.transfer()
    }

    fn byte_of<T: Element>(&self, start: u64, count: usize) -> Result<u64> {
        if T::DTYPE != self.dtype {
            return Err(Error::Setting(format!("the vector holds {}, not {}", self.dtype, T::DTYPE)));
        }
        if start.saturating_add(count as u64) > self.len {
            return Err(Error::Setting(format!(
                "{count} elements from {start} on pass the end of a vector of {}",
                self.len
            )));
        }
        Ok(start * self.dtype.size() as u64)
    }
}
