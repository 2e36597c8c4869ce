//! The safetensors container and its checksums, read and written an array's piece at a time.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::manifest::Manifest;
use crate::{Error, Result};

const MANIFEST_KEY: &str = "fusestep";

/// The array of CRC-32s: the header's, then those of the other arrays' blocks, by the arrays' names.
const CHECKSUMS: &str = "checksums";

/// The bytes under one checksum. A shard verifies its part of an array without reading the rest.
const BLOCK: u64 = 1 << 18;

/// The limit of the safetensors format.
pub(super) const MAX_HEADER: u64 = 100_000_000;

pub(super) fn size(dtype: Dtype) -> u64 {
    dtype.bitsize().div_ceil(8) as u64
}

/// A flat array that is to be written.
pub(super) struct Array {
    pub name: String,
    pub dtype: Dtype,
    pub len: u64,
}

/// Where an array lies in the file, and where its checksums lie among all.
#[derive(Clone, Copy)]
struct Extent {
    dtype: Dtype,
    start: u64,
    bytes: u64,
    first_sum: usize,
}

struct Index {
    arrays: BTreeMap<String, Extent>,
    checksums: Option<Extent>,
    sum_count: usize,
}

impl Index {
    fn new(metadata: &Metadata, data_start: u64) -> Self {
        let extent = |(name, info): (String, &TensorInfo)| {
            let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
            (name, Extent { dtype: info.dtype, start: data_start + start, bytes: end - start, first_sum: 0 })
        };
        let mut arrays: BTreeMap<_, _> = metadata.tensors().into_iter().map(extent).collect();
        let (checksums, mut sum_count) = (arrays.remove(CHECKSUMS), 1);
        for extent in arrays.values_mut() {
            extent.first_sum = sum_count;
            sum_count += extent.bytes.div_ceil(BLOCK) as usize;
        }
        Self { arrays, checksums, sum_count }
    }

    /// It covers the names, since a partial load takes an array with a damaged name for an absent one.
    fn header_sum(&self, description: &str) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(description.as_bytes());
        for name in self.arrays.keys() {
            hasher.update(b"\n");
            hasher.update(name.as_bytes());
        }
        hasher.finalize()
    }
}

/// A checkpoint whose header has been written.
pub(super) struct Writer<F: Write> {
    file: BufWriter<F>,
    position: u64,
    index: Index,
    sums: Vec<u32>,
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::Checkpoint(format!("it cannot be written: {cause}"))
}

fn bad_sink(problem: String) -> Error {
    std::io::Error::new(std::io::ErrorKind::InvalidInput, problem).into()
}

impl<F: Write + Seek> Writer<F> {
    pub fn create(mut file: F, manifest: &Manifest, mut arrays: Vec<Array>) -> Result<Self> {
        let blocks: u64 = arrays.iter().map(|array| (array.len * size(array.dtype)).div_ceil(BLOCK)).sum();
        arrays.insert(0, Array { name: CHECKSUMS.to_owned(), dtype: Dtype::U32, len: 1 + blocks });
        // The widest come first, so that each array is aligned for readers that map the file.
        arrays.sort_by_key(|array| std::cmp::Reverse(size(array.dtype)));
        let (mut infos, mut start) = (Vec::new(), 0);
        for Array { name, dtype, len } in arrays {
            let end = usize::try_from(start as u64 + len * size(dtype)).map_err(unwritable)?;
            infos.push((name, TensorInfo { dtype, shape: vec![len as usize], data_offsets: (start, end) }));
            start = end;
        }
        let description = serde_json::to_string(manifest).map_err(unwritable)?;
        let metadata =
            Metadata::new(Some(HashMap::from([(MANIFEST_KEY.to_owned(), description.clone())])), infos)
                .map_err(unwritable)?;
        let mut header = serde_json::to_vec(&metadata).map_err(unwritable)?;
        header.resize(header.len().next_multiple_of(8), b' ');
        if header.len() as u64 > MAX_HEADER {
            return Err(unwritable(format!(
                "its header would pass safetensors' limit of {MAX_HEADER} bytes"
            )));
        }

        // A stream cannot be cut short, and whether it only appends shows only once it is written to.
        let held = file.seek(SeekFrom::End(0))?;
        if held != 0 {
            return Err(bad_sink(format!(
                "the sink of a checkpoint must be empty, but has {held} bytes; clear it, or use `save`"
            )));
        }
        let prefix = (header.len() as u64).to_le_bytes();
        file.write_all(&prefix)?;
        file.rewind()?;
        file.write_all(&prefix)?;
        if file.stream_position()? != 8 {
            return Err(bad_sink("the sink of a checkpoint must not be opened for appending".into()));
        }
        file.write_all(&header)?;
        let position = 8 + header.len() as u64;
        let index = Index::new(&metadata, position);
        let mut sums = vec![0; index.sum_count];
        sums[0] = index.header_sum(&description);
        Ok(Self { file: BufWriter::new(file), position, index, sums })
    }

