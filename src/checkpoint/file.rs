//! The safetensors container, read and written an array's piece at a time.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::manifest::Manifest;
use crate::{Error, Result};

const MANIFEST_KEY: &str = "fusestep";

/// The limit of the safetensors format.
const MAX_HEADER: u64 = 100_000_000;

/// A checkpoint whose header has been written or read.
pub(super) struct Container<F> {
    file: F,
    pub metadata: Metadata,
    data_start: u64,
}

impl<F: Seek> Container<F> {
    fn seek(&mut self, array: &str, element: u64) -> Result<()> {
        let info = self.metadata.info(array).expect("arrays are declared or checked first");
        self.file.seek(SeekFrom::Start(
            self.data_start + info.data_offsets.0 as u64 + element * size(info.dtype),
        ))?;
        Ok(())
    }
}

pub(super) fn size(dtype: Dtype) -> u64 {
    dtype.bitsize().div_ceil(8) as u64
}

impl<F: Write + Seek> Container<F> {
    /// Writes the header for flat arrays with these names, types and lengths.
    pub fn create(mut file: F, manifest: &Manifest, mut arrays: Vec<(String, Dtype, u64)>) -> Result<Self> {
        let failed =
            |error: &dyn std::fmt::Display| Error::Checkpoint(format!("it cannot be written: {error}"));
        // The widest come first, so that each array is aligned for readers that map the file.
        arrays.sort_by_key(|(_, dtype, _)| std::cmp::Reverse(size(*dtype)));
        let (mut infos, mut start) = (Vec::new(), 0);
        for (name, dtype, len) in arrays {
            let end = usize::try_from(start as u64 + len * size(dtype)).map_err(|error| failed(&error))?;
            infos.push((name, TensorInfo { dtype, shape: vec![len as usize], data_offsets: (start, end) }));
            start = end;
        }
        let description = serde_json::to_string(manifest).map_err(|error| failed(&error))?;
        let metadata = Metadata::new(Some(HashMap::from([(MANIFEST_KEY.to_owned(), description)])), infos)
            .map_err(|error| failed(&error))?;
        let mut header = serde_json::to_vec(&metadata).map_err(|error| failed(&error))?;
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() as u64 > MAX_HEADER {
            return Err(failed(&format!(
                "its header would pass safetensors' limit of {MAX_HEADER} bytes; use fewer tensors"
            )));
        }
        file.rewind()?;
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        Ok(Self { file, metadata, data_start: 8 + header.len() as u64 })
    }

    pub fn write(&mut self, array: &str, element: u64, bytes: &[u8]) -> Result<()> {
        self.seek(array, element)?;
        Ok(self.file.write_all(bytes)?)
    }

    pub fn finish(mut self) -> Result<()> {
        Ok(self.file.flush()?)
    }
}

impl<F: Read + Seek> Container<F> {
    /// Reads the header, and checks that the file is as long as it says.
    pub fn open(mut file: F) -> Result<(Self, Manifest)> {
        let len = file.seek(SeekFrom::End(0))?;
        let mut prefix = [0; 8];
        file.rewind()?;
        if len < 8 {
            return Err(Error::Checkpoint(format!("it is truncated: it has only {len} bytes")));
        }
        file.read_exact(&mut prefix)?;
        let header_len = u64::from_le_bytes(prefix);
        if header_len > MAX_HEADER {
            return Err(Error::Checkpoint("it is not a safetensors file".into()));
        }
        if header_len > len - 8 {
            return Err(Error::Checkpoint(format!(
                "it is truncated: its header takes {header_len} bytes, but it has {len}"
            )));
        }
        let mut header = vec![0; header_len as usize];
        file.read_exact(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)
            .map_err(|error| Error::Checkpoint(format!("its safetensors header is damaged: {error}")))?;
        let description = metadata.metadata().as_ref().and_then(|entries| entries.get(MANIFEST_KEY));
        let manifest = Manifest::parse(description.ok_or_else(|| {
            Error::Checkpoint("it is a safetensors file, but not one of fusestep's".into())
        })?)?;
        let (data_start, expected) =
            (8 + header_len, (8 + header_len).saturating_add(metadata.data_len() as u64));
        if len != expected {
            let fault = if len < expected { "truncated" } else { "too long" };
            return Err(Error::Checkpoint(format!(
                "it is {fault}: it has {len} bytes, but its header says {expected}"
            )));
        }
        Ok((Self { file, metadata, data_start }, manifest))
    }

    /// Checks that `array` is there, with this type and `len` elements in any shape.
    pub fn expect(&self, array: &str, dtype: Dtype, len: u64) -> Result<()> {
        let info =
            self.metadata.info(array).ok_or_else(|| Error::Checkpoint(format!("it has no `{array}`")))?;
        if info.dtype != dtype || (info.data_offsets.1 - info.data_offsets.0) as u64 / size(dtype) != len {
            return Err(Error::Checkpoint(format!(
                "`{array}` is {:?} {:?}, but {len} of {dtype:?} were expected",
                info.dtype, info.shape
            )));
        }
        Ok(())
    }

    pub fn read(&mut self, array: &str, element: u64, bytes: &mut [u8]) -> Result<()> {
        self.seek(array, element)?;
        Ok(self.file.read_exact(bytes)?)
    }
}

#[cfg(not(target_family = "wasm"))]
pub(super) use disk::{open, replace};

#[cfg(not(target_family = "wasm"))]
mod disk {
    use std::fs::File;
    use std::path::Path;

    use atomic_write_file::AtomicWriteFile;

    use crate::{Error, Result};

    fn naming(path: &Path, error: Error) -> Error {
        match error {
            Error::Io(error) => {
                std::io::Error::new(error.kind(), format!("{}: {error}", path.display())).into()
            }
            other => other,
        }
    }

    pub fn open(path: &Path) -> Result<File> {
        File::open(path).map_err(|error| naming(path, error.into()))
    }

    /// Fills a temporary file, and puts it in the place of `path` only once it is on disk.
    pub fn replace(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let attempt = || {
            let mut file = AtomicWriteFile::open(path)?;
            fill(file.as_file_mut())?;
            Ok(file.commit()?)
        };
        attempt().map_err(|error| naming(path, error))
    }
}
