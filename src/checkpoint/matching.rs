//! What the caller says to, and hears from, a load that takes what matches.

use std::fmt;

type Rename<'a> = Box<dyn Fn(&str) -> Option<String> + 'a>;

/// How [`Checkpoint::read_matching`](crate::Checkpoint::read_matching_async) pairs a file with a run
/// that has changed.
///
/// ```
/// # use fusestep::checkpoint::Matching;
/// let matching = Matching::new().rename(|name| name.replace("backbone.", "encoder.")).keep_settings();
/// ```
#[must_use]
#[derive(Default)]
pub struct Matching<'a> {
    rename: Option<Rename<'a>>,
    pub(super) keep_settings: bool,
}

impl<'a> Matching<'a> {
    /// Pairs tensors of the same name, and takes the file's settings wherever they fit.
    pub fn new() -> Self {
        Self::default()
    }

    /// Maps each name in the file to its name in this run, or to `None` to leave that tensor out.
    pub fn rename<N: Into<Option<String>>>(self, rename: impl Fn(&str) -> N + 'a) -> Self {
        Self { rename: Some(Box::new(move |name| rename(name).into())), ..self }
    }

    /// Keeps the optimizers' and the guard's settings as they are. The saved loss scale is then
    /// taken only if it was dynamic and still is.
    pub fn keep_settings(self) -> Self {
        Self { keep_settings: true, ..self }
    }

    pub(super) fn name_here(&self, saved: &str) -> Option<String> {
        self.rename.as_ref().map_or_else(|| Some(saved.to_owned()), |rename| rename(saved))
    }
}

/// What a load could not pair. It displays as the first few of each list.
#[must_use = "it tells what was not loaded"]
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Unmatched {
    /// What this run has and the file did not give it, by this run's names.
    pub missing: Vec<Item>,
    /// What the file has and this run did not take, by the file's names.
    pub left_over: Vec<Item>,
}

/// Something that only a run or only a file has.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Item {
    /// All of this tensor. One whose length has changed is both missing and left over.
    Tensor(String),
    /// This tensor's weights.
    Weights(String),
    /// This tensor's moving average.
    Average(String),
    /// A part of a tensor's state.
    State {
        /// The tensor's name.
        tensor: String,
        /// The name of the value or scalar, such as `exp_avg`, or `moments` for a compact pair.
        value: String,
    },
    /// The options of a group, whose tensors were saved with another rule or with unlike options.
    Settings {
        /// The optimizer's place in the checkpoint, from 0.
        optimizer: usize,
        /// 0 for the default rule; groups count from 1.
        group: usize,
    },
    /// The guard.
    Guard,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tensor(name) => write!(f, "`{name}`"),
            Self::Weights(name) => write!(f, "the weights of `{name}`"),
            Self::Average(name) => write!(f, "the moving average of `{name}`"),
            Self::State { tensor, value } => write!(f, "`{value}` of `{tensor}`"),
            Self::Settings { optimizer, group } => {
                write!(f, "the settings of optimizer {optimizer}'s group {group}")
            }
            Self::Guard => write!(f, "the guard"),
        }
    }
}

impl fmt::Display for Unmatched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let some_of = |items: &[Item]| {
            let shown = items.iter().take(5).map(Item::to_string).collect::<Vec<_>>().join(", ");
            match items.len() {
                0 => "nothing".to_owned(),
                1..=5 => shown,
                count => format!("{shown} and {} more", count - 5),
            }
        };
        write!(
            f,
            "missing from the file: {}; left over in it: {}",
            some_of(&self.missing),
            some_of(&self.left_over)
        )
    }
}
