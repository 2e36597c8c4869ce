//! Running out of memory or disk, losing the device, and being killed: an error or the old file.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use fusestep::conformance::Place;
use fusestep::gpu::VectorOptimizer;
use fusestep::minimize::WgslObjective;
use fusestep::{Adam, Dtype, Error, Gpu, Minimize, Optimizer, Params, cpu, wgpu};

use crate::common::*;

/// No GPU is asked for more than 1 TiB, so this takes no memory from the other tests.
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

/// Lets the queue empty without a wait in the driver, which the test of a real loss would time.
fn settle(gpu: &Gpu) {
    while !gpu.device().poll(wgpu::PollType::Poll).unwrap().is_queue_empty() {
        std::thread::yield_now();
    }
}

/// Calls everything that submits, polls or waits, after `lose` has taken the device.
fn assert_that_a_loss_gives_errors(gpu: &Gpu, lose: impl FnOnce(&mut VectorOptimizer<Adam>)) {
    let [x, g] = [(); 2].map(|()| gpu.zeros(100, Dtype::F32).unwrap());
    let mut adam = gpu.optimizer(adam(), &x, &g).unwrap();
    let params = Params::vector(100);
    let mut embedded = Optimizer::new(gpu.device(), crate::common::adam(), &params).unwrap();
    let binding = embedded.bind([(params.id("x").unwrap(), &x, &g)]).unwrap();
    let objective = WgslObjective::new(gpu, "fn objective(i: u32) -> Term { return Term(x[i], 1.0); }", &[]);
    // With the same numbers as these, the steps below allocate nothing that could fail.
    adam.step().unwrap();
    embedded.step(&mut gpu.device().create_command_encoder(&Default::default()), &binding).unwrap();
    settle(gpu);
    let mut report = adam.report().unwrap();
    settle(gpu);
    lose(&mut adam);

    let results = [
        adam.step(),
        embedded.step(&mut gpu.device().create_command_encoder(&Default::default()), &binding),
        report.try_get().map(drop),
        adam.report().map(drop),
        gpu.submit(|_| Ok(())),
        gpu.wait(),
        gpu.zeros(1, Dtype::F32).map(drop),
        x.fill(0.0),
        x.upload(0, &[0.0f32]),
        x.to_vec::<f32>().map(drop),
        Minimize::new(crate::common::adam()).run(gpu, &x, &objective.unwrap()).map(drop),
    ];
    for (index, result) in results.iter().enumerate() {
        assert!(matches!(result, Err(Error::Device(cause)) if cause.contains("lost")), "{index}: {result:?}");
    }

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run");
    std::fs::write(&path, "old").unwrap();
    assert!(fusestep::Checkpoint::new(adam.state().unwrap()).save(&path).is_err());
    assert_eq!(std::fs::read(path).unwrap(), b"old");
}

#[test]
fn a_destroyed_device_gives_errors() {
    let gpu = open(wgpu::Limits::default());
    assert_that_a_loss_gives_errors(&gpu, |_| gpu.device().destroy());
}

/// The child process of the test below, in which a long wait makes Mesa's Vulkan driver report the
/// device lost, as a watchdog does. Other drivers have no such switch, so there it is destroyed.
#[test]
#[ignore = "run by other tests, as a child"]
fn lose_a_device_in_a_wait_a_read_back_and_a_submit() {
    for call in ["wait", "read back", "step"] {
        let gpu = open(wgpu::Limits::default());
        assert_that_a_loss_gives_errors(&gpu, |adam| {
            let busy = [(); 2].map(|()| gpu.zeros(1 << 25, Dtype::F32).unwrap());
            let [from, to] = busy.each_ref().map(|vector| vector.slice().unwrap().buffer());
            let read_back = gpu.submit(|encoder| {
                (0..256).for_each(|_| encoder.copy_buffer_to_buffer(from, 0, to, 0, None));
                gpu.read_back(encoder, to.slice(..4))
            });
            if !is_lavapipe(&gpu) {
                gpu.device().destroy();
            }
            let result = match (call, read_back.unwrap()) {
                ("wait", _) => gpu.wait(),
                ("read back", read_back) => read_back.wait().map(drop),
                _ => (0..100).try_for_each(|_| adam.step()),
            };
            assert_refused(result, &["lost"]);
        });
        // Unlike a GPU that was reset, the driver's thread still uses the memory.
        std::mem::forget(gpu);
    }
}

fn is_lavapipe(gpu: &Gpu) -> bool {
    let info = gpu.device().adapter_info();
    info.backend == wgpu::Backend::Vulkan && info.name.contains("llvmpipe")
}

#[test]
fn a_loss_that_the_driver_reports_gives_errors() {
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args([
        "failures::lose_a_device_in_a_wait_a_read_back_and_a_submit",
        "--exact",
        "--ignored",
        "--nocapture",
    ]);
    if is_lavapipe(gpu()) {
        child.env("MESA_VK_MAX_TIMEOUT", "100");
    }
    let output = child.output().unwrap();
    // wgpu's panic is caught, but its message shows that the driver's loss reached both waits.
    let panics = String::from_utf8_lossy(&output.stderr).matches("Error in Device::poll").count();
    assert!(succeeded(output).contains("1 passed"));
    assert!(panics >= 2 || !is_lavapipe(gpu()), "{panics}");
}

#[test]
fn a_read_back_whose_submission_is_refused_gives_an_error() {
    let (device, source) = (gpu().device(), buffer(gpu(), &[1.0]));
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut read_back = gpu().read_back(&mut encoder, source.slice(..)).unwrap();
    let commands = encoder.finish();
    source.destroy();
    let scope = device.push_error_scope(wgpu::ErrorFilter::Validation);
    gpu().queue().submit([commands]);
    assert!(block_on(scope.pop()).is_some());
    assert_refused(
        std::iter::repeat_with(|| read_back.try_get()).find(|got| !matches!(got, Ok(None))).unwrap(),
        &["did not run"],
    );
    assert_refused(read_back.wait(), &["did not run"]);
}

#[test]
fn a_save_into_a_missing_folder_names_the_path() {
    let mut one = One::new(Place::Cpu, adam(), 1000);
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
