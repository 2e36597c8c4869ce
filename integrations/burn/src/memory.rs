//! Finds the bytes of Burn's tensors: row-major, and for weights, seen by nothing else.

use std::collections::HashSet;

use burn::backend::TensorMetadata;
use burn::backend::fusion::stream::StreamId;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cubecl::wgpu::{AutoCompiler, WgpuResource, WgpuServer};
use cubecl_runtime::storage::ManagedResource;
use fusestep::wgpu::BufferSlice;

use crate::{Result, device_error};

/// The tensors that a step had to copy. All others were used where they lay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Copies {
    /// Weights that were not row-major, or that a clone or view still needs as they were.
    pub weights: usize,
    /// Gradients that were not row-major.
    pub gradients: usize,
}

/// A tensor's bytes, which Burn's pool neither moves nor reuses while this lives.
pub(crate) struct Pinned {
    resource: ManagedResource<WgpuResource>,
    bytes: u64,
}

impl Pinned {
    fn new(tensor: &CubeTensor) -> Result<Self> {
        let resource = tensor.client.get_resource::<WgpuServer<AutoCompiler>>(tensor.handle.clone());
        Ok(Self {
            resource: resource.map_err(device_error)?,
            bytes: byte_len(tensor).next_multiple_of(4) as u64,
        })
    }

    pub fn slice(&self) -> BufferSlice<'_> {
        let WgpuResource { buffer, offset, .. } = self.resource.resource();
        buffer.slice(*offset..offset + self.bytes)
    }
}

/// One parameter's memory in a step.
pub(crate) struct Place {
    /// Takes over from the parameter's tensor, if that cannot be written.
    pub replacement: Option<CubeTensor>,
    /// What must be copied into `weights` before the step.
    pub source: Option<Pinned>,
    pub weights: Pinned,
    pub gradient: Pinned,
}

/// Pins each pair of weights and gradient, and submits all of Burn's work on them.
pub(crate) fn pin(weights: &[CubeTensor], gradients: Vec<CubeTensor>) -> Result<(Vec<Place>, Copies)> {
    let client = &weights[0].client;
    // On the device's own thread, each call to the client is a plain call instead of a round trip.
    let pinned = client.exclusive(move || {
        let homes = weights.iter().chain(&gradients).map(|tensor| tensor.handle.stream);
        let streams: HashSet<_> = homes.chain([StreamId::current()]).collect();
        // Kernels that wait for submission hold bindings, which would look like other readers.
        flush(client, &streams)?;
        let replacements: Vec<_> = weights.iter().map(replacement).collect();
        let copies = Copies {
            weights: replacements.iter().flatten().count(),
            gradients: gradients.iter().filter(|gradient| !is_row_major(gradient)).count(),
        };
        let gradients: Vec<_> = gradients.into_iter().map(into_contiguous).collect();
        let place = |((weights, replacement), gradient): ((&CubeTensor, Option<CubeTensor>), _)| {
            let needs_bytes = replacement.is_some() && is_row_major(weights);
            Ok(Place {
                source: needs_bytes.then(|| Pinned::new(weights)).transpose()?,
                weights: Pinned::new(replacement.as_ref().unwrap_or(weights))?,
                gradient: Pinned::new(gradient)?,
                replacement,
            })
        };
        let places = weights.iter().zip(replacements).zip(&gradients).map(place).collect::<Result<_>>()?;
        flush(client, &streams)?;
        Ok((places, copies))
    });
    pinned.map_err(device_error)?
}

/// A row-major copy of strided weights, or unfilled memory for shared ones.
fn replacement(weights: &CubeTensor) -> Option<CubeTensor> {
    if !is_row_major(weights) {
        return Some(into_contiguous(weights.clone()));
    }
    // Clones and views hold handles. Lazy read-backs and other threads' kernels hold bindings.
    let shared = !weights.can_mut() || weights.handle.memory.is_bound();
    shared.then(|| {
        let CubeTensor { client, device, dtype, .. } = weights;
        let handle = client.empty(byte_len(weights));
        CubeTensor::new_contiguous(client.clone(), device.clone(), weights.shape(), handle, *dtype)
    })
}

fn is_row_major(tensor: &CubeTensor) -> bool {
    !tensor.meta.is_tiled() && tensor.is_contiguous()
}

fn byte_len(tensor: &CubeTensor) -> usize {
    tensor.meta.num_elements() * tensor.elem_size()
}

fn flush(client: &Client, streams: &HashSet<StreamId>) -> Result<()> {
    streams.iter().try_for_each(|stream| stream.executes(|| client.flush())).map_err(device_error)
}
