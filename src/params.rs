use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::formats::noise::{mix, name_key};
use crate::{Dtype, Error, Result};

/// The most elements that one optimizer or vector takes: 2⁴⁰.
pub const MAX_ELEMENTS: u64 = 1 << 40;

/// Names one tensor of a [`Params`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParamId {
    index: usize,
    /// Unique in the process, so that an id from another `Params` is caught.
    serial: u64,
}

impl ParamId {
    /// A hash of a set of ids, in any order.
    pub(crate) fn key(ids: &[Self]) -> u64 {
        ids.iter().map(|id| mix(id.index as u64)).fold(0, u64::wrapping_add)
    }
}

/// The tensors that an optimizer serves: a name, a length and a number type for each.
///
/// It holds no data. Checkpoints find tensors by name, so names must be distinct.
#[derive(Clone, Debug, Default)]
pub struct Params {
    pub(crate) list: Vec<Param>,
    /// The first tensor of each name.
    by_name: HashMap<String, usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Param {
    serial: u64,
    pub name: String,
    /// Makes this tensor's rounding noise its own.
    pub key: u32,
    pub len: u64,
    pub weights: Dtype,
    pub gradient: Dtype,
    /// Where this shard starts in the whole tensor, and that tensor's length.
    pub offset: u64,
    pub whole_len: u64,
}

impl Param {
    pub fn check_lengths(&self, weights: u64, gradient: u64) -> Result<()> {
        self.check_len("weights", weights)?;
        self.check_len("gradients", gradient)
    }

    pub fn check_len(&self, role: &str, given: u64) -> Result<()> {
        if given == self.len {
            return Ok(());
        }
        Err(Error::tensor(
            &self.name,
            format!("it was declared with {} elements, but its {role} have {given}", self.len),
        ))
    }

    pub fn check_range(&self, range: &Range<u64>) -> Result<()> {
        if range.start <= range.end && range.end <= self.len {
            return Ok(());
        }
        Err(Error::tensor(&self.name, format!("the range {range:?} is not within its {} elements", self.len)))
    }

    pub fn check_dtype(&self, role: &str, declared: Dtype, given: Dtype) -> Result<()> {
        if given == declared {
            return Ok(());
        }
        Err(Error::tensor(&self.name, format!("its {role} were declared as {declared}, but are {given}")))
    }
}

impl Params {
    /// No tensors yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// One f32 tensor named `x`.
    pub fn vector(len: u64) -> Self {
        let mut params = Self::new();
        params.add("x", len, Dtype::F32);
        params
    }

    /// Adds a tensor of `len` elements whose weights and gradients are both `dtype`.
    pub fn add(&mut self, name: impl Into<String>, len: u64, dtype: Dtype) -> ParamId {
        self.add_mixed(name, len, dtype, dtype)
    }

    /// Adds a tensor whose gradients have another number type than its weights.
    pub fn add_mixed(
        &mut self,
        name: impl Into<String>,
        len: u64,
        weights: Dtype,
        gradient: Dtype,
    ) -> ParamId {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let id = ParamId { index: self.list.len(), serial: SERIAL.fetch_add(1, Ordering::Relaxed) };
        let name = name.into();
        self.by_name.entry(name.clone()).or_insert(id.index);
        self.list.push(Param {
            serial: id.serial,
            key: name_key(&name),
            name,
            len,
            weights,
            gradient,
            offset: 0,
            whole_len: len,
        });
        id
    }

    /// Adds the elements `range` of a tensor of `whole_len` whose rest is stepped elsewhere.
    ///
    /// A shard rounds with the noise that the whole tensor would get, and loads its own part of a
    /// whole tensor's checkpoint. See also [`checkpoint::merge`](crate::checkpoint::merge).
    pub fn add_shard(
        &mut self,
        name: impl Into<String>,
        range: Range<u64>,
        whole_len: u64,
        dtype: Dtype,
    ) -> ParamId {
        let id = self.add(name, range.end.saturating_sub(range.start), dtype);
        let param = &mut self.list[id.index];
        (param.offset, param.whole_len) = (range.start, whole_len);
        id
    }

    /// Every id, in the order added.
    pub fn ids(&self) -> impl ExactSizeIterator<Item = ParamId> + '_ {
        self.list.iter().enumerate().map(|(index, param)| ParamId { index, serial: param.serial })
    }

    /// The id of the tensor called `name`.
    pub fn id(&self, name: &str) -> Option<ParamId> {
        self.by_name.get(name).map(|&index| ParamId { index, serial: self.list[index].serial })
    }

    /// The same tensors, with the same ids, but with f32 gradients: for an optimizer that steps on
    /// the sums of an [`Accumulator`](crate::Accumulator).
    #[must_use]
    pub fn with_f32_gradients(&self) -> Self {
        let mut params = self.clone();
        params.list.iter_mut().for_each(|param| param.gradient = Dtype::F32);
        params
    }

    pub(crate) fn index(&self, id: ParamId) -> Result<usize> {
        match self.list.get(id.index) {
            Some(param) if param.serial == id.serial => Ok(id.index),
            _ => Err(Error::Setting(format!(
                "the id of tensor number {} is not from the `Params` that this optimizer was made with",
                id.index
            ))),
        }
    }

    /// Resolves the ids of `items` and sorts by them, refusing one that comes twice.
    pub(crate) fn resolve<T>(
        &self,
        items: impl IntoIterator<Item = (ParamId, T)>,
    ) -> Result<Vec<(usize, T)>> {
        let indexed = items.into_iter().map(|(id, item)| Ok((self.index(id)?, item)));
        let mut indexed = indexed.collect::<Result<Vec<_>>>()?;
        indexed.sort_by_key(|(index, _)| *index);
        match indexed.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(Error::tensor(&self.list[pair[0].0].name, "it is listed twice; list it once")),
            None => Ok(indexed),
        }
    }

    /// Whether these are whole tensors, or the shard that starts them. Only that shard counts what
    /// all shards see alike, so that their reports add up.
    pub(crate) fn leads(&self) -> bool {
        self.list
            .iter()
            .find(|param| param.whole_len > 0)
            .is_none_or(|param| param.offset == 0 && param.len > 0)
    }

    /// The id of the only tensor, for the one-vector shorthands.
    pub(crate) fn only(&self) -> Result<ParamId> {
        match (self.ids().next(), self.list.len()) {
            (Some(id), 1) => Ok(id),
            (_, count) => {
                Err(Error::Setting(format!("this optimizer has {count} tensors, not one; use `step`")))
            }
        }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let mut total = 0u64;
        for (index, param) in self.list.iter().enumerate() {
            total = total.saturating_add(param.len);
            let problem = if self.by_name[&param.name] != index {
                "two tensors have this name; give each its own".to_owned()
            } else if total.max(param.whole_len) > MAX_ELEMENTS {
                format!("it takes the optimizer past the limit of {MAX_ELEMENTS} elements")
            } else if param.offset.saturating_add(param.len) > param.whole_len {
                format!("the shard ends beyond the whole tensor's {} elements", param.whole_len)
            } else {
                continue;
            };
            return Err(Error::tensor(&param.name, problem));
        }
        Ok(())
    }
}
