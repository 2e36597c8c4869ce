//! Checkpoints as files at paths.

#![cfg(not(target_family = "wasm"))]

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;

use crate::{Error, Result};

pub(super) fn open(path: &Path) -> Result<File> {
    // Opening a FIFO would wait for its other end.
    require_file(path).and_then(|()| File::open(path)).map_err(|error| naming(path, error.into()))
}

/// Fills a temporary file, and puts it in the place of `path` only once it is on disk.
pub(super) fn replace(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
    let attempt = || {
        let mut file = AtomicWriteFile::open(destination(path)?)?;
        fill(file.as_file_mut())?;
        Ok(file.commit()?)
    };
    attempt().map_err(|error| naming(path, error))
}

/// The file that `path` leads to through any links, which need not exist yet.
fn destination(path: &Path) -> io::Result<PathBuf> {
    // This also refuses links that go round in a circle.
    match require_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut path = path.to_owned();
    while path.is_symlink() {
        path = path.with_file_name(fs::read_link(&path)?);
    }
    if path.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(not_a_file());
    }
    Ok(path)
}

fn require_file(path: &Path) -> io::Result<()> {
    if fs::metadata(path)?.is_file() { Ok(()) } else { Err(not_a_file()) }
}

fn not_a_file() -> io::Error {
    io::Error::new(
        ErrorKind::InvalidInput,
        "it is a folder, a pipe or a device; a checkpoint is an ordinary file",
    )
}

fn naming(path: &Path, error: Error) -> Error {
    match error {
        Error::Io(error) => io::Error::new(error.kind(), format!("{}: {error}", path.display())).into(),
        other => other,
    }
}
