use std::process::Command;

use serde_json::Value;

use crate::common::*;

fn bench(arguments: &[&str]) -> Vec<Value> {
    let output = succeeded(fusestep(&[&["bench", "--json"], arguments].concat()));
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn with_no_arguments_every_method_lowers_the_loss() {
    let output = succeeded(fusestep(&[]));
    assert_eq!(output.contains("software"), gpu().is_software());
    for (name, _) in fusestep::AnyRule::presets() {
        let row = output.lines().find(|line| line.starts_with(&format!("| {name} "))).unwrap();
        let cells: Vec<f64> = row.split('|').filter_map(|cell| cell.trim().parse().ok()).collect();
        assert!(cells.len() == 8 && cells[2] < cells[1] / 10.0, "{row}");
    }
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
    assert!(succeeded(fusestep(&["check", "--adapter", "0", "--only", "nesterov, f32"])).contains("2 of 2"));
    failed(fusestep(&["--adapter", "abacus"]), "abacus");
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
