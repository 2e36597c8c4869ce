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

/// Burn's initializers give each parameter a buffer of its own, and a dispatch binds only a few.
/// Weights in a buffer no larger than this move once, into the pool's shared pages.
const LONE_BUFFER_BYTES: u64 = 1 << 20;

/// The tensors that a step had to copy. All others were used where they lay.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Copies {
    /// Weights that a clone or view still needs as they were, that were not row-major, or that
    /// were small and had a buffer to themselves.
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

    fn buffer_bytes(&self) -> u64 {
        self.resource.resource().buffer.size()
    }

    pub fn slice(&self) -> BufferSlice<'_> {
        let WgpuResource { buffer, offset, .. } = self.resource.resource();
        buffer.slice(*offset..offset + self.bytes)
    }
}

/// One parameter's memory in a step.
pub(crate) struct Place {
    pub weights: Pinned,
    pub gradient: Pinned,
    /// The tensor behind `weights`, if it takes over from the parameter's own.
    pub replacement: Option<CubeTensor>,
    /// What must be copied into `weights` before the step.
    pub source: Option<Pinned>,
}

impl Place {
    fn new(weights: &CubeTensor, gradient: CubeTensor) -> Result<Self> {
        // Clones and views hold handles. Lazy read-backs and other threads' kernels hold bindings.
        let shared = !weights.can_mut() || weights.handle.memory.is_bound();
        let gradient = Pinned::new(&into_contiguous(gradient))?;
        if !is_row_major(weights) {
            let copy = into_contiguous(weights.clone());
            return Ok(Self {
                weights: Pinned::new(&copy)?,
                gradient,
                replacement: Some(copy),
                source: None,
            });
        }
        let current = Pinned::new(weights)?;
        if shared || current.buffer_bytes() <= LONE_BUFFER_BYTES {
            let fresh = unfilled_like(weights);
            let pinned = Pinned::new(&fresh)?;
            // A pool that gives every tensor a buffer of its own has no better place to offer.
            if shared || pinned.buffer_bytes() > LONE_BUFFER_BYTES {
                return Ok(Self {
                    weights: pinned,
                    gradient,
                    replacement: Some(fresh),
                    source: Some(current),
                });
            }
        }
        Ok(Self { weights: current, gradient, replacement: None, source: None })
    }
}

/// Pins each pair of weights and gradient, and submits all of Burn's work on them.
pub(crate) fn pin(weights: &[CubeTensor], gradients: Vec<CubeTensor>) -> Result<(Vec<Place>, Copies)> {
    let client = &weights[0].client;
    let strided_gradients = gradients.iter().filter(|gradient| !is_row_major(gradient)).count();
    // On the device's own thread, each call to the client is a plain call instead of a round trip.
    let places = client.exclusive(move || {
        let homes = weights.iter().chain(&gradients).map(|tensor| tensor.handle.stream);
        let streams: HashSet<_> = homes.chain([StreamId::current()]).collect();
        // Kernels that wait for submission hold bindings, which would look like other readers.
        flush(client, &streams)?;
        let places = weights.iter().zip(gradients).map(|(weights, gradient)| Place::new(weights, gradient));
        let places = places.collect::<Result<Vec<_>>>()?;
        flush(client, &streams).map(|()| places)
    });
    let places = places.map_err(device_error)??;
    let replaced = places.iter().filter(|place| place.replacement.is_some()).count();
    Ok((places, Copies { weights: replaced, gradients: strided_gradients }))
}

fn unfilled_like(tensor: &CubeTensor) -> CubeTensor {
    let CubeTensor { client, device, dtype, .. } = tensor;
    let handle = client.empty(byte_len(tensor));
    CubeTensor::new_contiguous(client.clone(), device.clone(), tensor.shape(), handle, *dtype)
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
