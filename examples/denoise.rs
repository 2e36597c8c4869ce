//! Total-variation denoising of a PNG, with one unknown for each colour of each pixel.
//!
//! ```sh
//! cargo run --release --example denoise               # a generated picture, 25 million unknowns
//! cargo run --release --example denoise -- photo.png
//! ```

#[path = "common/plot.rs"]
mod plot;
#[path = "common/race.rs"]
mod race;

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Parser;
use fusestep::Sgd;
use fusestep::minimize::WgslObjective;
use image::{ImageFormat, RgbaImage};
use race::Device;
use rayon::prelude::*;

/// Rounds the corner of |∇x| at 0, which bounds the curvature by 1 + 8·strength / SMOOTHING.
const SMOOTHING: f32 = 0.02;

#[derive(Parser)]
struct Args {
    /// The PNG to denoise [default: generate one, and write it as noisy.png]
    picture: Option<PathBuf>,
    /// The result; the loss plot goes beside it
    #[arg(long, default_value = "denoised.png")]
    out: PathBuf,
    #[arg(long, value_enum, default_value = "both", ignore_case = true)]
    device: Device,
    /// How much smoothness counts against faithfulness
    #[arg(long, default_value_t = 0.15)]
    strength: f32,
    #[arg(long, default_value_t = 30)]
    steps: u64,
    /// Of the generated picture
    #[arg(long, default_value_t = 3840)]
    width: u32,
    /// Of the generated picture
    #[arg(long, default_value_t = 2160)]
    height: u32,
}

fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    ensure!((0.0..=100.0).contains(&args.strength), "--strength must be from 0 to 100");
    let clean = args.picture.is_none().then(|| generate(args.width, args.height, 0.0));
    let mut picture = match &args.picture {
        Some(path) => {
            image::open(path).with_context(|| format!("cannot read {}", path.display()))?.into_rgba8()
        }
        None => generate(args.width, args.height, 0.25),
    };
    if clean.is_some() {
        picture.save("noisy.png")?;
    }
    let (width, height) = picture.dimensions();
    let noisy = planes(&picture);
    println!("Denoising {width} × {height} pixels: {} unknowns.", noisy.len());

    let rule = Sgd {
        lr: 1.0 / f64::from(1.0 + 8.0 * args.strength / SMOOTHING),
        momentum: 0.85,
        nesterov: true,
        ..Default::default()
    };
    let (mut x, mut curves) = (noisy.clone(), Vec::new());
    let mut finish = |place: &str, (losses, time): (Vec<f64>, std::time::Duration)| {
        println!(
            "{place}: the loss fell from {:.0} to {:.0} in {time:.2?}.",
            losses[0],
            losses[losses.len() - 1]
        );
        curves.push((place.to_owned(), losses));
    };
    if args.device != Device::Gpu {
        let objective = |_, x: &[f32], gradient: &mut [f32]| {
            evaluate(x, &noisy, width as usize, height as usize, args.strength, gradient)
        };
        finish("CPU", race::timed("CPU", rule, args.steps, |run| run.run_cpu(&mut x, objective))?);
    }
    if let Some(gpu) = args.device.gpu()? {
        let (vector, data) = (gpu.vector(&noisy)?, gpu.vector(&noisy)?);
        let constants = format!(
            "const WIDTH = {width}u; const HEIGHT = {height}u; const STRENGTH = {:?}; const SMOOTHING = {SMOOTHING};",
            args.strength
        );
        let data = [data.slice()?];
        let objective = WgslObjective::new(&gpu, &(constants + include_str!("denoise.wgsl")), &data)?;
        finish("GPU", race::timed("GPU", rule, args.steps, |run| run.run(&gpu, &vector, &objective))?);
        vector.download(0, &mut x)?;
    }

    if let Some(clean) = clean.as_ref().map(planes) {
        println!(
            "Signal to noise in dB: noisy {:.1}, denoised {:.1}.",
            decibels(&noisy, &clean),
            decibels(&x, &clean)
        );
    }
    for (colour, plane) in x.chunks(x.len() / 3).enumerate() {
        picture
            .pixels_mut()
            .zip(plane)
            .for_each(|(pixel, value)| pixel[colour] = (value * 255.0).round() as u8);
    }
    picture
        .save_with_format(&args.out, ImageFormat::Png)
        .with_context(|| format!("cannot write {}", args.out.display()))?;
    let plot_path = format!("{}-loss.svg", args.out.with_extension("").display());
    plot::losses(Path::new(&plot_path), "Total-variation denoising", &curves)?;
    println!("Wrote {} and {plot_path}.", args.out.display());
    Ok(())
}

/// The twin of `denoise.wgsl`, a row at a time.
fn evaluate(
    x: &[f32],
    noisy: &[f32],
    width: usize,
    height: usize,
    strength: f32,
    gradient: &mut [f32],
) -> f64 {
    let edge = |row: usize, column: usize| {
        let i = row * width + column;
        let right = if column + 1 < width { x[i + 1] - x[i] } else { 0.0 };
        let below = if row % height + 1 < height { x[i + width] - x[i] } else { 0.0 };
        (right, below, (right * right + below * below + SMOOTHING * SMOOTHING).sqrt())
    };
    let evaluate_row = |(row, gradient): (usize, &mut [f32])| {
        let (mut loss, mut from_left, top) = (0.0, 0.0, row % height == 0);
        for (column, gradient) in gradient.iter_mut().enumerate() {
            let ((right, below, length), i) = (edge(row, column), row * width + column);
            let (_, down, above_length) = if top { (0.0, 0.0, 1.0) } else { edge(row - 1, column) };
            *gradient =
                x[i] - noisy[i] + strength * (from_left + down / above_length - (right + below) / length);
            loss += 0.5 * (x[i] - noisy[i]).powi(2) + strength * length;
            from_left = right / length;
        }
        f64::from(loss)
    };
    gradient.par_chunks_mut(width).enumerate().map(evaluate_row).sum()
}

/// Red, then green, then blue, from 0 to 1.
fn planes(picture: &RgbaImage) -> Vec<f32> {
    (0..3).flat_map(|colour| picture.pixels().map(move |pixel| f32::from(pixel[colour]) / 255.0)).collect()
}

/// Overlapping discs on a gradient, with noise of up to ±`noise`.
fn generate(width: u32, height: u32, noise: f32) -> RgbaImage {
    let mut random = fastrand::Rng::with_seed(0);
    RgbaImage::from_fn(width, height, |column, row| {
        let (u, v) = (column as f32 / width as f32, row as f32 / height as f32);
        let [red, green, blue] = [(0.42, 0.4), (0.58, 0.4), (0.5, 0.64)].map(|(centre_u, centre_v)| {
            let inside = f32::hypot((u - centre_u) * width as f32 / height as f32, v - centre_v) < 0.27;
            ((if inside { 0.75 } else { 0.2 + 0.2 * u } + noise * (2.0 * random.f32() - 1.0)) * 255.0).round()
                as u8
        });
        [red, green, blue, 255].into()
    })
}

fn decibels(picture: &[f32], clean: &[f32]) -> f64 {
    -10.0
        * (picture.iter().zip(clean).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>() / clean.len() as f64)
            .log10()
}
