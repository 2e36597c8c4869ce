use std::process::Command;

use serde_json::Value;

use crate::common::*;

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn bench(arguments: &[&str]) -> Vec<Value> {
    json_lines(&succeeded(fusestep(&[&["bench", "--json"], arguments].concat())))
}

#[test]
fn with_no_arguments_every_method_lowers_the_loss_and_compact_stands_beside_f32() {
    let output = succeeded(fusestep(&[]));
    assert_eq!(output.contains("software"), gpu().is_software());
    let row = |name: &str| {
        let row = output.lines().find(|line| line.split('|').nth(1).map(str::trim) == Some(name)).unwrap();
        let cells: Vec<f64> = row.split('|').filter_map(|cell| cell.trim().parse().ok()).collect();
        let [_, loss_left, error, bytes, _, _, _, _] = cells[..] else { panic!("{row}") };
        // An error far below f32's rounding would mean that there was nothing left to compare.
        assert!((1e-4..0.1).contains(&loss_left) && error > 1e-9, "{row}");
        bytes
    };
    fusestep::AnyRule::presets().into_iter().for_each(|(name, _)| _ = row(name));
    assert_eq!([row("AdamW"), row("AdamW bf16 compact")], [28.0, 12.0]);
}

#[test]
fn with_no_adapter_the_cpu_runs_and_the_fix_is_named() {
    let run = |arguments: &[&str]| {
        Command::new(env!("CARGO_BIN_EXE_fusestep"))
            .args(arguments)
            .env("WGPU_BACKEND", "noop")
            .output()
            .unwrap()
    };
    let output = run(&["bench", "--size", "1000"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("mesa-vulkan-drivers"));
    assert!(succeeded(output).contains("AdamW"));
    failed(run(&["check"]), "mesa-vulkan-drivers");
    failed(run(&["bench", "--device", "gpu"]), "mesa-vulkan-drivers");
}

#[test]
fn adapters_are_listed_and_chosen() {
    assert!(succeeded(fusestep(&["adapters"])).contains(&gpu().device().adapter_info().name));
    let listed = json_lines(&succeeded(fusestep(&["adapters", "--json"])));
    assert!(listed.iter().any(|line| line["backend"] == gpu().device().adapter_info().backend.to_str()));
    assert!(succeeded(fusestep(&["check", "--adapter", "0", "--only", "nesterov, f32"])).contains("2 of 2"));
    failed(fusestep(&["--adapter", "abacus"]), "abacus");
}

/// A limit on the process's data stands for a small card, since a software adapter's memory is the host's.
#[test]
#[cfg(target_os = "linux")]
fn check_lowers_the_limits_where_memory_is_short() {
    let check = |limit: &str| {
        let script = format!("{limit}exec \"$0\" check --only 'than a buffer' --only 'sum of squares'");
        let mut command = Command::new("sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_fusestep")]);
        command.envs(["LP_NUM_THREADS", "RAYON_NUM_THREADS"].map(|name| (name, "2"))).output().unwrap()
    };
    // The case takes 400 MB, and the driver some hundreds that differ between machines.
    let mut limited =
        [500, 400, 600, 700].into_iter().map(|megabytes| check(&format!("ulimit -d {megabytes}000; ")));
    let output = if gpu().is_software() {
        limited
            .find(|output| {
                output.status.success() && String::from_utf8_lossy(&output.stdout).contains("GPU has no room")
            })
            .expect("a run that passes with lower limits")
    } else {
        check("")
    };
    assert_eq!(succeeded(output).matches("1 of 1").count(), 4);
}

#[test]
fn a_row_that_fails_is_recorded_and_the_rest_run() {
    let flags = ["bench", "--json", "--device", "gpu", "--size", "1000G,1K", "--workgroup", "48,64"];
    let output = fusestep(&flags);
    let lines = json_lines(&String::from_utf8_lossy(&output.stdout));
    failed(output, "3 of 4 rows failed");
    assert_eq!((&lines[1]["out_of_memory"], &lines[2]["out_of_memory"]), (&true.into(), &false.into()));
    assert!(lines[2]["failure"].as_str().unwrap().contains("power of two") && lines[2]["ms"].is_null());
    assert!(lines[3]["failure"].is_null() && lines[3]["ms"].is_f64());
}

#[test]
fn rows_are_listed_and_chosen() {
    let flags = ["--size", "1000G,1K"];
    let listed = bench(&[&flags[..], &["--list"]].concat());
    assert!(listed.len() == 4 && listed.iter().all(|line| line["ms"].is_null() && line["failure"].is_null()));
    let [line] = &bench(&[&flags[..], &["--rows", "3"]].concat())[..] else { panic!("one row") };
    assert!(
        listed[3].as_object().unwrap().iter().all(|(key, value)| line[key] == *value) && line["ms"].is_f64()
    );
    failed(fusestep(&["bench", "--rows", "2"]), "below 2");
}

#[test]
fn the_copy_covers_the_footprint_and_timestamps_are_taken() {
    let lines = bench(&["--size", "100003", "--weights", "bf16", "--state", "compact"]);
    for line in &lines {
        assert_eq!((&line["resident_bytes"], &line["copy_bytes"]), (&700_021.into(), &700_032.into()));
    }
    let features = fusestep::Gpu::new().unwrap().device().features();
    assert_eq!(lines[0]["kernel_ms"].is_f64(), features.contains(fusestep::wgpu::Features::TIMESTAMP_QUERY));
}

#[test]
fn the_scale_check_verifies_both_places() {
    assert_eq!(
        succeeded(fusestep(&["check", "--scale", "100001"])).matches("all 100001 elements are right").count(),
        2
    );
}

#[test]
fn bench_takes_lists_in_any_letter_case() {
    let lines = bench(&["--device", "GPU,cpu", "--method", "aDaMw,SGD", "--size", "1k"]);
    let seen: Vec<_> = lines
        .iter()
        .map(|line| (line["method"].as_str().unwrap(), line["bytes_per_param"].as_f64().unwrap()))
        .collect();
    assert_eq!(seen, [("AdamW", 28.0), ("AdamW", 28.0), ("SGD", 12.0), ("SGD", 12.0)]);
    assert_eq!((&lines[0]["size"], &lines[0]["dispatches"]), (&1024.into(), &2.into()));
    assert!(
        lines
            .iter()
            .all(|line| line["adapter"].is_string() && line["ms"].is_f64() && line["copy_gb_per_s"].is_f64())
    );
}

#[test]
fn bench_counts_the_bytes_of_each_format() {
    let lines = bench(&[
        "--device",
        "cpu",
        "--size",
        "1000",
        "--tensors",
        "3",
        "--weights",
        "bf16",
        "--state",
        "compact,minimal",
        "--clip",
    ]);
    assert_eq!(
        lines.iter().map(|line| line["bytes_per_param"].as_f64().unwrap()).collect::<Vec<_>>(),
        [14.0, 12.0]
    );
}

#[test]
fn bad_flags_fail_with_their_cause() {
    failed(fusestep(&["bench", "--method", "adamy"]), "AdamW");
    failed(fusestep(&["bench", "--size", "12Q"]), "64M");
    failed(fusestep(&["bench", "--size", "4", "--tensors", "5"]), "--tensors");
    failed(fusestep(&["bench", "--size", "1000G", "--device", "cpu"]), "bytes were needed");
    failed(fusestep(&["bench", "--size", "1K", "--workgroup", "48"]), "power of two");
    failed(fusestep(&["replay", "no-such-file"]), "no-such-file");
    failed(fusestep(&["replay", "Cargo.toml"]), "safetensors");
}
