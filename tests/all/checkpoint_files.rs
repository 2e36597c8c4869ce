//! Where a checkpoint may be written, and how much it holds.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{BufWriter, Cursor, Seek, SeekFrom, Write};

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{Checkpoint, Config, Dtype, Error, Params, StateFormat, cpu};
use safetensors::tensor::TensorView;
use safetensors::{Dtype as FileDtype, SafeTensors};

use crate::common::*;

/// A checkpoint taken apart by safetensors itself, to be edited.
pub struct Opened {
    pub description: String,
    pub arrays: BTreeMap<String, (FileDtype, Vec<u8>)>,
}

impl Opened {
    pub fn new(bytes: &[u8]) -> Self {
        let arrays = SafeTensors::deserialize(bytes).unwrap().tensors().into_iter();
        Self {
            description:
                SafeTensors::read_metadata(bytes).unwrap().1.metadata().as_ref().unwrap()["fusestep"].clone(),
            arrays: arrays.map(|(name, view)| (name, (view.dtype(), view.data().to_vec()))).collect(),
        }
    }

    pub fn described(self, from: &str, to: &str) -> Self {
        assert!(self.description.contains(from), "{} lacks {from}", self.description);
        Self { description: self.description.replace(from, to), ..self }
    }

    pub fn bytes(&self) -> Vec<u8> {
        let views = self.arrays.iter().map(|(name, (dtype, bytes))| {
            (name, TensorView::new(*dtype, vec![8 * bytes.len() / dtype.bitsize()], bytes).unwrap())
        });
        safetensors::serialize(views, Some(HashMap::from([("fusestep".into(), self.description.clone())])))
            .unwrap()
    }

    /// The bytes, with any checksums worked out anew as the manual gives them.
    pub fn sealed(mut self) -> Vec<u8> {
        if self.arrays.remove("checksums").is_some() {
            let blocks = self.arrays.values().flat_map(|(_, bytes)| bytes.chunks(256 << 10));
            let header = self.arrays.keys().fold(self.description.clone(), |text, name| text + "\n" + name);
            let sums = std::iter::once(header.as_bytes()).chain(blocks).map(crc32fast::hash);
            let sums = sums.flat_map(u32::to_le_bytes).collect();
            self.arrays.insert("checksums".into(), (FileDtype::U32, sums));
        }
        self.bytes()
    }
}

#[test]
fn the_checksums_are_those_that_the_manual_describes() {
    let (mut one, mut file) = (One::new(Place::Cpu, adam(), 300_001), Cursor::new(Vec::new()));
    one.step(&noise(0, 1001)).rig.checkpoint().unwrap().write(&mut file).unwrap();
    let written = Opened::new(file.get_ref());
    assert_eq!(written.arrays["checksums"].1.len(), 4 * (1 + 3 * 5));
    assert!(Opened::new(&Opened::new(file.get_ref()).sealed()).arrays == written.arrays);
}

#[test]
fn a_damaged_name_is_not_taken_for_an_absent_array() {
    let (mut one, mut file) = (One::new(Place::Cpu, adam(), 3), Cursor::new(Vec::new()));
    one.step(&[1.0]).rig.checkpoint().unwrap().write(&mut file).unwrap();
    let at = file.get_ref().windows(6).position(|bytes| bytes == b"param/").unwrap();
    file.get_mut()[at + 6] ^= 1;
    let matching = fusestep::checkpoint::Matching::new();
    assert_refused(one.rig.checkpoint().unwrap().read_matching(file, &matching), &["header", "checksum"]);
}

#[test]
fn a_sink_that_holds_something_or_only_appends_is_refused() {
    for place in fast_places() {
        let (mut one, mut bytes) = (One::new(place, adam(), 3), Vec::new());
        let mut checkpoint = one.step(&[1.0]).rig.checkpoint().unwrap();
        checkpoint.write(Cursor::new(&mut bytes)).unwrap();
        let first = bytes.clone();
        assert_refused(checkpoint.write(Cursor::new(&mut bytes)), &["must be empty", "clear"]);
        assert_eq!(bytes, first);

        let file = tempfile::NamedTempFile::new().unwrap();
        let appending = || File::options().append(true).open(&file).unwrap();
        assert_refused(checkpoint.write(BufWriter::new(appending())), &["appending"]);
        assert_refused(checkpoint.load(&file), &["truncated"]);
        checkpoint.save(&file).unwrap();
        assert_refused(checkpoint.write(appending()), &["must be empty"]);
        assert_eq!(fs::read(&file).unwrap(), first);
    }
}

#[test]
fn a_disk_that_fills_up_at_any_point_gives_an_error() {
    struct Disk(Cursor<Vec<u8>>, u64);
    impl Write for Disk {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.write(&bytes[..bytes.len().min(self.1.saturating_sub(self.0.position()) as usize)])
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    impl Seek for Disk {
        fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
            self.0.seek(to)
        }
    }
    let mut one = One::new(Place::Cpu, adam(), 1000);
    for room in [0, 100, 5000, 12_000] {
        assert!(matches!(
            one.rig.checkpoint().unwrap().write(Disk(Cursor::default(), room)),
            Err(Error::Io(_))
        ));
    }
    one.rig.checkpoint().unwrap().write(Disk(Cursor::default(), 14_000)).unwrap();
}