    /// Each array's pieces must come in order.
    pub fn write(&mut self, array: &str, element: u64, bytes: &[u8]) -> Result<()> {
        let extent = self.index.arrays[array];
        let (mut at, mut rest) = (element * size(extent.dtype), bytes);
        self.write_at(extent.start + at, bytes)?;
        while !rest.is_empty() {
            let (front, sum);
            (front, rest) = rest.split_at(rest.len().min((BLOCK - at % BLOCK) as usize));
            sum = &mut self.sums[extent.first_sum + (at / BLOCK) as usize];
            let mut hasher = crc32fast::Hasher::new_with_initial(*sum);
            hasher.update(front);
            *sum = hasher.finalize();
            at += front.len() as u64;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        let (sums, extent) =
            (std::mem::take(&mut self.sums), self.index.checksums.expect("`create` adds it"));
        self.write_at(extent.start, bytemuck::cast_slice(&sums))?;
        Ok(self.file.flush()?)
    }

    fn write_at(&mut self, start: u64, bytes: &[u8]) -> Result<()> {
        // Seeking empties the buffer, which small arrays that follow each other can share.
        if std::mem::replace(&mut self.position, start + bytes.len() as u64) != start {
            self.file.seek(SeekFrom::Start(start))?;
        }
        Ok(self.file.write_all(bytes)?)
    }
}

/// A checkpoint whose header has been read.
pub(super) struct Reader<F> {
    file: BufReader<F>,
    position: u64,
    index: Index,
    /// Version 1 has none.
    sums: Option<Vec<u32>>,
}

impl<F: Read + Seek> Reader<F> {
    /// Reads and verifies the header, and checks that the file is as long as it says.
    pub fn open(mut file: F) -> Result<(Self, Manifest)> {
        let (metadata, position) = read_header(&mut file)?;
        let description = metadata.metadata().as_ref().and_then(|entries| entries.get(MANIFEST_KEY));
        let description = description
            .ok_or_else(|| Error::Checkpoint("it is a safetensors file, but not one of fusestep's".into()))?;
        let manifest = Manifest::parse(description)?;
        let index = Index::new(&metadata, position);
        let mut reader = Self { file: BufReader::new(file), position, index, sums: None };
        match reader.index.checksums {
            None if manifest.version == 1 => {}
            Some(extent)
                if (extent.dtype, extent.bytes) == (Dtype::U32, 4 * reader.index.sum_count as u64) =>
            {
                let mut sums = vec![0; reader.index.sum_count];
                reader.read_at(extent.start, bytemuck::cast_slice_mut(&mut sums))?;
                if sums[0] != reader.index.header_sum(description) {
                    return Err(damaged("its header fails its checksum"));
                }
                reader.sums = Some(sums);
            }
            _ => return Err(damaged("its checksums are missing, or are not those of its arrays")),
        }
        Ok((reader, manifest))
    }

    /// The names of the arrays, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.index.arrays.keys().map(String::as_str)
    }

    /// An array's type and its number of elements, in any shape.
    pub fn array(&self, name: &str) -> Option<(Dtype, u64)> {
        self.index.arrays.get(name).map(|extent| (extent.dtype, extent.bytes / size(extent.dtype)))
    }

    pub fn expect(&self, array: &str, dtype: Dtype, len: u64) -> Result<()> {
        match self.array(array) {
            Some(found) if found == (dtype, len) => Ok(()),
            Some((theirs, count)) => Err(Error::Checkpoint(format!(
                "`{array}` is {count} of {theirs:?}, but {len} of {dtype:?} were expected"
            ))),
            None => Err(Error::Checkpoint(format!("it has no `{array}`"))),
        }
    }

    /// Fills `bytes` from an array that has them, and verifies every block that they touch.
    pub fn read(&mut self, array: &str, element: u64, bytes: &mut [u8]) -> Result<()> {
        let extent = self.index.arrays[array];
        let start = element * size(extent.dtype);
        let end = start + bytes.len() as u64;
        let blocks = start / BLOCK * BLOCK..end.next_multiple_of(BLOCK).min(extent.bytes);
        if blocks != (start..end) {
            let mut whole = vec![0; (blocks.end - blocks.start) as usize];
            self.read(array, blocks.start / size(extent.dtype), &mut whole)?;
            bytes.copy_from_slice(&whole[(start - blocks.start) as usize..][..bytes.len()]);
            return Ok(());
        }
        self.read_at(extent.start + start, bytes)?;
        let sums = self.sums.iter().flat_map(|sums| &sums[extent.first_sum + (start / BLOCK) as usize..]);
        if bytes.chunks(BLOCK as usize).zip(sums).any(|(block, sum)| crc32fast::hash(block) != *sum) {
            return Err(damaged(&format!("`{array}` fails its checksum")));
        }
        Ok(())
    }

    fn read_at(&mut self, start: u64, bytes: &mut [u8]) -> Result<()> {
        let from = std::mem::replace(&mut self.position, start + bytes.len() as u64);
        self.file.seek_relative(start.wrapping_sub(from) as i64)?;
        Ok(self.file.read_exact(bytes)?)
    }
}

fn damaged(problem: &str) -> Error {
    Error::Checkpoint(format!("it is damaged: {problem}"))
}

/// The header, and where the data starts, which is where `file` is left.
fn read_header(file: &mut (impl Read + Seek)) -> Result<(Metadata, u64)> {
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
    let expected = (8 + header_len).saturating_add(metadata.data_len() as u64);
    if len != expected {
        let fault = if len < expected { "truncated" } else { "too long" };
        return Err(Error::Checkpoint(format!(
            "it is {fault}: it has {len} bytes, but its header says {expected}"
        )));
    }
    Ok((metadata, 8 + header_len))
}
