//! Choosing a built-in rule at run time.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::{Map, Value};

use super::AnyRule;
use crate::{Error, Result};

/// The key under which a serialized [`AnyRule`] keeps its name.
pub(crate) const NAME_KEY: &str = "optimizer";

/// Declares each rule's module and makes the rule a variant of `AnyRule`.
macro_rules! register {
    ($($module:ident: $($rule:ident),+;)+) => {
        $(mod $module; pub use $module::{$($rule),+};)+
        pub(crate) use registry::NAME_KEY;

        /// The rules alone, for the crate's root.
        pub(crate) mod builtin {
            pub use super::{$($($rule,)+)+};
        }

        /// Any built-in rule, chosen at run time. It runs as fast as the rule itself, and each
        /// group of one optimizer may have another.
        ///
        /// It parses from a name in any letter case, and deserializes from the rule's options
        /// beside the key `optimizer`:
        ///
        /// ```
        /// use fusestep::{AdamW, AnyRule};
        ///
        /// assert_eq!("adamw".parse::<AnyRule>()?, AdamW::default().into());
        /// let rule: AnyRule = serde_json::from_str(r#"{"optimizer": "AdamW", "lr": 0.01}"#)?;
        /// assert_eq!(rule, AdamW { lr: 0.01, ..Default::default() }.into());
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        pub enum AnyRule {
            $($(#[doc = concat!("[`", stringify!($rule), "`].")] $rule($rule),)+)+
        }

        $($(impl From<$rule> for AnyRule {
            fn from(rule: $rule) -> Self {
                Self::$rule(rule)
            }
        })+)+

        impl AnyRule {
            /// Every rule at its defaults, and every set of options that selects another kernel
            /// (such as `Nesterov` and `AMSGrad`), under the name that parses to it.
            pub fn presets() -> Vec<(&'static str, Self)> {
                let mut all = Vec::new();
                $($(all.extend($rule::presets().into_iter().map(|(name, rule)| (name, rule.into())));)+)+
                all
            }

            /// The rule's name, which is its class in `torch.optim` where it has one.
            pub fn name(&self) -> &'static str {
                match self { $($(Self::$rule(_) => $rule::NAME,)+)+ }
            }

            /// The learning rate.
            pub fn lr_mut(&mut self) -> &mut f64 {
                match self { $($(Self::$rule(rule) => &mut rule.lr,)+)+ }
            }

            fn options(&self) -> serde_json::Result<serde_json::Value> {
                match self { $($(Self::$rule(rule) => serde_json::to_value(rule),)+)+ }
            }

            fn with_options(&self, options: serde_json::Value) -> Result<Self, String> {
                match self { $($(Self::$rule(_) => registry::parse_options(options).map(Self::$rule),)+)+ }
            }
        }

        impl Rule for AnyRule {
            fn declare(&self) -> Declaration {
                match self { $($(Self::$rule(rule) => rule.declare(),)+)+ }
            }

            fn prepare(&self, lr: f64, t: f64, saved: &mut [f64; 4]) -> [f64; 4] {
                match self { $($(Self::$rule(rule) => rule.prepare(lr, t, saved),)+)+ }
            }

            #[inline(always)]
            fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
                match self { $($(Self::$rule(rule) => rule.update(k, x, g, state),)+)+ }
            }

            fn visit<V: Visitor>(&self, visitor: V) -> V::Output {
                match self { $($(Self::$rule(rule) => rule.visit(visitor),)+)+ }
            }
        }
    };
}

/// Parses options, naming the one whose value has the wrong type.
pub(super) fn parse_options<R: de::DeserializeOwned>(options: Value) -> Result<R, String> {
    serde_path_to_error::deserialize(options).map_err(|error| error.to_string())
}

impl FromStr for AnyRule {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let presets = Self::presets();
        let found = presets.iter().find(|(preset, _)| preset.eq_ignore_ascii_case(name.trim()));
        found.map(|(_, rule)| *rule).ok_or_else(|| {
            let names: Vec<_> = presets.iter().map(|(name, _)| *name).collect();
            Error::Setting(format!("there is no method `{name}`; choose from {}", names.join(", ")))
        })
    }
}

impl Serialize for AnyRule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut options = self.options().map_err(ser::Error::custom)?;
        options[NAME_KEY] = self.name().into();
        options.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for AnyRule {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut given = Map::deserialize(deserializer)?;
        let name = given.remove(NAME_KEY).ok_or_else(|| de::Error::missing_field(NAME_KEY))?;
        let preset: Self =
            String::deserialize(name).map_err(de::Error::custom)?.parse().map_err(de::Error::custom)?;
        let mut options = preset.options().map_err(de::Error::custom)?;
        for (key, value) in given {
            options[key] = value;
        }
        preset.with_options(options).map_err(|error| de::Error::custom(format!("{}: {error}", preset.name())))
    }
}