#[cfg(unix)]
#[test]
fn saving_to_a_link_replaces_its_target_and_keeps_the_mode() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let [latest, link, target] = ["latest", "runs/link", "runs/target"].map(|name| folder.path().join(name));
    fs::create_dir(folder.path().join("runs")).unwrap();
    symlink("runs/link", &latest).unwrap();
    symlink("target", &link).unwrap();
    let mut one = One::new(Place::Cpu, adam(), 1);
    one.rig.checkpoint().unwrap().save(&latest).unwrap();
    fs::set_permissions(&target, fs::Permissions::from_mode(0o600)).unwrap();

    one.step(&[1.0]).rig.checkpoint().unwrap().save(&latest).unwrap();
    assert!(latest.is_symlink() && link.is_symlink());
    assert_eq!(fs::metadata(&target).unwrap().permissions().mode() & 0o777, 0o600);
    one.step(&[1.0]).rig.checkpoint().unwrap().load(&target).unwrap();
    assert_close(&one.x(), &[0.9], 1e-6);
}

#[cfg(unix)]
#[test]
fn a_path_that_is_no_file_is_refused_and_nothing_is_left() {
    use std::os::unix::fs::{FileTypeExt, symlink};

    let folder = tempfile::tempdir().unwrap();
    let paths = ["folder", "fifo", "link", "circle", "absent/"].map(|name| folder.path().join(name));
    fs::create_dir(&paths[0]).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&paths[1]).status().unwrap().success());
    symlink("fifo", &paths[2]).unwrap();
    symlink("circle", &paths[3]).unwrap();
    let mut one = One::new(Place::Cpu, adam(), 1);
    for path in &paths {
        assert_refused(one.rig.checkpoint().unwrap().save(path), &[path.to_str().unwrap()]);
        assert_refused(one.rig.checkpoint().unwrap().load(path), &[path.to_str().unwrap()]);
    }
    assert_eq!([folder.path(), &paths[0]].map(|folder| fs::read_dir(folder).unwrap().count()), [4, 0]);
    assert!(fs::metadata(&paths[1]).unwrap().file_type().is_fifo());
}

#[test]
fn more_tensors_than_fit_are_refused_before_anything_is_written() {
    let write = |count: usize, name_len: usize| {
        let mut params = Params::new();
        (0..count).for_each(|index| _ = params.add(format!("{index:0name_len$}"), 1, Dtype::F32));
        let (mut adam, mut file) = (cpu::Optimizer::new(adam(), &params).unwrap(), Cursor::new(Vec::new()));
        (Checkpoint::new(adam.state()).write(&mut file).map_err(|error| error.to_string()), file.into_inner())
    };
    let fitting = |count, name_len| {
        let (result, file) = write(count, name_len);
        assert!(file.is_empty());
        result.unwrap_err().split(' ').nth(2).unwrap().parse::<usize>().unwrap()
    };
    // The manual's figure.
    assert_eq!(fitting(400_000, 30) / 10_000, 27);

    // The limit is exact, but for the counts that have yet to grow.
    let limit = fitting(4000, 10_000);
    assert_eq!(fitting(limit + 1, 10_000), limit);
    let (result, file) = write(limit, 10_000);
    assert!(result.is_ok() && file.len() > 99_800_000);
    assert_eq!(SafeTensors::deserialize(&file).unwrap().len(), 2 * limit + 1);
}

#[test]
fn many_small_tensors_move_together_and_leave_their_neighbours_alone() {
    let mut params = Params::new();
    for index in 0..1500 {
        params.add(format!("{index}"), index % 37, [Dtype::F32, Dtype::Bf16, Dtype::F16][index as usize % 3]);
    }
    let config = Config::new(adam()).state(StateFormat::Compact).average(0.5);
    let rig = |place, packing| block_on(Rig::new(place, config.clone(), &params, None, packing)).unwrap();
    let (mut first, mut file) = (rig(Place::Cpu, Packing::Separate), Cursor::new(Vec::new()));
    for (seed, id) in params.ids().enumerate() {
        block_on(first.set_gradient(id, &noise(seed as u64, 37))).unwrap();
    }
    first.step().unwrap();
    first.checkpoint().unwrap().write(&mut file).unwrap();
    for packing in [Packing::Packed { gap: 0 }, Packing::Shared { gap: 4 }, Packing::Separate] {
        let (mut moved, mut again) = (rig(Place::Gpu(gpu()), packing), Cursor::new(Vec::new()));
        moved.checkpoint().unwrap().read(&mut file).unwrap();
        moved.checkpoint().unwrap().write(&mut again).unwrap();
        assert!(again.get_ref() == file.get_ref());
        block_on(moved.check_gaps()).unwrap();
    }
}
