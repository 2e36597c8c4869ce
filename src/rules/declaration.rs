use std::ops::RangeInclusive;

use super::MAX_STATE;
use crate::error::{in_range, is_decay};
use crate::{Error, Result};

/// Keeps the product of two hyperparameters finite in f32.
pub(crate) const LARGEST_NUMBER: f64 = 1e18;

/// What a state value is, which tells the formats how far it may be compacted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A value that bears stochastic rounding to bf16.
    Plain,
    /// A sum or mean of squared gradients. It bears bf16, and it makes the kernel refuse a
    /// gradient whose square overflows.
    Squares,
    /// A value that stays f32 in every format.
    Exact,
}

/// What a [`Rule`](crate::Rule) tells the library about itself.
///
/// Each call checks a value and declares its name to the WGSL. A value out of range becomes the
/// error of the constructor or step that meets it.
#[must_use]
#[derive(Debug)]
pub struct Declaration {
    pub(crate) structure: Structure,
    pub(crate) lr: f64,
    pub(crate) weight_decay: f64,
    pub(crate) maximize: bool,
    pub(crate) moment_decays: Option<(f64, f64)>,
    pub(crate) hyper: Vec<f32>,
    pub(crate) error: Option<Error>,
}

/// The part of a declaration that decides kernels and allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Structure {
    pub name: &'static str,
    pub wgsl: &'static str,
    pub fields: Vec<(&'static str, Field)>,
    pub flags: Vec<(&'static str, bool)>,
    /// The kind is `None` where the options leave a value out.
    pub slots: Vec<(&'static str, Option<Kind>)>,
    /// The slot of a mean whose mean square is in the next one.
    pub moments: Option<usize>,
    pub scalars: Vec<&'static str>,
    pub decoupled: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Field {
    Number,
    Decay,
}

impl Declaration {
    /// Starts with the rule's name, its WGSL and its learning rate.
    pub fn new(name: &'static str, wgsl: &'static str, lr: f64) -> Self {
        let structure = Structure { name, wgsl, ..Structure::default() };
        Self {
            structure,
            lr,
            weight_decay: 0.0,
            maximize: false,
            moment_decays: None,
            hyper: Vec::new(),
            error: None,
        }
        .checked(in_range("lr", lr, 0.0..=LARGEST_NUMBER))
    }

    /// Adds `rate`·x to the gradient, or if `decoupled` multiplies x by 1 − lr·`rate` first.
    pub fn weight_decay(mut self, rate: f64, decoupled: bool) -> Self {
        (self.weight_decay, self.structure.decoupled) = (rate, decoupled);
        self.checked(in_range("weight_decay", rate, 0.0..=LARGEST_NUMBER))
    }

    /// Climbs instead of descending.
    pub fn maximize(mut self, maximize: bool) -> Self {
        self.maximize = maximize;
        self
    }

    /// Declares `h.NAME`, an `f32` from 0 to 1e18.
    pub fn number(self, name: &'static str, value: f64) -> Self {
        self.number_in(name, value, 0.0..=LARGEST_NUMBER)
    }

    /// Declares `h.NAME`, an `f32` within `range`.
    pub fn number_in(mut self, name: &'static str, value: f64, range: RangeInclusive<f64>) -> Self {
        self.structure.fields.push((name, Field::Number));
        self.hyper.push(value as f32);
        self.checked(in_range(name, value, range))
    }

    /// Declares `h.eps`, at least 1e-18. A smaller one could not stand in for a square that f32
    /// has flushed to zero, and the step would be huge.
    pub fn eps(self, value: f64) -> Self {
        self.number_in("eps", value, 1e-18..=LARGEST_NUMBER)
    }

    /// Declares `h.NAME`, a `Decay`: a rate β in [0, 1) with the fields `value`, `complement`
    /// (1 − β) and `ln`, each worked out in f64.
    pub fn decay(mut self, name: &'static str, beta: f64) -> Self {
        self.structure.fields.push((name, Field::Decay));
        // ln 0 is −∞, which WGSL need not handle; e⁻⁸⁰ is as good as 0.
        self.hyper.extend([beta, 1.0 - beta, beta.ln().max(-80.0)].map(|field| field as f32));
        self.checked(is_decay(name, beta))
    }

    /// Declares the WGSL constant `NAME`, a `bool` that is fixed at construction.
    pub fn flag(mut self, name: &'static str, on: bool) -> Self {
        self.structure.flags.push((name, on));
        self
    }

    /// Declares the next state value: `s.NAME` in WGSL, and the next entry of `state` in Rust.
    pub fn state(self, name: &'static str, kind: Kind) -> Self {
        self.state_if(true, name, kind)
    }

    /// Declares a state value that is stored only if `needed`, and otherwise reads as 0.
    pub fn state_if(mut self, needed: bool, name: &'static str, kind: Kind) -> Self {
        let room = self.structure.slots.len() < MAX_STATE;
        if room {
            self.structure.slots.push((name, needed.then_some(kind)));
        }
        self.require(room, "a rule has at most 4 state values")
    }

    /// Declares the next two state values, by name and decay, as the moving averages of the
    /// gradient and of its square. Compact formats store such a pair in 2 bytes.
    pub fn moments(mut self, mean: (&'static str, f64), squares: (&'static str, f64)) -> Self {
        let (slot, first) = (self.structure.slots.len(), self.structure.moments.is_none());
        if slot + 2 <= MAX_STATE {
            (self.structure.moments, self.moment_decays) = (Some(slot), Some((mean.1, squares.1)));
        }
        self.require(first, "a rule has at most one pair of moments")
            .state(mean.0, Kind::Plain)
            .state(squares.0, Kind::Squares)
    }

    /// Names the next entry of `saved`, which `prepare` keeps for each tensor from step to step.
    pub fn scalar(mut self, name: &'static str) -> Self {
        self.structure.scalars.push(name);
        let room = self.structure.scalars.len() <= 4;
        self.require(room, "a rule has at most 4 scalars")
    }

    /// Refuses the settings with `message` unless `condition` holds.
    pub fn require(self, condition: bool, message: &str) -> Self {
        self.checked(if condition { Ok(()) } else { Err(Error::Setting(message.to_owned())) })
    }

    /// The names of the state values that these options store.
    pub fn state_names(&self) -> Vec<&'static str> {
        self.structure.stored().map(|(_, name)| name).collect()
    }

    fn checked(mut self, result: Result<()>) -> Self {
        self.error = self.error.or(result.err());
        self
    }
}

impl Structure {
    /// The slots that hold a value, with their names.
    pub fn stored(&self) -> impl Iterator<Item = (usize, &'static str)> + '_ {
        self.slots.iter().enumerate().filter_map(|(slot, (name, kind))| kind.map(|_| (slot, *name)))
    }

    /// Whether each slot holds a value.
    pub fn stored_slots(&self) -> [bool; MAX_STATE] {
        std::array::from_fn(|slot| self.slots.get(slot).is_some_and(|(_, kind)| kind.is_some()))
    }

    /// Whether a gradient whose square overflows is refused.
    pub fn squares_gradient(&self) -> bool {
        self.slots.iter().any(|(_, kind)| *kind == Some(Kind::Squares))
    }

    /// Names the first thing in which `other` differs.
    pub fn difference(&self, other: &Self) -> Option<String> {
        if self == other {
            return None;
        }
        let flag = self.flags.iter().zip(&other.flags).find(|(ours, theirs)| ours != theirs);
        Some(match flag {
            _ if self.name != other.name => format!("the rule ({}, not {})", self.name, other.name),
            _ if self.decoupled != other.decoupled => "whether weight decay is decoupled".to_owned(),
            Some(((flag, _), _)) => format!("whether `{}` is on", flag.to_lowercase()),
            None => format!("the state that {} declares", self.name),
        })
    }
}
