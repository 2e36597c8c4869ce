//! `fusestep replay`.

use std::iter::zip;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fusestep::StateFormat;
use fusestep::checkpoint::Matching;
use fusestep::conformance::{Packing, Place, Rig};
use safetensors::tensor::TensorView;

use crate::recording::Recording;
use crate::{adapters, output, values};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Device {
    Gpu,
    Cpu,
    /// f64, whatever `--state` says
    Reference,
}

#[derive(clap::Args)]
pub struct Args {
    /// A recording, as python/fusestep_torch.py writes them
    file: PathBuf,

    /// Where to run
    #[arg(long, value_enum, default_value = "gpu", ignore_case = true)]
    device: Device,

    /// The format of the state: full, compact or minimal. The file's tolerance is for full state,
    /// so with another the error is only printed
    #[arg(long, default_value = "full", value_parser = values::state)]
    state: StateFormat,

    /// Write the final weights to this safetensors file, as `param/NAME`, each in its own type
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,

    /// Start from this checkpoint's weights, state and options. The recording's `lr_factors` multiply
    /// the saved factor. Nothing is then compared
    #[arg(long, value_name = "FILE")]
    load: Option<PathBuf>,

    /// Load only what matches the recording, as `load_matching` does, and say what does not
    #[arg(long, requires = "load")]
    matching: bool,

    /// Write a checkpoint at the end
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
}

impl Args {
    /// Refuses an output that would replace a file of another kind. A checkpoint may replace the one loaded.
    fn check_outputs(&self) -> Result<()> {
        for out in self.out.iter().chain(&self.save) {
            ensure!(!is_same(out, &self.file), "the output is the recording itself; choose another file");
        }
        for (flag, checkpoint) in [("--load", &self.load), ("--save", &self.save)] {
            let clash =
                self.out.as_ref().zip(checkpoint.as_ref()).is_some_and(|(out, other)| is_same(out, other));
            ensure!(!clash, "`--out` would overwrite the checkpoint of `{flag}`; choose another file");
        }
        Ok(())
    }
}

/// Whether two paths lead to one file, or name one that is yet to be made.
fn is_same(a: &Path, b: &Path) -> bool {
    if a.is_file() && b.is_file() {
        return same_file::is_same_file(a, b).unwrap_or(false);
    }
    let folder = |path| std::path::absolute(path).ok()?.parent()?.canonicalize().ok();
    a.file_name() == b.file_name() && folder(a) == folder(b)
}

pub async fn run(args: &Args, adapter: Option<&str>) -> Result<()> {
    let unreadable = || format!("cannot replay {}", args.file.display());
    let bytes = std::fs::read(&args.file).with_context(unreadable)?;
    let recording = Recording::parse(&bytes).with_context(unreadable)?;
    recording.notes.iter().for_each(|note| eprintln!("note: {note}"));
    args.check_outputs()?;
    let gpu = (args.device == Device::Gpu).then(|| adapters::open(adapter)).transpose()?;
    let place = gpu
        .as_ref()
        .map_or(if args.device == Device::Cpu { Place::Cpu } else { Place::Reference }, Place::Gpu);

    let config = recording.config.clone().state(args.state);
    let mut rig =
        Rig::new(place, config, &recording.params, recording.guard, Packing::Packed { gap: 0 }).await?;
    for tensor in &recording.tensors {
        rig.set_weights(tensor.id, &tensor.start).await?;
    }
    match &args.load {
        Some(path) if args.matching => {
            eprintln!("note: {}", rig.checkpoint()?.load_matching(path, &Matching::new())?)
        }
        Some(path) => rig.checkpoint()?.load(path)?,
        None => {}
    }
    let saved_factor = rig.config_mut().lr_factor;
    let bar = output::progress(recording.steps as usize);
    for step in 0..recording.steps {
        let present = || recording.tensors.iter().filter(|tensor| !tensor.absent.contains(&step));
        for tensor in present() {
            rig.set_gradient(tensor.id, &tensor.gradient(step)).await?;
        }
        rig.set_present(present().map(|tensor| tensor.id));
        rig.config_mut().lr_factor =
            saved_factor * recording.lr_factors.as_ref().map_or(1.0, |factors| factors[step as usize]);
        rig.step().with_context(|| format!("at step {step}"))?;
        bar.inc(1);
    }
    drop(bar);
    if let Some(path) = &args.save {
        rig.checkpoint()?.save(path)?;
    }

    let (mut results, mut errors, mut changes) = (Vec::new(), 0.0, 0.0);
    for tensor in &recording.tensors {
        let all = 0..tensor.start.len() as u64;
        for (actual, (&start, expected)) in zip(
            rig.weights(tensor.id, all.clone()).await?,
            zip(&tensor.start, tensor.expected.iter().flatten()),
        ) {
            errors += (actual - expected).powi(2);
            changes += (expected - f64::from(start)).powi(2);
        }
        results.push(tensor.dtype.encode(&rig.stored_weights(tensor.id, all).await?));
    }
    if let Some(out) = &args.out {
        // A link may lead to the checkpoint only now that it exists.
        args.check_outputs()?;
        let views = zip(&recording.tensors, &results).map(|(tensor, bytes)| {
            Ok((
                format!("param/{}", tensor.name),
                TensorView::new(tensor.view.dtype(), tensor.view.shape().to_vec(), bytes)?,
            ))
        });
        std::fs::write(out, safetensors::serialize(views.collect::<Result<Vec<_>>>()?, None)?)
            .with_context(|| format!("cannot write {}", out.display()))?;
    }

    let report = rig.report().await?;
    let name = recording.config.rule.name();
    output::line(format_args!(
        "{name}: {} steps taken, {} skipped, {} elements not finite",
        report.steps_taken, report.steps_skipped, report.non_finite
    ))?;
    if args.load.is_some() || recording.tensors.iter().all(|tensor| tensor.expected.is_none()) {
        return Ok(output::line("Nothing is compared: that takes `expected/` tensors, and no `--load`.")?);
    }
    let error = (errors / f64::max(changes, f64::MIN_POSITIVE)).sqrt();
    output::line(format_args!("error {error:.3e}"))?;
    if let Some(tolerance) = recording.tolerance.filter(|_| args.state == StateFormat::Full) {
        ensure!(error <= tolerance, "the error {error:.3e} is above the tolerance {tolerance:e}");
        output::line(format_args!("within the tolerance {tolerance:e}"))?;
    }
    Ok(())
}
