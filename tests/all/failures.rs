//! Running out of memory or disk, losing the device, and being killed: an error or the old file.

use std::io::{BufRead, BufReader, Cursor};
use std::process::{Command, Stdio};

use fusestep::conformance::Place;
use fusestep::{Dtype, Error, Optimizer, Params, cpu, wgpu};

use crate::common::*;

#[test]
fn out_of_memory_says_how_much_was_needed_and_what_needs_less() {
    let params = Params::vector(1 << 40);
    let words = ["8796093022208 bytes", "Compact` needs 2199023255552"];
    assert_refused(Optimizer::new(gpu().device(), adam(), &params), &words);
    assert_refused(cpu::Optimizer::new(adam(), &params), &words);
    assert!(
        matches!(gpu().zeros(1 << 40, Dtype::F32), Err(Error::OutOfMemory { needed, .. }) if needed == 4 << 40)
    );
    assert_close(&One::new(Place::Gpu(gpu()), adam(), 1).step(&[1.0]).x(), &[0.9], 1e-6);
}

#[test]
fn a_destroyed_device_gives_errors() {
    let gpu = open(wgpu::Limits::default());
    let (x, g) = (gpu.vector(&[1.0f32; 100]).unwrap(), gpu.vector(&[1.0f32; 100]).unwrap());
    let mut adam = gpu.optimizer(adam(), &x, &g).unwrap();
    adam.step().unwrap();
    gpu.device().destroy();
    adam.config_mut().lr_factor = 0.5;
    assert!(matches!(adam.step(), Err(Error::Device(_))));
    assert!(matches!(adam.report().and_then(|report| report.wait()), Err(Error::Device(_))));
    assert!(matches!(x.to_vec::<f32>(), Err(Error::Device(_))));
    assert!(matches!(x.upload(0, &[0.0f32]), Err(Error::Device(_))));
    assert!(matches!(gpu.vector(&[0.0f32]), Err(Error::Device(_))));

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    std::fs::write(&path, "old").unwrap();
    assert!(fusestep::Checkpoint::new(adam.state().unwrap()).save(&path).is_err());
    assert_eq!(std::fs::read(path).unwrap(), b"old");
}

#[test]
fn a_sink_that_fills_up_gives_an_error() {
    let mut one = One::new(Place::Cpu, adam(), 1000);
    assert!(matches!(one.rig.checkpoint().unwrap().write(Cursor::new([0; 5000])), Err(Error::Io(_))));
    assert_refused(one.rig.checkpoint().unwrap().save("no/such/folder/run"), &["no/such/folder/run"]);
}

/// The child process of the two tests below: saves over `SAVE_TO` until it is stopped or fails.
#[test]
#[ignore = "run by other tests, as a child"]
fn keep_saving() {
    let (mut one, path) = (One::new(Place::Cpu, adam(), 1 << 20), std::env::var("SAVE_TO").unwrap());
    loop {
        one.step(&[1.0]).rig.checkpoint().unwrap().save(&path).unwrap();
        println!("saved");
    }
}

#[cfg(unix)]
fn saver(path: &std::path::Path, setup: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{setup}exec \"$0\" failures::keep_saving --exact --ignored --nocapture")]);
    command.arg(std::env::current_exe().unwrap()).env("SAVE_TO", path);
    command
}

#[test]
#[cfg(unix)]
fn a_kill_during_a_save_leaves_a_whole_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    for wait in [0, 3, 7, 13] {
        let mut child = saver(&path, "").stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("saved")));
        std::thread::sleep(std::time::Duration::from_millis(wait));
        child.kill().unwrap();
        child.wait().unwrap();
        let mut one = One::new(Place::Cpu, adam(), 1 << 20);
        one.rig.checkpoint().unwrap().load(&path).unwrap();
        assert_close(&one.x(), &vec![1.0 - 0.1 * one.report().steps_taken as f64; 1 << 20], 1e-4);
    }
}

/// A limit on file size fails a write as a full disk does.
#[test]
#[cfg(unix)]
fn a_full_disk_leaves_the_old_file_and_no_litter() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    std::fs::write(&path, "old").unwrap();
    let output = saver(&path, "trap '' XFSZ; ulimit -f 4000; ").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("File too large"));
    assert_eq!(
        (std::fs::read(&path).unwrap(), std::fs::read_dir(folder.path()).unwrap().count()),
        (b"old".to_vec(), 1)
    );
}
