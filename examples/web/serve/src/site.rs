//! Gathers everything that a browser loads into one folder.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use wasm_bindgen_cli_support::Bindgen;

const TARGET: &str = "wasm32-unknown-unknown";

/// Returns the folder.
pub fn build() -> Result<PathBuf> {
    let example = Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("`serve` has no parent folder")?;
    let target_dir = env::var_os("CARGO_TARGET_DIR").map_or_else(|| example.join("target"), PathBuf::from);
    let (wasm, site) = (compile(example, &target_dir)?, target_dir.join("site"));

    let modified = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
    if modified(&site.join("fusestep_web_bg.wasm")) <= modified(&wasm) {
        Bindgen::new().input_path(&wasm).web(true)?.omit_default_module_path(false).generate(&site)?;
    }
    for file in fs::read_dir(example.join("page"))? {
        let file = file?;
        fs::copy(file.path(), site.join(file.file_name()))?;
    }
    Ok(site)
}

fn compile(example: &Path, target_dir: &Path) -> Result<PathBuf> {
    let status = Command::new(env!("CARGO"))
        .args(["build", "--release", "--package", "fusestep-web", "--target", TARGET])
        .arg("--manifest-path")
        .arg(example.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(target_dir)
        .status()
        .context("cannot run cargo")?;
    ensure!(status.success(), "the page did not build; if the target is missing: rustup target add {TARGET}");
    Ok(target_dir.join(TARGET).join("release/fusestep_web.wasm"))
}
