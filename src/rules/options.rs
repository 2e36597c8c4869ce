/// Defines a built-in rule's struct: the options that all rules share, then its own, each with
/// its default. `presets` names the option sets that select another kernel.
macro_rules! rule_options {
    (
        $(#[$doc:meta])*
        $rule:ident as $name:literal {
            lr = $lr:literal, weight_decay = $weight_decay:literal, decoupled = $decoupled:literal;
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)*
        }
        $(presets { $($preset:literal: { $($option:ident: $value:expr),* },)* })?
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $rule {
            #[doc = concat!("The learning rate α. Default: ", stringify!($lr), ".")]
            pub lr: f64,
            $(
                $(#[$field_doc])*
                #[doc = concat!("Default: ", stringify!($default), ".")]
                pub $field: $type,
            )*
            #[doc = concat!("The weight decay λ. Default: ", stringify!($weight_decay), ".")]
            pub weight_decay: f64,
            /// Whether decay multiplies x by 1 − αλ before the step, instead of adding λx to g.
            #[doc = concat!("Default: ", stringify!($decoupled), ".")]
            pub decoupled_weight_decay: bool,
            /// Whether to climb instead of descending. Default: false.
            pub maximize: bool,
        }

        impl Default for $rule {
            fn default() -> Self {
                Self {
                    lr: $lr,
                    $($field: $default,)*
                    weight_decay: $weight_decay,
                    decoupled_weight_decay: $decoupled,
                    maximize: false,
                }
            }
        }

        impl $rule {
            pub(super) const NAME: &str = $name;

            pub(super) fn presets() -> Vec<(&'static str, Self)> {
                vec![($name, Self::default()) $($(, ($preset, Self { $($option: $value,)* ..Self::default() }))*)?]
            }

            fn shared_options(&self, wgsl: &'static str) -> $crate::rules::Declaration {
                $crate::rules::Declaration::new($name, wgsl, self.lr)
                    .weight_decay(self.weight_decay, self.decoupled_weight_decay)
                    .maximize(self.maximize)
            }
        }
    };
}
