/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

const ADAPTER_ADVICE: &str = if cfg!(target_family = "wasm") {
    "Use a browser with WebGPU, on localhost or over HTTPS"
} else {
    "Install your GPU's Vulkan driver, or Mesa's software one \
     (Debian and Ubuntu: `apt-get install mesa-vulkan-drivers`)"
};

/// What went wrong. A call that refuses its input has changed nothing.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A hyperparameter or option is out of range, unknown, or cannot change.
    #[error("{0}")]
    Setting(String),

    /// A tensor has the wrong length, type, alignment or usage, or overlaps another.
    #[error("tensor `{name}`: {problem}")]
    Tensor {
        /// The name given to [`Params::add`](crate::Params::add).
        name: String,
        /// What is wrong, and the fix.
        problem: String,
    },

    /// Memory could not be allocated.
    #[error("out of memory: {needed} bytes were needed; {advice}")]
    OutOfMemory {
        /// The size of the whole allocation, in bytes.
        needed: u64,
        /// What would need less.
        advice: String,
    },

    /// No adapter could be opened.
    #[error("no GPU adapter {0}. {ADAPTER_ADVICE}")]
    NoAdapter(String),

    /// The device is lost, work on it failed, or its limits are too low for the job.
    #[error("GPU device: {0}")]
    Device(String),

    /// WGSL supplied by the caller does not compile.
    #[error("the WGSL of `{name}` does not compile{}: {message}", at_line(*line))]
    Shader {
        /// The rule or objective that the source belongs to.
        name: String,
        /// The line in the caller's source, from 1, if the fault lies there.
        line: Option<u32>,
        /// The compiler's message.
        message: String,
    },

    /// A checkpoint is damaged, too new, or made for other tensors.
    #[error("checkpoint: {0}")]
    Checkpoint(String),

    /// A result differs from the reference by more than rounding explains.
    #[error("{0}")]
    Mismatch(String),

    /// Reading or writing a file failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

impl Error {
    pub(crate) fn tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.to_owned(), problem: problem.into() }
    }

    pub(crate) fn device(cause: impl std::fmt::Display) -> Self {
        Self::Device(cause.to_string())
    }
}

fn at_line(line: Option<u32>) -> String {
    line.map(|line| format!(" at line {line}")).unwrap_or_default()
}

/// Refuses a number outside `range`, and so NaN too.
pub(crate) fn in_range(name: &str, value: f64, range: std::ops::RangeInclusive<f64>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(Error::Setting(format!("`{name}` must be from {low:?} to {high:?}, but is {value:?}")))
}

/// Refuses a decay rate outside [0, 1).
pub(crate) fn is_decay(name: &str, value: f64) -> Result<()> {
    if (0.0..1.0).contains(&value) {
        return Ok(());
    }
    Err(Error::Setting(format!("`{name}` must be at least 0 and below 1, but is {value:?}")))
}

/// Whether the system would grant `bytes` at once. It grants any number of smaller requests, and
/// kills the process later, when they are touched.
pub(crate) fn host_has_room(bytes: u64) -> bool {
    let mut probe = Vec::<u8>::new();
    let granted = usize::try_from(bytes).is_ok_and(|bytes| probe.try_reserve_exact(bytes).is_ok());
    std::hint::black_box(probe);
    granted
}
