//! Reads one saved tensor as the run stores it: as it lies if that is the same, and otherwise through f32.

use std::io::{Read, Seek};
use std::iter::zip;
use std::ops::Range;

use safetensors::Dtype as FileDtype;

use super::container::Reader;
use super::manifest::{Role, arrays, file_dtype};
use super::pairing::Entry;
use super::{Item, Unmatched, version1};
use crate::formats::noise::Noise;
use crate::formats::{Decoded, Layout};
use crate::plan::Class;
use crate::rules::{Kind, Structure};
use crate::state::{Field, Piece, check_counters, check_planes, check_values, check_weights};
use crate::step::Counters;
use crate::{Dtype, Error, Result, State, StateFormat};

/// How one tensor is to be loaded.
pub(super) struct Source {
    /// The name in the file.
    name: String,
    /// Where the run's first element is in the file's arrays.
    start: u64,
    /// `None` if the file's planes are the run's.
    conversion: Option<Conversion>,
    pub weights: bool,
    pub average: bool,
    pub counters: Counters,
}

struct Conversion {
    /// The saved planes that are not a value by itself: compact moments, in the first slots, and extra bits.
    packed: Layout,
    packed_roles: Vec<Role<'static>>,
    /// For the compact moments of version 1.
    ratio_scale: Option<f32>,
    values: Origins,
}

/// The run's slots that the file has a value for.
type Origins = Vec<(usize, Origin)>;

#[derive(Clone, Copy)]
enum Origin {
    Array(Dtype),
    /// In this slot of the packed planes.
    Packed(usize),
}

fn faulty(name: &str, problem: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("tensor `{name}`: {problem}"))
}

/// A saved tensor, whose arrays are checked as they are asked for.
struct Saved<'a, F> {
    entry: &'a Entry<'a>,
    file: &'a Reader<F>,
    held: Range<u64>,
}

impl<F: Read + Seek> Saved<'_, F> {
    fn has(&self, role: Role<'_>) -> bool {
        self.entry.roles.contains(&role)
    }

    fn holds(&self, role: Role<'_>, dtype: FileDtype) -> bool {
        self.file.array(&role.of(self.entry.name)).is_some_and(|(found, _)| found == dtype)
    }

    fn expect(&self, role: Role<'_>, dtype: FileDtype) -> Result<()> {
        self.file.expect(&role.of(self.entry.name), dtype, self.held.end - self.held.start)
    }

    /// The type of an array of plain numbers.
    fn numbers(&self, role: Role<'_>) -> Result<Dtype> {
        let half = [Dtype::Bf16, Dtype::F16].into_iter().find(|dtype| self.holds(role, file_dtype(*dtype)));
        let dtype = half.unwrap_or(Dtype::F32);
        self.expect(role, file_dtype(dtype)).map(|()| dtype)
    }

    /// The conversion that takes no value.
    fn packed(&self, version: u64) -> Result<Conversion> {
        let (format, dtype) = match self.entry.stepped {
            Some((optimizer, tensor)) => (optimizer.format, tensor.dtype),
            None => (StateFormat::Minimal, self.numbers(Role::Weights)?),
        };
        let mut pair = Structure::default();
        if self.has(Role::Moments) && format != StateFormat::Full {
            (pair.slots, pair.moments) = (vec![("", Some(Kind::Plain)), ("", Some(Kind::Squares))], Some(0));
        }
        let (packed, mut packed_roles) = (Layout::new(&pair, dtype, dtype, format, true), Vec::new());
        for (role, dtype) in arrays(Field::Planes, &pair, &packed) {
            self.expect(role, if version == 1 && role == Role::Ratio { version1::RATIO } else { dtype })?;
            packed_roles.push(role);
        }
        let old = self.entry.stepped.filter(|_| version == 1 && pair.moments.is_some());
        let ratio_scale = old.map(|(_, tensor)| version1::ratio_scale(tensor)).transpose();
        let ratio_scale = ratio_scale.map_err(|problem| faulty(self.entry.name, problem))?;
        Ok(Conversion { packed, packed_roles, ratio_scale, values: Vec::new() })
    }

    /// The values and counts that `structure` can go on with, if any: those of its own rule, or of
    /// another that kept all that it keeps.
    fn state(&self, structure: &Structure, packed: &Layout) -> Result<(Origins, Option<Counters>)> {
        let (Some((_, tensor)), Some(group)) = (self.entry.stepped, self.entry.group()) else {
            return Ok((Vec::new(), None));
        };
        let mut values = Vec::new();
        for (slot, name) in structure.stored() {
            match structure.moments.filter(|_| packed.moments().is_some()) {
                Some(mean) if slot == mean || slot == mean + 1 => {
                    values.push((slot, Origin::Packed(slot - mean)))
                }
                _ if self.has(Role::Value(name)) => {
                    values.push((slot, Origin::Array(self.numbers(Role::Value(name))?)))
                }
                _ => {}
            }
        }
        let scalars: Option<Vec<_>> =
            structure.scalars.iter().map(|name| tensor.scalars.get(*name)).collect();
        let usable = group.optimizer == structure.name || values.len() == structure.stored().count();
        let Some(scalars) = scalars.filter(|_| usable) else { return Ok((Vec::new(), None)) };
        let mut counters = Counters { steps: tensor.steps, ..Counters::default() };
        zip(&mut counters.saved, scalars).for_each(|(scalar, saved)| *scalar = *saved);
        check_counters(structure, &counters).map_err(|problem| faulty(self.entry.name, problem))?;
        Ok((values, Some(counters)))
    }
}

