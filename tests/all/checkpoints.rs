use std::io::Cursor;
use std::path::Path;

use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{
    Adam, AnyRule, Checkpoint, Config, Dtype, GuardConfig, LossScale, NAdam, Params, Sgd, StateFormat,
    checkpoint, cpu,
};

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
        let mut params = Params::new();
        let ids = TENSORS.map(|(name, len, dtype)| params.add(name, len * scale, dtype));
        let momentum = Sgd { lr: 0.01, momentum: 0.9, ..Default::default() };
        let config = Config::new(AnyRule::from(NAdam::default()))
            .group(momentum.into(), [ids[3]])
            .state(format)
            .average(0.9);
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
        let files: [(Vec<u8>, &[&str]); 11] = [
            (good[..good.len() - 1].to_vec(), &["truncated"]),
            (good[..100].to_vec(), &["truncated"]),
            (Vec::new(), &["truncated"]),
            (b"some other kind of file".to_vec(), &["not a safetensors file"]),
            (edited(&good, r#"version\":2"#, r#"version\":3"#), &["version 3", "newer"]),
            (edited(&good, r#"\"head\""#, r#"\"tail\""#), &["`head`", "`tail`"]),
            (edited(&good, "average/head", "average/hexd"), &["average/head"]),
            (edited(&good, "NAdam", "RAdam"), &["RAdam", "NAdam"]),
            (edited(&good, r#"\"lr\":0.02"#, r#"\"lr\":-0.2"#), &["`lr`"]),
            (edited(&good, r#"momentum\":0.9"#, r#"momentum\":0.0"#), &["`momentum`"]),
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
    let good = Run::started(Place::Cpu, StateFormat::Compact, 1).bytes();
    let (header, mut random) = (8 + good[0] as usize + 256 * good[1] as usize, fastrand::Rng::with_seed(0));
    let mut run = Run::new(Place::Cpu, StateFormat::Full, 1);
    let mut refused = 0;
    for _ in 0..3000 {
        let mut file = good.clone();
        file[random.usize(..header)] = *random.choice(b"0123456789-e.,:\"[]{}x\xff").unwrap();
        refused += usize::from(run.load(&file).is_err());
    }
    assert!(refused > 2000);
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
    assert_refused(Checkpoint::new(with_weights).and(new_lion.state()).read(&mut file), &["param/a"]);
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

    let resaved = |(path, mut rig): (std::path::PathBuf, Rig<Adam>)| {
        rig.checkpoint().unwrap().load(&merged).unwrap();
        rig.checkpoint().unwrap().save(&path).unwrap();
        std::fs::read(path).unwrap()
    };
    assert!(resaved(shard(0..100, 0)) == std::fs::read(whole_path).unwrap());
    assert!(resaved(shard(13..77, 0)) == std::fs::read(shard(13..77, 2).0).unwrap());
}

/// Files of every released version must open in all later ones. To add those of a new version, set
/// `WRITE_FIXTURES`; never rewrite an old one.
#[test]
fn the_files_of_version_1_open_whole() {
    for format in StateFormat::ALL {
        let path = |version| {
            Path::new(env!("CARGO_MANIFEST_DIR"))
                .join(format!("tests/fixtures/version-{version}-{format}.safetensors"))
        };
        if std::env::var_os("WRITE_FIXTURES").is_some() && !path(checkpoint::VERSION).exists() {
            Run::started(Place::Cpu, format, 1)
                .rig
                .checkpoint()
                .unwrap()
                .save(path(checkpoint::VERSION))
                .unwrap();
        }
        for place in fast_places() {
            let (mut old, mut now) = (Run::new(place, format, 1), Run::started(Place::Cpu, format, 1));
            old.load(&std::fs::read(path(1)).unwrap()).unwrap();
            assert_eq!(old.rig.config_mut().rule, now.rig.config_mut().rule);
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
