//! The tensors of a job: all the weights on every rank, and this rank's shard of each.

use std::collections::HashMap;
use std::marker::PhantomData;
use std::ops::Range;

use fusestep::{Dtype, Element, ParamId, Params};

use crate::{Job, Result, partition};

/// The named tensors that an [`Optimizer`](crate::Optimizer) trains. Every rank adds the same
/// ones, in the same order.
pub struct Model<'j> {
    pub(crate) job: &'j Job,
    /// This rank's shards.
    pub(crate) params: Params,
    pub(crate) replicas: Vec<Replica>,
    positions: HashMap<ParamId, usize>,
}

/// Names one tensor of a [`Model`], whose elements are `T`.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<T> {
    id: ParamId,
    element: PhantomData<T>,
}

/// This rank's gradient of a whole tensor, from [`Tensor::gradient`].
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    id: ParamId,
    bytes: &'a [u8],
}

/// This rank's copy of a tensor.
pub(crate) struct Replica {
    pub id: ParamId,
    pub name: String,
    pub dtype: Dtype,
    pub len: usize,
    pub shard: Range<usize>,
    pub weights: Box<dyn Elements>,
    /// Of the shard alone.
    pub mean_gradient: Box<dyn Elements>,
}

/// A vector of any element type, as bytes that are aligned for it.
pub(crate) trait Elements {
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];
}

impl<T: Element> Elements for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(self)
    }
}

impl Replica {
    /// The weights and the mean gradient of this rank's shard.
    pub fn shard_mut(&mut self) -> (&mut [u8], &[u8]) {
        let size = self.dtype.size();
        let weights = &mut self.weights.bytes_mut()[self.shard.start * size..self.shard.end * size];
        (weights, self.mean_gradient.bytes())
    }
}

impl<T: Element> Tensor<T> {
    /// Its id, for [`Config::group`](fusestep::Config::group).
    pub fn id(self) -> ParamId {
        self.id
    }

    /// Pairs it with this rank's gradient, for [`Optimizer::step`](crate::Optimizer::step).
    pub fn gradient(self, values: &[T]) -> Gradient<'_> {
        Gradient { id: self.id, bytes: bytemuck::cast_slice(values) }
    }
}

impl<'j> Model<'j> {
    /// No tensors yet.
    pub fn new(job: &'j Job) -> Self {
        Self { job, params: Params::new(), replicas: Vec::new(), positions: HashMap::new() }
    }

    /// Adds a tensor with its starting weights. Every rank starts from those of rank 0.
    pub fn add<T: Element>(&mut self, name: impl Into<String>, weights: Vec<T>) -> Tensor<T> {
        let (name, len) = (name.into(), weights.len());
        let shard = partition::shard(len, self.job.rank(), self.job.ranks());
        let id = self.params.add_shard(&name, shard.start as u64..shard.end as u64, len as u64, T::DTYPE);
        self.positions.insert(id, self.replicas.len());
        self.replicas.push(Replica {
            id,
            name,
            dtype: T::DTYPE,
            len,
            weights: Box::new(weights),
            mean_gradient: Box::new(bytemuck::zeroed_vec::<T>(shard.len())),
            shard,
        });
        Tensor { id, element: PhantomData }
    }

    /// This rank's shards, for [`Config::footprint`](fusestep::Config::footprint).
    pub fn shards(&self) -> &Params {
        &self.params
    }

    pub(crate) fn position(&self, id: ParamId) -> Result<usize> {
        let foreign = || fusestep::Error::Setting("the tensor is not from this optimizer's `Model`".into());
        Ok(self.positions.get(&id).copied().ok_or_else(foreign)?)
    }

    /// Each tensor's gradient, or `None` for one that is left out.
    pub(crate) fn arrange<'a>(
        &self,
        gradients: impl IntoIterator<Item = Gradient<'a>>,
    ) -> Result<Vec<Option<&'a [u8]>>> {
        let mut arranged = vec![None; self.replicas.len()];
        for Gradient { id, bytes } in gradients {
            let position = self.position(id)?;
            let Replica { name, dtype, len, .. } = &self.replicas[position];
            let given = bytes.len() / dtype.size();
            let problem = if given != *len {
                format!("it has {len} elements, but its gradient has {given}")
            } else if arranged[position].replace(bytes).is_some() {
                "it is listed twice; list it once".to_owned()
            } else {
                continue;
            };
            return Err(fusestep::Error::Tensor { name: name.clone(), problem }.into());
        }
        Ok(arranged)
    }
}