impl Source {
    /// Checks all of `entry` that `tensor` takes but its values, and adds the rest to `unmatched`.
    pub fn new(
        (state, tensor): (&State<'_>, usize),
        entry: &Entry<'_>,
        (file, version): (&Reader<impl Read + Seek>, u64),
        unmatched: &mut Unmatched,
    ) -> Result<Self> {
        let (param, Class { structure, layout }) =
            (&state.plan.params.list[tensor], state.plan.class(tensor));
        let held = entry.stepped.map_or(0..entry.len, |(_, tensor)| tensor.held());
        if param.offset < held.start || param.offset + param.len > held.end {
            let problem =
                format!("this file has only the shard {held:?}; join the shards with `checkpoint::merge`");
            return Err(faulty(entry.name, problem));
        }
        let (start, saved) = (param.offset - held.start, Saved { entry, file, held });
        let mut conversion = saved.packed(version)?;
        let (values, counters) = saved.state(structure, &conversion.packed)?;
        conversion.values = values;
        list_unmatched_state(
            structure,
            &param.name,
            entry,
            (&conversion.values, counters.is_some()),
            unmatched,
        );

        // An empty tensor has nothing to lose.
        let mut take = |ours: bool, theirs: bool, item: fn(String) -> Item| {
            match (ours, theirs) {
                (true, false) if entry.len > 0 => unmatched.missing.push(item(param.name.clone())),
                (false, true) if entry.len > 0 => unmatched.left_over.push(item(entry.name.to_owned())),
                _ => {}
            }
            ours && theirs
        };
        let averaged = entry.stepped.is_some_and(|(optimizer, _)| optimizer.settings.average_decay.is_some());
        let weights = take(state.place.has_weights(tensor), saved.has(Role::Weights), Item::Weights);
        let average = take(state.plan.averaged, averaged, Item::Average);
        if weights {
            saved.expect(Role::Weights, file_dtype(conversion.packed.weights))?;
        }
        if average {
            saved.expect(Role::Average, FileDtype::F32)?;
        }
        let started =
            entry.stepped.is_some_and(|(_, tensor)| tensor.started) && (average || !state.plan.averaged);

        let same_planes = counters.is_some()
            && conversion.ratio_scale.is_none()
            && (conversion.packed.weights, conversion.packed.remainder) == (layout.weights, layout.remainder)
            && conversion.packed.moments().is_some() == layout.moments().is_some()
            && arrays(Field::Planes, structure, layout)
                .into_iter()
                .all(|(role, dtype)| saved.holds(role, dtype));
        Ok(Self {
            name: entry.name.to_owned(),
            start,
            conversion: (!same_planes).then_some(conversion),
            weights,
            average,
            counters: Counters { started, ..counters.unwrap_or_default() },
        })
    }

    /// Adds to `pieces` all that is to be written of a tensor's elements `chunk`, and checks its values.
    pub fn read(
        &self,
        (state, tensor): (&State<'_>, usize),
        chunk: Range<u64>,
        file: &mut Reader<impl Read + Seek>,
        pieces: &mut Vec<Piece>,
    ) -> Result<()> {
        let (class, len) = (state.plan.class(tensor), (chunk.end - chunk.start) as usize);
        let (Class { structure, layout }, faulty) = (class, |problem| faulty(&self.name, problem));
        let mut read = |role: Role<'_>, size: usize| {
            let mut bytes = vec![0; len * size];
            file.read(&role.of(&self.name), self.start + chunk.start, &mut bytes).map(|()| bytes)
        };
        let mut add = |field, arrays| pieces.push(Piece { tensor, field, range: chunk.clone(), arrays });
        if state.plan.averaged {
            add(Field::Average, vec![if self.average { read(Role::Average, 4)? } else { vec![0; 4 * len] }]);
        }
        let Some(Conversion { packed, packed_roles, ratio_scale, values }) = &self.conversion else {
            let planes = zip(arrays(Field::Planes, structure, layout), &layout.planes);
            let planes =
                planes.map(|((role, _), plane)| read(role, plane.size())).collect::<Result<Vec<_>>>()?;
            check_planes(class, &planes).map_err(faulty)?;
            add(Field::Planes, planes);
            if self.weights {
                add(Field::Weights, vec![read(Role::Weights, layout.weights.size())?]);
            }
            return Ok(());
        };

        let planes = zip(packed_roles, &packed.planes).map(|(role, plane)| read(*role, plane.size()));
        let planes = planes.collect::<Result<Vec<_>>>()?;
        let (mut saved, mut decoded) = (Decoded::new(packed, &planes, len), Decoded::zeroed(len));
        if let Some(scale) = ratio_scale {
            version1::decode_moments(packed, &planes, *scale, &mut saved);
        }
        for &(slot, origin) in values {
            decoded.slots[slot] = match origin {
                Origin::Array(dtype) => {
                    dtype.decode(&read(Role::Value(structure.slots[slot].0), dtype.size())?)
                }
                Origin::Packed(slot) => std::mem::take(&mut saved.slots[slot]),
            };
            check_values(structure, slot, decoded.slots[slot].iter().copied()).map_err(faulty)?;
        }
        let noise = state.noise(tensor, self.counters.steps, chunk.start);
        let mut weights = self.weights.then(|| read(Role::Weights, packed.weights.size())).transpose()?;
        // Extra bits mean nothing beside weights of another type.
        if packed.weights == layout.weights {
            decoded.remainders = saved.remainders;
        } else if let Some(bytes) = &mut weights {
            let (stored, exact) =
                (packed.weights.decode(bytes), packed.decode_weights(bytes, &saved.remainders));
            *bytes = retype(layout, &stored, exact, noise, &mut decoded.remainders).map_err(faulty)?;
        }
        let mut planes = Piece::zeroed(state.plan, tensor, Field::Planes, chunk.clone()).arrays;
        decoded.encode(layout, noise, &mut planes);
        add(Field::Planes, planes);
        weights.into_iter().for_each(|bytes| add(Field::Weights, vec![bytes]));
        Ok(())
    }
}

/// The bytes and `remainders` of weights in `layout`'s type, from their values as `stored` and with their
/// extra bits. One that was not finite, such as a mask's −∞, stays what it was.
fn retype(
    layout: &Layout,
    stored: &[f32],
    mut exact: Vec<f32>,
    noise: Noise,
    remainders: &mut [i16],
) -> Result<Vec<u8>, String> {
    let non_finite = || stored.iter().enumerate().filter(|(_, weight)| !weight.is_finite());
    non_finite().for_each(|(index, _)| exact[index] = 0.0);
    check_weights(layout, &exact)?;
    let size = layout.weights.size();
    let mut bytes = vec![0; exact.len() * size];
    layout.encode_weights(&exact, noise, &mut bytes, remainders);
    for (index, weight) in non_finite() {
        bytes[index * size..][..size].copy_from_slice(&layout.weights.encode(&[*weight]));
    }
    Ok(bytes)
}

/// Lists the values and scalars that the tensor `name` or its `entry` has besides those taken.
fn list_unmatched_state(
    structure: &Structure,
    name: &str,
    entry: &Entry<'_>,
    (values, takes_scalars): (&[(usize, Origin)], bool),
    unmatched: &mut Unmatched,
) {
    let mut taken: Vec<&str> = if takes_scalars { structure.scalars.clone() } else { Vec::new() };
    for (slot, origin) in values {
        taken.push(structure.slots[*slot].0);
        taken.extend(matches!(origin, Origin::Packed(_)).then_some("moments"));
    }
    let item = |tensor: &str, value: &str| {
        (!taken.contains(&value)).then(|| Item::State { tensor: tensor.to_owned(), value: value.to_owned() })
    };
    let ours = structure.stored().map(|(_, value)| value).chain(structure.scalars.iter().copied());
    unmatched.missing.extend(ours.filter_map(|value| item(name, value)));
    let arrays = entry.roles.iter().filter_map(|role| match role {
        Role::Value(value) => Some(*value),
        Role::Moments => Some("moments"),
        _ => None,
    });
    let scalars = entry.stepped.iter().flat_map(|(_, tensor)| tensor.scalars.keys().map(String::as_str));
    unmatched.left_over.extend(arrays.chain(scalars).filter_map(|value| item(entry.name, value)));
}
