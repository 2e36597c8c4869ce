//! The host's twins of the structs in `shaders/`.

use bytemuck::{Pod, Zeroable};

use crate::guard::{Scaler, Verdict as HostVerdict};
use crate::{GuardConfig, LossScale, Measurement, Report};

/// Defines plain structs, and for the layout test the offsets of their fields.
macro_rules! twins {
    ($(struct $name:ident { $($field:ident: $type:ty,)+ })+) => {
        $(
            #[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
            #[repr(C)]
            pub(super) struct $name { $(pub $field: $type,)+ }
        )+

        #[cfg(test)]
        const OFFSETS: &[(&str, usize, &[(&str, usize)])] =
            &[$((stringify!($name), size_of::<$name>(), &[$((stringify!($field), std::mem::offset_of!($name, $field)),)+]),)+];
    };
}

twins! {
    struct Verdict {
        scale: f32,
        exponent: i32,
        max_value: f32,
        non_finite: u32,
        norm: f32,
        norm_exponent: i32,
        loss_scale: f32,
        unscale: f32,
    }
    struct Partial {
        small: f32,
        medium: f32,
        large: f32,
        non_finite: u32,
    }
    struct Guard {
        loss_scale: f32,
        clean_steps: u32,
        padding: [u32; 2],
        total: Partial,
        verdict: Verdict,
    }
    struct Settings {
        given: Partial,
        measured: u32,
        multiplier: f32,
        max_norm: f32,
        max_value: f32,
        fixed_scale: f32,
        growth: f32,
        backoff: f32,
        interval: u32,
        min_scale: f32,
    }
    struct Counters {
        saved: [f32; 4],
        steps: u64,
        started: u32,
        swapped: u32,
    }
    struct Ledger {
        non_finite: u64,
        skipped_in_a_row: u64,
        steps_taken: u64,
        steps_skipped: u64,
        last: Verdict,
    }
    struct Bound {
        tensor: u32,
        record: u32,
        group: u32,
        noise_key: u32,
        reports: u32,
        leads: u32,
        frozen: u32,
    }
    struct Group {
        lr: f32,
        sign: f32,
        weight_decay: f32,
        average_rate: f32,
        seed_key: u32,
        action: u32,
    }
    struct Share {
        tensor: u32,
        start: u32,
        end: u32,
    }
    struct TensorSum {
        sum: Partial,
        unscale: f32,
    }
    struct Job {
        len: u32,
        record: u32,
        first: u32,
        own_at: u32,
        weights_window: u32,
        weights_at: u32,
        gradient_window: u32,
        gradient_at: u32,
    }
}

/// What a group's numbers ask of `shaders/prepare.wgsl`.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Action {
    Step = 0,
    SwapIn = 1,
    SwapOut = 2,
}

/// The size of a `Record` whose `Hyper` has this many words. The host never looks inside one.
pub(super) fn record_size(hyper_words: usize) -> u64 {
    (92 + 4 * hyper_words as u64).next_multiple_of(16)
}

/// `NORM_SHIFT` in `shaders/ledger.wgsl`, as it acts on a square.
const SQUARES_SHIFT: i32 = 2 * 84;

impl From<Partial> for Measurement {
    fn from(Partial { small, medium, large, non_finite }: Partial) -> Self {
        let shift = 2f64.powi(SQUARES_SHIFT);
        Self {
            sum_of_squares: f64::from(small) / shift + f64::from(medium) + f64::from(large) * shift,
            non_finite: non_finite.into(),
        }
    }
}

impl From<Measurement> for Partial {
    fn from(Measurement { sum_of_squares: sum, non_finite }: Measurement) -> Self {
        let (shift, none) = (2f64.powi(SQUARES_SHIFT), Self::default());
        match sum {
            _ if non_finite != 0 => Self { non_finite: non_finite.try_into().unwrap_or(u32::MAX), ..none },
            ..1e-24 => Self { small: (sum * shift) as f32, ..none },
            ..1e24 => Self { medium: sum as f32, ..none },
            _ => Self { large: (sum / shift) as f32, ..none },
        }
    }
}

