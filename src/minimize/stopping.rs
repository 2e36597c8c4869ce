use super::Stop;
use crate::Measurement;

/// How many times the first gradient norm, with a worse loss, is divergence: in mid-run, where a
/// method may still recover, and at the end.
const BLOWN_UP: f64 = 1e6;
const ENDED_WORSE: f64 = 10.0;

/// What a check sees.
pub(super) struct Observation {
    /// Since the last check.
    pub losses: Vec<f64>,
    pub gradient: Measurement,
    /// Whether a step has left any element as it was for not being finite.
    pub refused: bool,
}

impl Observation {
    pub fn gradient_norm(&self) -> f64 {
        if self.gradient.non_finite == 0 { self.gradient.sum_of_squares.sqrt() } else { f64::INFINITY }
    }
}

pub(super) struct Stopping {
    gradient_norm: Option<f64>,
    patience: Option<(u64, f64)>,
    /// Makes smaller better.
    sign: f64,
    /// The loss and the gradient norm at the start.
    start: Option<(Option<f64>, f64)>,
    /// The best mean loss, and its step.
    best: Option<(f64, u64)>,
    worst: f64,
}

impl Stopping {
    pub fn new(gradient_norm: Option<f64>, patience: Option<(u64, f64)>, maximize: bool) -> Self {
        Self {
            gradient_norm,
            patience,
            sign: if maximize { -1.0 } else { 1.0 },
            start: None,
            best: None,
            worst: f64::MIN,
        }
    }

    pub fn check(&mut self, step: u64, seen: &Observation, last: bool) -> Option<Stop> {
        let norm = seen.gradient_norm();
        let loss = (!seen.losses.is_empty())
            .then(|| self.sign * seen.losses.iter().sum::<f64>() / seen.losses.len() as f64);
        let (first_loss, first_norm) = *self.start.get_or_insert((loss, norm));
        // A run that has overshot and come back has a bad mean, but has not diverged.
        let lasting = loss.zip(seen.losses.last()).map(|(mean, last)| mean.min(self.sign * last));
        let grown = |factor: f64| {
            norm > factor * first_norm
                && first_norm > 0.0
                && lasting.zip(first_loss).is_none_or(|(now, first)| now > first)
        };

        // A mini-batch's loss can double by chance, but is then seldom also the worst so far.
        let climbing =
            lasting.zip(first_loss).is_some_and(|(now, first)| now > self.worst && now > first + first.abs());
        self.worst = self.worst.max(lasting.unwrap_or(f64::MIN));

        if seen.refused || !norm.is_finite() || loss.is_some_and(|loss| !loss.is_finite()) || grown(BLOWN_UP)
        {
            return Some(Stop::Diverged);
        }
        if self.gradient_norm.is_some_and(|limit| norm <= limit) {
            return Some(Stop::GradientNorm);
        }
        let stalled = self.patience.zip(loss).is_some_and(|((patience, tolerance), loss)| match self.best {
            Some((best, since)) if loss >= best - tolerance * best.abs() => step - since >= patience,
            _ => {
                self.best = Some((loss, step));
                false
            }
        });
        let stop = if stalled { Stop::NoImprovement } else { last.then_some(Stop::StepLimit)? };
        Some(if climbing || grown(ENDED_WORSE) { Stop::Diverged } else { stop })
    }
}
