//! The examples, which `cargo test` builds, run as their docs say.

use std::path::Path;
use std::process::Command;

use crate::common::*;

fn example(name: &str, folder: &Path, arguments: &[&str]) -> String {
    let path = Path::new(env!("CARGO_BIN_EXE_fusestep")).with_file_name("examples").join(name);
    succeeded(
        Command::new(path)
            .args(arguments)
            .current_dir(folder)
            .output()
            .expect("run `cargo build --examples` first"),
    )
}

/// The number after `label`.
fn figure(output: &str, label: &str) -> f64 {
    let (_, rest) = output.split_once(label).unwrap();
    rest.split_whitespace().next().unwrap().trim_end_matches(['%', ',', '.']).parse().unwrap()
}

#[test]
fn the_digits_classifier_reaches_95_percent_and_resumes_exactly() {
    let folder = tempfile::tempdir().unwrap();
    let run = |arguments| example("embed", folder.path(), arguments);
    assert!(figure(&run(&["--checkpoint", "straight"]), "Held-out accuracy") >= 95.0);
    run(&["--checkpoint", "resumed", "--stop-after", "100"]);
    assert!(run(&["--checkpoint", "resumed"]).contains("Resumed at step 100"));
    assert!(
        std::fs::read(folder.path().join("straight")).unwrap()
            == std::fs::read(folder.path().join("resumed")).unwrap()
    );
}

#[test]
fn the_custom_rule_passes_its_check() {
    assert!(example("custom_rule", Path::new("."), &[]).contains("agree"));
}

#[test]
fn denoising_brings_a_picture_closer_to_the_clean_one() {
    let folder = tempfile::tempdir().unwrap();
    let output = example("denoise", folder.path(), &["--width", "200", "--height", "120"]);
    assert!(figure(&output, "denoised") > figure(&output, "noisy") + 8.0, "{output}");
    assert!(
        example("denoise", folder.path(), &["noisy.png", "--device", "cpu", "--out", "again.png"])
            .contains("200 × 120")
    );
    assert!(
        ["denoised.png", "denoised-loss.svg", "again.png"]
            .iter()
            .all(|name| folder.path().join(name).exists())
    );
}

#[test]
fn the_plots_are_drawn() {
    let folder = tempfile::tempdir().unwrap();
    example("logistic", folder.path(), &["--steps", "40"]);
    example("paths", folder.path(), &[]);
    for name in ["logistic.svg", "paths.svg"] {
        assert!(std::fs::read_to_string(folder.path().join(name)).unwrap().contains("Adadelta"));
    }
}
