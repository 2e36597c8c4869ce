//! Memory over long runs and large files. Each test runs alone in a process, to measure only itself.
#![cfg(target_os = "linux")]

use std::process::Command;

use fusestep::conformance::Place;
use fusestep::{Dtype, Guard, GuardConfig, Optimizer, Params};

use crate::common::*;

/// Returns whether this is the process of its own, after running that if not.
fn alone(test: &str) -> bool {
    let inside = std::env::var_os("ALONE").is_some();
    if !inside {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let output = succeeded(
            command
                .args([&format!("endurance::{test}"), "--exact", "--nocapture"])
                .env("ALONE", "1")
                .output()
                .unwrap(),
        );
        assert!(output.contains("1 passed"));
        println!("{output}");
    }
    inside
}

/// The most memory that the process has had, in MiB.
fn peak() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
        .unwrap()
        >> 10
}

fn from_environment(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// `ENDURANCE_STEPS` sets the length.
#[test]
fn binding_anew_and_reporting_at_every_step_holds_memory_flat() {
    if !alone("binding_anew_and_reporting_at_every_step_holds_memory_flat") {
        return;
    }
    let (gpu, mut params, steps) = (gpu(), Params::new(), from_environment("ENDURANCE_STEPS", 5000));
    let ids: Vec<_> = (0..8).map(|index| params.add(index.to_string(), 100, Dtype::F32)).collect();
    let (weights, gradients) = (buffer(gpu, &[1.0; 800]), buffer(gpu, &noise(0, 2000)));
    let mut adam = Optimizer::new(gpu.device(), adam(), &params).unwrap();
    let mut guard = Guard::new(gpu.device(), GuardConfig::clip_norm(1.0)).unwrap();
    let (mut peaks, mut started) = (Vec::new(), std::time::Instant::now());
    for step in 1..=steps {
        let tensor = |(index, id): (u64, &_)| {
            (
                *id,
                weights.slice(index * 400..).slice(..400),
                gradients.slice((index * 100 + step % 1000) * 4..).slice(..400),
            )
        };
        let binding = adam.bind((0..).zip(&ids).map(tensor)).unwrap();
        adam.config_mut().lr_factor = 1.0 / step as f64;
        let report = gpu
            .submit(|encoder| guard.step(encoder, [adam.on(&binding)?]).and_then(|_| adam.report(encoder)))
            .unwrap();
        assert_eq!(report.wait().unwrap().steps_taken, step);
        if step % (steps / 5) == 0 {
            peaks.push(peak());
            println!("step {step}: {} MiB, {:.0?} a step", peak(), started.elapsed() / (steps / 5) as u32);
            started = std::time::Instant::now();
        }
    }
    assert!(peaks[4] <= peaks[0] + 2, "{peaks:?}");
}

/// `ENDURANCE_MIB` sets the size of the state. A software adapter's buffers count as the process's.
#[test]
fn state_is_saved_loaded_and_filled_in_a_few_mib() {
    if !alone("state_is_saved_loaded_and_filled_in_a_few_mib") {
        return;
    }
    let (folder, len) = (tempfile::tempdir().unwrap(), from_environment("ENDURANCE_MIB", 192) << 17);
    let path = folder.path().join("run");
    One::new(Place::Gpu(gpu()), adam(), 1 << 20).step(&[1.0]).rig.checkpoint().unwrap().save(&path).unwrap();
    let (before, mut kept) = (peak(), Vec::new());
    for place in fast_places() {
        let mut one = One::new(place, adam(), len);
        one.step(&[1.0]).rig.checkpoint().unwrap().save(&path).unwrap();
        one.step(&[1.0]).rig.checkpoint().unwrap().load(&path).unwrap();
        assert_close(&block_on(one.rig.weights(one.id, len - 1..len)).unwrap(), &[0.9], 1e-6);
        kept.push(one);
        let tensors = (kept.len() as u64 * len * 16) >> 20;
        println!("{} MiB beyond {tensors} of tensors and state", peak().saturating_sub(before + tensors));
        assert!(peak() <= before + tensors + 32);
    }
}
