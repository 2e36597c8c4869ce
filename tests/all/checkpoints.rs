use std::io::Cursor;
use std::path::{Path, PathBuf};

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{
    Adam, AnyRule, Checkpoint, Config, Dtype, GuardConfig, LossScale, NAdam, Params, Sgd, StateFormat,
    checkpoint, cpu,
};

use crate::checkpoint_files::Opened;
use crate::common::*;

const TENSORS: [(&str, u64, Dtype); 4] = [
    ("layer/w", 301, Dtype::Bf16),
    ("layer/b", 7, Dtype::F32),
    ("empty", 0, Dtype::F32),
    ("head", 33, Dtype::F16),
];

/// A run with everything that a checkpoint holds.
struct Run {
    rig: Rig<AnyRule>,
    params: Params,
    scale: u64,
}

impl Run {
    /// `scale` multiplies the tensors' lengths.
    fn new(place: Place<'_>, format: StateFormat, scale: u64) -> Self {
        Self::with(place, format, scale, NAdam::default())
    }

    fn with(place: Place<'_>, format: StateFormat, scale: u64, rule: NAdam) -> Self {
        let mut params = Params::new();
        let ids = TENSORS.map(|(name, len, dtype)| params.add(name, len * scale, dtype));
        let momentum = Sgd { lr: 0.01, momentum: 0.9, ..Default::default() };
        let config =
            Config::new(AnyRule::from(rule)).group(momentum.into(), [ids[3]]).state(format).average(0.9);
        let loss_scale = LossScale::Dynamic { initial: 2.0, growth: 2.0, backoff: 0.5, interval: 3 };
        let guard = GuardConfig { loss_scale, ..GuardConfig::clip_norm(3.0) };
        Self {
            rig: block_on(Rig::new(place, config, &params, Some(guard), Packing::Packed { gap: 4 })).unwrap(),
            params,
            scale,
        }
    }

    fn started(place: Place<'_>, format: StateFormat, scale: u64) -> Self {
        let mut run = Self::new(place, format, scale);
        for id in run.params.ids() {
            block_on(run.rig.set_weights(id, &noise(99, 101))).unwrap();
        }
        let config = run.rig.config_mut();
        (config.seed, config.lr_factor, config.rule) =
            (7, 0.5, NAdam { lr: 0.02, betas: (0.5, 0.9), ..Default::default() }.into());
        run.steps(0..5);
        run
    }

    fn steps(&mut self, steps: std::ops::Range<u64>) -> &mut Self {
        for step in steps {
            for id in self.params.ids() {
                block_on(self.rig.set_gradient(id, &noise(step, 103))).unwrap();
            }
            self.rig.set_present(self.params.ids().skip(usize::from(step == 1)));
            self.rig.step().unwrap();
        }
        self
    }

    fn bytes(&mut self) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        self.rig.checkpoint().unwrap().write(&mut file).unwrap();
        file.into_inner()
    }

    fn load(&mut self, bytes: &[u8]) -> fusestep::Result<&mut Self> {
        self.rig.checkpoint()?.read(Cursor::new(bytes))?;
        Ok(self)
    }

    fn weights(&mut self) -> Vec<f64> {
        self.params
            .ids()
            .zip(TENSORS)
            .flat_map(|(id, (_, len, _))| block_on(self.rig.weights(id, 0..len * self.scale)).unwrap())
            .collect()
    }
}

/// `bytes` with `from` replaced, in the header, by `to` of the same length.
fn edited(bytes: &[u8], from: &str, to: &str) -> Vec<u8> {
    let at = bytes.windows(from.len()).position(|window| window == from.as_bytes()).expect("text to replace");
    [&bytes[..at], to.as_bytes(), &bytes[at + to.len()..]].concat()
}

#[test]
fn resuming_gives_the_same_bits_as_not_stopping() {
    for (place, format) in [Place::Gpu(gpu()), Place::Gpu(tiny()), Place::Cpu]
        .into_iter()
        .flat_map(|place| StateFormat::ALL.map(|format| (place, format)))
    {
        let mut straight = Run::started(place, format, 61);
        let mut resumed = Run::new(place, format, 61);
        resumed.load(&straight.bytes()).unwrap();
        assert!(straight.steps(5..10).bytes() == resumed.steps(5..10).bytes(), "{format}");
    }
}

