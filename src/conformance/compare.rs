use std::iter::zip;

/// Above the floor of a compact mean square, which stands for 0.
const NEGLIGIBLE: f64 = 1e-30;

/// How far one array of results is from what was expected, gathered a run of elements at a time.
#[derive(Default)]
pub(super) struct Difference {
    pub count: u64,
    /// Sums of squares: of the errors, of what they are measured against, and of the values.
    errors: f64,
    scales: f64,
    values: f64,
    outliers: u64,
    pub first_outlier: Option<String>,
}

/// What rounding explains in one element.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    /// A share of the largest change that the run makes.
    pub of_change: f64,
    /// A share of the element's own value.
    pub of_value: f64,
}

/// Elements from `first` on: as they started, as they should be, and as they are.
pub(super) struct Run<'a> {
    pub tensor: &'a str,
    pub first: u64,
    pub start: &'a [f64],
    pub expected: &'a [f64],
    pub actual: &'a [f64],
    /// How much of each error is the fault of the data, and does not count.
    pub slack: &'a [f64],
}

impl Difference {
    /// `largest_change` is over all tensors, so that a short one is not held to a chance small change.
    pub fn add(&mut self, run: &Run<'_>, tolerance: Tolerance, largest_change: f64) {
        for (index, (start, (expected, actual))) in
            zip(run.first.., zip(run.start, zip(run.expected, run.actual)))
        {
            let (error, slack) = ((actual - expected).abs(), run.slack[(index - run.first) as usize]);
            let (error, size) =
                (if error < slack { 0.0 } else { error - slack }, expected.abs().max(start.abs()));
            self.count += 1;
            self.errors += error * error;
            self.scales += (expected - start) * (expected - start);
            self.values += size * size;
            if error.is_nan()
                || error > tolerance.of_change * largest_change + tolerance.of_value * size + NEGLIGIBLE
            {
                self.outliers += 1;
                self.first_outlier.get_or_insert_with(|| {
                    format!("element {index} of `{}` is {actual:e}, not {expected:e}", run.tensor)
                });
            }
        }
    }

    /// ‖actual − expected‖ / ‖expected − start‖.
    pub fn relative(&self) -> f64 {
        (self.errors / self.scales.max(f64::MIN_POSITIVE)).sqrt()
    }

    /// Whether the errors are within `tolerance` taken together, whatever single ones are.
    pub fn within_overall(&self, tolerance: Tolerance) -> bool {
        self.errors.sqrt()
            <= tolerance.of_change * self.scales.sqrt() + tolerance.of_value * self.values.sqrt()
    }

    /// Whether at most one element in 50 is out, with leeway for a few in a short run.
    pub fn mostly_within(&self) -> bool {
        self.outliers <= 2 + self.count / 50
    }
}