impl Settings {
    pub fn new(config: &GuardConfig, given: Option<Measurement>) -> Self {
        let mut settings = Self {
            given: given.unwrap_or_default().into(),
            measured: (config.measures() || given.is_some()).into(),
            multiplier: config.multiplier as f32,
            max_norm: config.max_norm.unwrap_or(-1.0) as f32,
            min_scale: config.least_scale(),
            max_value: config.max_value.unwrap_or(HostVerdict::UNGUARDED.max_value) as f32,
            ..Self::default()
        };
        match config.loss_scale {
            LossScale::Dynamic { growth, backoff, interval, .. } => {
                (settings.growth, settings.backoff, settings.interval) =
                    (growth as f32, backoff as f32, interval);
            }
            fixed => settings.fixed_scale = fixed.initial() as f32,
        }
        settings
    }
}

impl From<Scaler> for Guard {
    /// Its verdict lets every gradient through as it is.
    fn from(Scaler { loss_scale, clean_steps }: Scaler) -> Self {
        let max_value = HostVerdict::UNGUARDED.max_value as f32;
        let verdict = Verdict { scale: 1.0, max_value, norm: -1.0, loss_scale, ..Verdict::default() };
        Self { loss_scale, clean_steps, verdict, ..Self::default() }
    }
}

impl From<Ledger> for Report {
    fn from(Ledger { non_finite, skipped_in_a_row, steps_taken, steps_skipped, last }: Ledger) -> Self {
        let gradient_norm = (last.norm >= 0.0).then(|| f64::from(last.norm) * 2f64.powi(last.norm_exponent));
        let loss_scale = last.loss_scale.into();
        Self { steps_taken, steps_skipped, skipped_in_a_row, non_finite, gradient_norm, loss_scale }
    }
}

impl From<Report> for Ledger {
    fn from(report: Report) -> Self {
        let Report { steps_taken, steps_skipped, skipped_in_a_row, non_finite, gradient_norm, loss_scale } =
            report;
        let norm = gradient_norm.unwrap_or(-1.0);
        let norm_exponent = if norm > 0.0 { norm.log2() as i32 } else { 0 };
        let last = Verdict {
            norm: (norm / 2f64.powi(norm_exponent)) as f32,
            norm_exponent,
            loss_scale: loss_scale as f32,
            ..Verdict::default()
        };
        Self { non_finite, skipped_in_a_row, steps_taken, steps_skipped, last }
    }
}

impl From<Counters> for crate::step::Counters {
    fn from(Counters { saved, steps, started, swapped }: Counters) -> Self {
        Self { steps, saved: saved.map(f64::from), started: started != 0, swapped: swapped != 0 }
    }
}

impl From<crate::step::Counters> for Counters {
    fn from(crate::step::Counters { steps, saved, started, swapped }: crate::step::Counters) -> Self {
        Self {
            saved: saved.map(|value| value as f32),
            steps,
            started: started.into(),
            swapped: swapped.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::{Adam, Config, Params, Rule};

    #[test]
    fn structs_lie_as_naga_lays_them_out() {
        let mut layouts = HashMap::new();
        for shader in crate::gpu::shaders(&Config::new(Adam::default()), &Params::vector(1)).unwrap() {
            for (_, ty) in naga::front::wgsl::parse_str(&shader.source).unwrap().types.iter() {
                if let (Some(name), naga::TypeInner::Struct { members, span }) = (&ty.name, &ty.inner) {
                    let offsets =
                        members.iter().map(|member| (member.name.clone().unwrap(), member.offset as usize));
                    layouts.insert(name.clone(), (offsets.collect::<Vec<_>>(), *span as usize));
                }
            }
        }
        for &(name, size, fields) in OFFSETS {
            let (members, span) = &layouts[name];
            let members: Vec<_> = members.iter().map(|(name, offset)| (name.as_str(), *offset)).collect();
            assert_eq!(&members[..fields.len()], fields, "{name}");
            // Some have a last member of varying size, which starts where the host's struct ends.
            assert_eq!(members.get(fields.len()).map_or(*span, |(_, offset)| *offset), size, "{name}");
        }
        assert_eq!(layouts["Record"].1 as u64, record_size(Adam::default().declare().hyper.len() + 1));
    }
}