#[test]
fn a_file_moves_between_places_unchanged() {
    for format in StateFormat::ALL {
        // Long enough to be streamed in two parts.
        let bytes = Run::started(Place::Gpu(gpu()), format, 901).bytes();
        for place in [Place::Gpu(tiny()), Place::Cpu] {
            assert!(Run::new(place, format, 901).load(&bytes).unwrap().bytes() == bytes);
        }
    }
}

#[test]
fn state_converts_between_formats_on_loading() {
    for place in fast_places() {
        let mut full = Run::started(place, StateFormat::Full, 9);
        let (start, saved) = (full.weights(), full.bytes());
        let expected = full.steps(5..6).weights();
        let mut compact = Run::new(place, StateFormat::Compact, 9);
        let converted = compact.load(&saved).unwrap().bytes();
        assert!(converted.len() < saved.len() * 3 / 4);
        assert_close(&compact.weights(), &start, 3e-4);
        let distance =
            |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
        for run in [&mut compact, Run::new(place, StateFormat::Full, 9).load(&converted).unwrap()] {
            assert!(distance(&run.steps(5..6).weights(), &expected) < 0.05 * distance(&start, &expected));
        }
    }
}

#[test]
fn a_bad_file_is_refused_and_changes_nothing() {
    for place in fast_places() {
        let good = Run::started(place, StateFormat::Full, 1).steps(5..6).bytes();
        let mut run = Run::started(place, StateFormat::Full, 1);
        let before = run.bytes();
        let described = |from: &str, to: &str| Opened::new(&good).described(from, to).sealed();
        let mut averageless = Opened::new(&good);
        averageless.arrays.remove("average/head");
        let files: [(Vec<u8>, &[&str]); 16] = [
            (good[..good.len() - 1].to_vec(), &["truncated"]),
            (good[..100].to_vec(), &["truncated"]),
            (Vec::new(), &["truncated"]),
            (b"some other kind of file".to_vec(), &["not a safetensors file"]),
            (edited(&good, r#"version\":2"#, r#"version\":3"#), &["version 3", "newer"]),
            (edited(&good, r#"version\":2"#, r#"version\":1"#), &["checksum"]),
            (edited(&good, r#"\"lr\":0.02"#, r#"\"lr\":0.03"#), &["header", "checksum"]),
            (Opened::new(&edited(&good, "average/head", "average/hexd")).sealed(), &["average/hexd"]),
            (averageless.sealed(), &["average/head"]),
            (described(r#""head""#, r#""tail""#), &["`head`", "`tail`", "load_matching"]),
            (described("NAdam", "RAdam"), &["RAdam", "NAdam"]),
            (described(r#""lr":0.02"#, r#""lr":-0.2"#), &["`lr`"]),
            (described(r#"momentum":0.9"#, r#"momentum":0.0"#), &["`momentum`"]),
            (described(r#""steps":6"#, r#""steps":9223372036854775808"#), &["step count"]),
            (described(r#""gradient_norm":"#, r#""gradient_norm":-"#), &["report", "gradient_norm"]),
            (Run::started(place, StateFormat::Full, 2).bytes(), &["layer/w", "602", "301"]),
        ];
        for (file, words) in files {
            assert_refused(run.load(&file), words);
            assert!(run.bytes() == before);
        }
    }
}

#[test]
fn a_damaged_header_never_panics() {
    // Version 1 has no checksums to stop the damage early.
    let good = std::fs::read(fixture(1, StateFormat::Compact)).unwrap();
    let (header, mut random) = (8 + good[0] as usize + 256 * good[1] as usize, fastrand::Rng::with_seed(0));
    let mut run = Run::new(Place::Cpu, StateFormat::Full, 1);
    let mut refused = 0;
    for _ in 0..3000 {
        let mut file = good.clone();
        file[random.usize(..header)] = *random.choice(b"0123456789-e.,:\"[]{}x\xff").unwrap();
        refused += usize::from(run.load(&file).is_err());
        _ = run.rig.checkpoint().unwrap().read_matching(Cursor::new(file), &checkpoint::Matching::new());
    }
    assert!(refused > 2000);
}

#[test]
fn any_flipped_bit_or_zeroed_tail_is_refused_and_changes_nothing() {
    for (place, format) in
        fast_places().into_iter().flat_map(|place| StateFormat::ALL.map(|format| (place, format)))
    {
        let good = Run::started(place, format, 1).steps(5..6).bytes();
        let mut run = Run::started(place, format, 1);
        let before = run.bytes();
        for at in (0..good.len()).step_by(if matches!(place, Place::Cpu) { 1 } else { 41 }) {
            let mut file = good.clone();
            file[at] ^= 1 << (at % 8);
            assert!(run.load(&file).is_err(), "{format}: byte {at}");
        }
        for zeros in [4, 100, 2000] {
            assert_refused(run.load(&[&good[..good.len() - zeros], &vec![0; zeros]].concat()), &["checksum"]);
        }
        assert!(run.bytes() == before);
    }
}

#[test]
fn damage_late_in_a_long_file_is_found_before_anything_changes() {
    for place in fast_places() {
        let mut run = Run::started(place, StateFormat::Full, 1801);
        let mut file = Opened::new(&run.bytes());
        *file.arrays.get_mut("state/exp_avg_sq/layer/w").unwrap().1.last_mut().unwrap() ^= 1;
        let before = run.steps(5..6).bytes();
        assert_refused(run.load(&file.bytes()), &["`state/exp_avg_sq/layer/w`", "checksum"]);
        assert!(run.bytes() == before);
    }
}

#[test]
fn state_that_no_step_could_use_is_refused_in_any_version() {
    let value = |value: f32| value.to_le_bytes().to_vec();
    let full = |array, bad: f32, word| (StateFormat::Full, array, value(bad), word);
    let cases = [
        full("state/exp_avg_sq/layer/b", f32::NAN, "`exp_avg_sq` cannot be NaN"),
        full("state/exp_avg_sq/layer/b", -1e-9, "`exp_avg_sq` cannot be -1e-9"),
        full("state/exp_avg_sq/layer/w", f32::INFINITY, "`exp_avg_sq` cannot be inf"),
        full("state/exp_avg/layer/b", f32::MIN, "`exp_avg` cannot be -3.4"),
        (
            StateFormat::Compact,
            "state/momentum_buffer/head",
            vec![0x80, 0x7f],
            "`momentum_buffer` cannot be inf",
        ),
    ];
    for (place, target) in
        fast_places().into_iter().flat_map(|place| StateFormat::ALL.map(|format| (place, format)))
    {
        let mut run = Run::started(place, target, 1);
        let before = run.steps(5..6).bytes();
        let mut refuses = |mut file: Opened, array: &str, bad: &[u8], words: &str| {
            file.arrays.get_mut(array).unwrap().1[..bad.len()].copy_from_slice(bad);
            assert_refused(run.load(&file.sealed()), &[words]);
        };
        for (format, array, bad, words) in &cases {
            refuses(Opened::new(&std::fs::read(fixture(1, *format)).unwrap()), array, bad, words);
            refuses(Opened::new(&Run::started(Place::Cpu, *format, 1).bytes()), array, bad, words);
        }
        let compact = Opened::new(&Run::started(Place::Cpu, StateFormat::Compact, 1).bytes());
        refuses(compact, "moments/layer/b", &[0xfc, 0x03], "cannot be");
        assert!(run.bytes() == before);
    }
}

#[test]
fn a_resumed_run_goes_on_after_its_skipped_steps() {
    for place in fast_places() {
        let guard = Some(GuardConfig { loss_scale: LossScale::DYNAMIC, ..Default::default() });
        let [mut first, mut resumed] = [(); 2].map(|()| One::with(place, adam(), 1, Dtype::F32, guard));
        let mut file = Cursor::new(Vec::new());
        first.steps(3, &[f32::NAN]).steps(2, &[1.0]).rig.checkpoint().unwrap().write(&mut file).unwrap();
        resumed.rig.checkpoint().unwrap().read(file).unwrap();
        let mut state = resumed.rig.state().unwrap();
        assert_eq!((state.next_step().unwrap(), state.steps(resumed.id).unwrap()), (5, 2));
    }
}

#[test]
fn a_typed_rule_and_one_chosen_at_run_time_share_files() {
    let saved = Adam { betas: (0.5, 0.9), ..adam() };
    let mut file = Cursor::new(Vec::new());
    One::new(Place::Cpu, saved, 3).rig.checkpoint().unwrap().write(&mut file).unwrap();
    let mut any = One::new(Place::Cpu, AnyRule::from(Adam::default()), 3);
    any.rig.checkpoint().unwrap().read(&mut file).unwrap();
    assert_eq!(any.rig.config_mut().rule, saved.into());
    let (mut file, mut typed) = (Cursor::new(Vec::new()), One::new(Place::Cpu, Adam::default(), 3));
    any.rig.checkpoint().unwrap().write(&mut file).unwrap();
    typed.rig.checkpoint().unwrap().read(&mut file).unwrap();
    assert_eq!(typed.rig.config_mut().rule, saved);
}

#[test]
fn several_optimizers_share_a_file_without_their_weights() {
    let (mut first, mut second) = (Params::new(), Params::new());
    let (a, b) = (first.add("a", 2, Dtype::F32), second.add("b", 2, Dtype::F32));
    let make = || {
        (
            cpu::Optimizer::new(adam(), &first).unwrap(),
            cpu::Optimizer::new(fusestep::Lion::default(), &second).unwrap(),
        )
    };
    let ((mut adam, mut lion), (mut new_adam, mut new_lion)) = (make(), make());
    adam.step_vector(&mut [1.0f32; 2], &[1.0f32; 2]).unwrap();
    lion.step_vector(&mut [1.0f32; 2], &[2.0f32; 2]).unwrap();
    let mut file = Cursor::new(Vec::new());
    Checkpoint::new(adam.state()).and(lion.state()).write(&mut file).unwrap();
    assert_refused(Checkpoint::new(new_adam.state()).read(&mut file), &["2 optimizers"]);
    let mut x = [0.0f32; 2];
    let with_weights = new_adam.state_with_weights([(a, x.as_mut_slice().into())]).unwrap();
    assert_refused(Checkpoint::new(with_weights).and(new_lion.state()).read(&mut file), &["weights of `a`"]);
    Checkpoint::new(new_adam.state()).and(new_lion.state()).read(&mut file).unwrap();
    assert_close(&new_adam.state().values(a, "exp_avg", ..).unwrap(), &[0.1; 2], 1e-7);
    assert_close(&new_lion.state().values(b, "exp_avg", ..).unwrap(), &[0.02; 2], 1e-7);
}

#[test]
fn shards_merge_into_the_whole_runs_file() {
    let folder = tempfile::tempdir().unwrap();
    let config = Config::new(adam()).state(StateFormat::Compact);
    let shard = |range: std::ops::Range<u64>, steps: u64| {
        let (mut params, path) = (Params::new(), folder.path().join(format!("{range:?}-{steps}")));
        let id = params.add_shard("x", range.clone(), 100, Dtype::Bf16);
        let mut rig =
            block_on(Rig::new(Place::Cpu, config.clone(), &params, None, Packing::Separate)).unwrap();
        block_on(rig.set_gradient(id, &noise(0, 100)[range.start as usize..])).unwrap();
        (0..steps).for_each(|_| _ = rig.step().unwrap());
        rig.checkpoint().unwrap().save(&path).unwrap();
        (path, rig)
    };
    let merged = folder.path().join("merged");
    checkpoint::merge(&[shard(41..100, 2).0, shard(0..41, 2).0], &merged).unwrap();
    assert_refused(
        checkpoint::merge(&[shard(0..41, 2).0, shard(41..100, 3).0], &merged),
        &["another run or step"],
    );
    assert_refused(checkpoint::merge(&[shard(0..41, 2).0, shard(42..100, 2).0], &merged), &["do not cover"]);
    let (whole_path, mut whole) = shard(0..100, 2);
    assert_refused(whole.checkpoint().unwrap().load(shard(0..41, 2).0), &["merge"]);

    let resaved = |(path, mut rig): (PathBuf, Rig<Adam>)| {
        rig.checkpoint().unwrap().load(&merged).unwrap();
        rig.checkpoint().unwrap().save(&path).unwrap();
        std::fs::read(path).unwrap()
    };
    assert!(resaved(shard(0..100, 0)) == std::fs::read(whole_path).unwrap());
    assert!(resaved(shard(13..77, 0)) == std::fs::read(shard(13..77, 2).0).unwrap());
}

fn fixture(version: u64, format: StateFormat) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("tests/fixtures/version-{version}-{format}.safetensors"))
}

/// Files of every released version must open in all later ones. To add those of a new version, set
/// `WRITE_FIXTURES`; never rewrite an old one.
#[test]
fn the_files_of_every_version_open_whole() {
    for format in StateFormat::ALL {
        let newest = fixture(checkpoint::VERSION, format);
        if std::env::var_os("WRITE_FIXTURES").is_some() && !newest.exists() {
            Run::started(Place::Cpu, format, 1).rig.checkpoint().unwrap().save(newest).unwrap();
        }
        for (version, place) in
            (1..=checkpoint::VERSION).flat_map(|version| fast_places().map(|place| (version, place)))
        {
            let (mut old, mut now) = (Run::new(place, format, 1), Run::started(Place::Cpu, format, 1));
            old.load(&std::fs::read(fixture(version, format)).unwrap()).unwrap();
            assert_eq!(old.rig.config_mut().rule, now.rig.config_mut().rule);
            assert_eq!(old.rig.state().unwrap().next_step().unwrap(), 5);
            let tolerance = if format == StateFormat::Full { 1e-6 } else { 8e-3 };
            assert_close(&old.steps(5..8).weights(), &now.steps(5..8).weights(), tolerance);
            let [old_average, average] = [&mut old, &mut now]
                .map(|run| block_on(run.rig.average(run.params.id("head").unwrap(), 0..33)).unwrap());
            assert_close(&old_average, &average, tolerance);
            assert_eq!(
                block_on(old.rig.report()).unwrap().loss_scale,
                block_on(now.rig.report()).unwrap().loss_scale
            );
        }
    }
}

/// The m and v that a tensor's codes stand for in a file of version 1, by that version's formula.
fn moments_of_version_1(file: &Opened, tensor: &str) -> Vec<(f64, f64)> {
    // The number whose float bits, as a count of octaves with a linear fraction, are `octaves`.
    let float = |octaves: f64| (1.0 + octaves - octaves.floor()) * octaves.floor().exp2();
    let description: serde_json::Value = serde_json::from_str(&file.description).unwrap();
    let scale = description["optimizers"][0]["tensors"][tensor]["ratio_scale"].as_f64().unwrap();
    let scale_octaves = scale.log2().floor() + scale / scale.log2().floor().exp2() - 1.0;
    let ratios = file.arrays.get(&format!("ratio/{tensor}"));
    let element = |(index, half): (usize, &[u8; 2])| {
        let half = i16::from_le_bytes(*half);
        let (octaves, ratio, largest) = match ratios {
            Some((_, ratios)) => {
                (f64::from(half & 0x7ff) / 16.0 - 100.0, f64::from(ratios[index] as i8), 127.0)
            }
            None => (f64::from(half & 0x3ff) / 8.0 - 100.0, f64::from(half >> 10), 31.0),
        };
        (ratio * float(octaves / 2.0 + scale_octaves) / (1.05 * largest - ratio.abs()), float(octaves))
    };
    file.arrays[&format!("moments/{tensor}")].1.as_chunks().0.iter().enumerate().map(element).collect()
}

#[test]
fn compact_moments_of_version_1_keep_their_values() {
    // Today's codes do not reach the m/√v of these betas, so such a run keeps two bf16 moments.
    let wide_betas = (0.5, 0.9999);
    for (place, format) in fast_places()
        .into_iter()
        .flat_map(|place| [(place, StateFormat::Compact), (place, StateFormat::Minimal)])
    {
        let file = Opened::new(&std::fs::read(fixture(1, format)).unwrap());
        let wide = Opened::new(&file.bytes()).described("[0.5,0.9]", "[0.5,0.9999]");
        // How far m, in roots of v, and v, as a share of itself, may be rounded.
        for (target, betas, file, mean_error, squares_error) in [
            (StateFormat::Full, (0.9, 0.999), &file, 1e-5, 0.0),
            (format, (0.9, 0.999), &file, 0.35, 0.25),
            (format, wide_betas, &wide, 0.02, 0.0),
        ] {
            let mut run = Run::with(place, target, 1, NAdam { betas, ..Default::default() });
            run.load(&file.bytes()).unwrap();
            for (name, len, _) in &TENSORS[..2] {
                let id = run.params.id(name).unwrap();
                let [means, squares] = ["exp_avg", "exp_avg_sq"]
                    .map(|value| block_on(run.rig.values(id, value, 0..*len)).unwrap());
                for (index, (m, v)) in moments_of_version_1(file, name).into_iter().enumerate() {
                    assert_close(&[means[index]], &[m], mean_error * v.sqrt());
                    assert_close(&[squares[index]], &[v], squares_error * v);
                }
            }
        }
    }
}

#[test]
fn a_file_of_version_1_goes_through_a_merge_whole() {
    let folder = tempfile::tempdir().unwrap();
    let (old, merged) = (fixture(1, StateFormat::Compact), folder.path().join("merged"));
    checkpoint::merge(&[&old], &merged).unwrap();
    let loaded = |path| {
        Run::new(Place::Cpu, StateFormat::Full, 1).load(&std::fs::read(path).unwrap()).unwrap().bytes()
    };
    assert!(loaded(merged) == loaded(old));
}
