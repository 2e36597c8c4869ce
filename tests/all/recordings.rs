//! Outside oracles, through `fusestep replay`. `tests/recordings/record.py` makes them.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use fusestep::AnyRule;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::checkpoint_files::Opened;
use crate::common::*;

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/recordings")
}

fn recording(name: &str) -> String {
    folder().join(format!("{name}.safetensors")).display().to_string()
}

fn description(bytes: &[u8]) -> Value {
    serde_json::from_str(&SafeTensors::read_metadata(bytes).unwrap().1.metadata().as_ref().unwrap()["run"])
        .unwrap()
}

/// Replays `adam` on the CPU with its description edited.
fn replay_edited(edit: impl Fn(&mut Value)) -> std::process::Output {
    let bytes = std::fs::read(recording("adam")).unwrap();
    let mut run = description(&bytes);
    edit(&mut run);
    let file = tempfile::NamedTempFile::new().unwrap();
    let metadata = HashMap::from([("run".to_owned(), run.to_string())]);
    safetensors::serialize_to_file(
        SafeTensors::deserialize(&bytes).unwrap().tensors(),
        Some(metadata),
        file.path(),
    )
    .unwrap();
    fusestep(&["replay", file.path().to_str().unwrap(), "--device", "cpu"])
}

#[test]
fn every_recording_replays_on_every_device_and_every_rule_has_one() {
    let mut recorded = BTreeSet::new();
    for path in std::fs::read_dir(folder()).unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|extension| extension == "safetensors") {
            recorded.insert(
                description(&std::fs::read(&path).unwrap())["optimizer"].as_str().unwrap().to_owned(),
            );
            for device in ["gpu", "cpu", "reference"] {
                let output = succeeded(fusestep(&["replay", path.to_str().unwrap(), "--device", device]));
                assert!(output.contains("within the tolerance"), "{}: {output}", path.display());
            }
        }
    }
    // No library has these two forms; `lectures` ties them to SGD.
    recorded.extend(["Velocity".to_owned(), "AveragedMomentum".to_owned()]);
    assert_eq!(recorded, AnyRule::presets().iter().map(|(_, rule)| rule.name().to_owned()).collect());
}

#[test]
fn out_holds_each_weight_in_its_own_type_and_shape() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    succeeded(fusestep(&[
        "replay",
        &recording("bf16"),
        "--state",
        "Compact",
        "--out",
        out.to_str().unwrap(),
    ]));
    let (written, source) = (std::fs::read(out).unwrap(), std::fs::read(recording("bf16")).unwrap());
    let weights = SafeTensors::deserialize(&written).unwrap().tensor("param/w").unwrap();
    assert_eq!((weights.dtype(), weights.shape()), (safetensors::Dtype::BF16, &[5, 7][..]));
    let expected: Vec<f64> = bytemuck::pod_collect_to_vec(
        SafeTensors::deserialize(&source).unwrap().tensor("expected/w").unwrap().data(),
    );
    assert_close(&fusestep::Dtype::Bf16.decode(weights.data()), &expected, 0.012);
}

#[test]
fn a_key_that_is_not_supported_is_an_error() {
    failed(replay_edited(|run| run["warmup"] = json!(3)), "warmup");
    failed(replay_edited(|run| run["groups"][0]["momentum"] = json!(0.9)), "momentum");
    failed(replay_edited(|run| run["groups"][0]["lr"] = json!("fast")), "lr");
    failed(replay_edited(|run| run["optimizer"] = json!("LBFGS")), "LBFGS");
    failed(replay_edited(|run| run["absent"] = json!({"typo": [1]})), "typo");
    failed(replay_edited(|run| run["groups"][0]["params"] = json!(["w"])), "/b");
    failed(replay_edited(|run| run["lr_factors"] = json!([1.0])), "lr_factors");
}

#[test]
fn a_result_outside_the_tolerance_fails() {
    failed(replay_edited(|run| run["groups"][0]["lr"] = json!(0.0101)), "above the tolerance");
}

#[test]
fn a_groups_initial_accumulator_is_read_as_pytorch_reads_it_and_says_so() {
    let output = fusestep(&["replay", &recording("adagrad-group-accumulator"), "--device", "cpu"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("no effect in PyTorch"));
    succeeded(output);
}

#[test]
fn the_recording_is_never_overwritten() {
    let copy = tempfile::NamedTempFile::new().unwrap();
    std::fs::copy(recording("adam"), copy.path()).unwrap();
    let path = copy.path().to_str().unwrap();
    failed(fusestep(&["replay", path, "--device", "cpu", "--out", path]), "the recording itself");
}

#[test]
fn out_never_overwrites_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name).display().to_string();
    let replay =
        |flags: &[&str]| fusestep(&[&["replay", &recording("adam"), "--device", "cpu"], flags].concat());
    failed(replay(&["--save", &path("c"), "--out", &path("./c")]), "`--save`");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);

    succeeded(replay(&["--save", &path("c")]));
    let saved = std::fs::read(path("c")).unwrap();
    std::fs::hard_link(path("c"), path("link")).unwrap();
    for (flag, out) in [("--load", "c"), ("--load", "link"), ("--save", "c")] {
        failed(replay(&[flag, &path("c"), "--out", &path(out)]), flag);
        assert!(std::fs::read(path("c")).unwrap() == saved);
    }
    succeeded(replay(&["--load", &path("c"), "--save", &path("c")]));
}

#[test]
fn load_keeps_the_saved_rate_factor_and_takes_a_part_only_if_asked() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("c").display().to_string();
    let replay =
        |flags: &[&str]| fusestep(&[&["replay", &recording("adam"), "--save", &path], flags].concat());
    succeeded(replay(&[]));
    let halted =
        Opened::new(&std::fs::read(&path).unwrap()).described(r#""lr_factor":1.0"#, r#""lr_factor":0.0"#);
    let (weights, mut halted) = (halted.arrays["param/w"].clone(), halted);
    halted.arrays.insert("param/frozen".into(), weights.clone());
    std::fs::write(&path, halted.sealed()).unwrap();

    failed(replay(&["--load", &path]), "`frozen`");
    let output = replay(&["--load", &path, "--matching"]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("the weights of `frozen`"));
    succeeded(output);
    assert!(Opened::new(&std::fs::read(&path).unwrap()).arrays["param/w"] == weights);
}
