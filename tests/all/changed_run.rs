//! Resuming a run that has changed since it was saved.

use std::io::Cursor;

use fusestep::checkpoint::{Item, Matching, Unmatched};
use fusestep::conformance::{Packing, Place, Rig};
use fusestep::{
    Adam, AdamW, AnyRule, Checkpoint, Config, Dtype, GuardConfig, Lion, LossScale, NAdam, ParamId, Params,
    StateFormat, cpu,
};

use crate::checkpoint_files::Opened;
use crate::common::*;

/// x after 5 steps with g = 1 and one with g = 0.
const RESUMED: f64 = 0.413813;

const MODEL: [(&str, u64); 2] = [("body.w", 5), ("head", 3)];

struct Run {
    rig: Rig<AnyRule>,
    params: Params,
    lens: Vec<u64>,
}

/// A run that is yet to be made: at first `MODEL` in f32 under Adam, with weights of 1.
#[derive(Clone, Copy)]
struct Recipe {
    tensors: [(&'static str, u64); 2],
    dtype: Dtype,
    config: fn([ParamId; 2]) -> Config<AnyRule>,
    loss_scale: Option<LossScale>,
}

const PLAIN: Recipe = Recipe { tensors: MODEL, dtype: Dtype::F32, config: |_| of(adam()), loss_scale: None };
const AVERAGED: Recipe = Recipe { config: |_| of(adam()).average(0.5), ..PLAIN };

fn of(rule: impl Into<AnyRule>) -> Config<AnyRule> {
    Config::new(rule.into())
}

impl Recipe {
    fn make(self, place: Place<'_>) -> Run {
        let mut params = Params::new();
        let ids = self.tensors.map(|(name, len)| params.add(name, len, self.dtype));
        let guard = self.loss_scale.map(|loss_scale| GuardConfig { loss_scale, ..Default::default() });
        let mut rig =
            block_on(Rig::new(place, (self.config)(ids), &params, guard, Packing::Packed { gap: 4 }))
                .unwrap();
        ids.iter().for_each(|id| block_on(rig.set_weights(*id, &[1.0])).unwrap());
        Run { rig, params, lens: self.tensors.map(|(_, len)| len).into() }
    }

    /// The file of 5 steps with g = 1.
    fn saved(self, place: Place<'_>) -> Vec<u8> {
        self.make(place).steps(5, 1.0).bytes()
    }
}

impl Run {
    fn steps(&mut self, count: usize, gradient: f32) -> &mut Self {
        self.params.ids().for_each(|id| block_on(self.rig.set_gradient(id, &[gradient])).unwrap());
        (0..count).for_each(|_| _ = self.rig.step().unwrap());
        self
    }

    fn bytes(&mut self) -> Vec<u8> {
        let mut file = Cursor::new(Vec::new());
        self.rig.checkpoint().unwrap().write(&mut file).unwrap();
        file.into_inner()
    }

    /// Loads what matches, after seeing that a plain load refuses the file and names the way out.
    #[track_caller]
    fn resume(&mut self, file: &[u8], matching: Matching<'_>) -> Unmatched {
        let before = self.bytes();
        assert_refused(self.rig.checkpoint().unwrap().read(Cursor::new(file)), &["load_matching"]);
        assert!(self.bytes() == before);
        self.take(file, matching).unwrap()
    }

    fn take(&mut self, file: &[u8], matching: Matching<'_>) -> fusestep::Result<Unmatched> {
        self.rig.checkpoint().unwrap().read_matching(Cursor::new(file), &matching)
    }

    fn x(&mut self, tensor: usize) -> Vec<f64> {
        block_on(self.rig.weights(self.params.ids().nth(tensor).unwrap(), 0..self.lens[tensor])).unwrap()
    }

    #[track_caller]
    fn assert_goes_on(&mut self, body: f64, head: f64) {
        assert_eq!(self.rig.state().unwrap().next_step().unwrap(), 5);
        assert_close(&self.steps(1, 0.0).x(0), &[body; 5], 2e-6);
        assert_close(&self.x(1)[..3], &[head; 3], 2e-6);
    }
}

#[track_caller]
fn assert_unmatched(unmatched: Unmatched, missing: &[Item], left_over: &[Item]) {
    assert_eq!((&unmatched.missing[..], &unmatched.left_over[..]), (missing, left_over));
}

fn each(item: fn(String) -> Item) -> [Item; 2] {
    MODEL.map(|(name, _)| item(name.into()))
}

fn head() -> [Item; 1] {
    [Item::Tensor("head".into())]
}

#[test]
fn with_a_new_head() {
    for place in fast_places() {
        let file = PLAIN.saved(place);
        let mut run = Recipe { tensors: [MODEL[0], ("classifier", 3)], ..PLAIN }.make(place);
        assert_unmatched(run.resume(&file, Matching::new()), &[Item::Tensor("classifier".into())], &head());
        run.assert_goes_on(RESUMED, 1.0);

        let mut run = Recipe { tensors: [MODEL[0], ("head", 4)], ..PLAIN }.make(place);
        assert_unmatched(run.resume(&file, Matching::new()), &head(), &head());
        run.assert_goes_on(RESUMED, 1.0);

        let mut run = PLAIN.make(place);
        let headless = Matching::new().rename(|name| (name != "head").then(|| name.to_owned()));
        assert_unmatched(run.take(&file, headless).unwrap(), &head(), &head());
        run.assert_goes_on(RESUMED, 1.0);
    }
}

#[test]
fn with_a_renamed_prefix() {
    for place in fast_places() {
        let (file, mut run) = (
            PLAIN.saved(place),
            Recipe { tensors: [("net.body.w", 5), ("net.head", 3)], ..PLAIN }.make(place),
        );
        assert_refused(run.take(&file, Matching::new()), &["none of its tensors", "`net.head`", "rename"]);
        assert_unmatched(run.resume(&file, Matching::new().rename(|name| format!("net.{name}"))), &[], &[]);
        run.assert_goes_on(RESUMED, RESUMED);
    }
    let twins = Recipe { tensors: [("a", 3), ("b", 3)], ..PLAIN };
    let both = Matching::new().rename(|_| "a".to_owned());
    assert_refused(twins.make(Place::Cpu).take(&twins.saved(Place::Cpu), both), &["`a`", "`b`", "both"]);
}

#[test]
fn with_other_groups_and_either_settings() {
    let grouped =
        Recipe { config: |ids| of(adam()).group(Adam { lr: 0.0, ..adam() }.into(), [ids[1]]), ..PLAIN };
    for place in fast_places() {
        let (file, mut run) = (PLAIN.saved(place), grouped.make(place));
        assert_unmatched(run.resume(&file, Matching::new()), &[], &[]);
        run.assert_goes_on(RESUMED, RESUMED);

        let mut run = grouped.make(place);
        assert_unmatched(run.resume(&file, Matching::new().keep_settings()), &[], &[]);
        run.assert_goes_on(RESUMED, 0.5);

        // One group cannot take the options of two, and keeps its own.
        let mut run = PLAIN.make(place);
        let unmatched = run.resume(&grouped.saved(place), Matching::new());
        assert_unmatched(unmatched, &[Item::Settings { optimizer: 0, group: 0 }], &[]);
        run.assert_goes_on(RESUMED, RESUMED + 0.5);
    }
}

#[test]
fn with_weights_of_another_type() {
    let types = [Dtype::F32, Dtype::Bf16, Dtype::F16];
    for (place, from) in fast_places().into_iter().flat_map(|place| types.map(|from| (place, from))) {
        let file = Recipe { dtype: from, ..PLAIN }.saved(place);
        for dtype in types.into_iter().filter(|dtype| *dtype != from) {
            let mut run = Recipe { dtype, ..PLAIN }.make(place);
            assert_unmatched(run.resume(&file, Matching::new()), &[], &[]);
            run.assert_goes_on(RESUMED, RESUMED);
            block_on(run.rig.check_gaps()).unwrap();
        }
    }
}

#[test]
fn a_weight_that_the_new_type_cannot_hold_is_refused_and_an_infinite_one_kept() {
    for place in fast_places() {
        let (mut first, mut run) = (PLAIN.make(place), Recipe { dtype: Dtype::F16, ..PLAIN }.make(place));
        let [from, to] = [&first, &run].map(|run| run.params.id("head").unwrap());
        block_on(first.rig.set_weights(from, &[1e5])).unwrap();
        assert_refused(run.take(&first.steps(1, 1.0).bytes(), Matching::new()), &["`head`", "f16"]);
        assert_eq!(run.x(0), [1.0; 5]);
        block_on(first.rig.set_weights(from, &[f32::NEG_INFINITY, 2.0])).unwrap();
        assert_unmatched(run.resume(&first.bytes(), Matching::new()), &[], &[]);
        assert_eq!(block_on(run.rig.stored_weights(to, 0..2)).unwrap(), [f32::NEG_INFINITY, 2.0]);
    }
}

#[test]
fn with_the_average_newly_on_or_off() {
    for place in fast_places() {
        let mut run = PLAIN.make(place);
        assert_unmatched(run.resume(&AVERAGED.saved(place), Matching::new()), &[], &each(Item::Average));
        run.assert_goes_on(RESUMED, RESUMED);

        let mut run = AVERAGED.make(place);
        let id = run.steps(1, 1.0).params.id("head").unwrap();
        assert_unmatched(run.resume(&PLAIN.saved(place), Matching::new()), &each(Item::Average), &[]);
        assert_refused(run.rig.state().unwrap().average(id, ..), &["not started"]);
        run.assert_goes_on(RESUMED, RESUMED);
        assert_close(&run.rig.state().unwrap().average(id, ..).unwrap(), &[RESUMED; 3], 2e-6);
    }
}

#[test]
fn with_another_rule() {
    let value = |value: &str| MODEL.map(|(name, _)| Item::State { tensor: name.into(), value: value.into() });
    let keeping = || Matching::new().keep_settings();
    for place in fast_places() {
        let file = PLAIN.saved(place);
        let mut run =
            Recipe { config: |_| of(AdamW { lr: 0.1, weight_decay: 0.0, ..Default::default() }), ..PLAIN }
                .make(place);
        assert_unmatched(
            run.resume(&file, Matching::new()),
            &[Item::Settings { optimizer: 0, group: 0 }],
            &[],
        );
        run.assert_goes_on(RESUMED, RESUMED);

        let mut run = Recipe { config: |_| of(Adam { amsgrad: true, ..adam() }), ..PLAIN }.make(place);
        assert_unmatched(run.resume(&file, keeping()), &value("max_exp_avg_sq"), &[]);
        run.assert_goes_on(RESUMED, RESUMED);

        let mut run = Recipe { config: |_| of(Lion { lr: 0.1, ..Default::default() }), ..PLAIN }.make(place);
        assert_unmatched(run.resume(&file, keeping()), &[], &value("exp_avg_sq"));
        run.assert_goes_on(0.4, 0.4);

        // Without its `mu_product` NAdam cannot go on, so it starts afresh from the saved weights.
        let mut run = Recipe { config: |_| of(NAdam::default()), ..PLAIN }.make(place);
        let unmatched = run.steps(1, 1.0).resume(&file, keeping());
        assert_eq!((unmatched.missing.len(), unmatched.left_over.len()), (6, 4));
        run.assert_goes_on(0.5, 0.5);
    }
}

#[test]
fn with_compact_state_and_weights_of_another_type() {
    let compact = Recipe { config: |_| of(adam()).state(StateFormat::Compact), ..PLAIN };
    let half = Recipe { dtype: Dtype::Bf16, ..compact };
    for place in fast_places() {
        for (from, to) in [(compact, half), (half, compact), (half, PLAIN), (PLAIN, half)] {
            let (mut first, mut run) = (from.make(place), to.make(place));
            assert_unmatched(run.resume(&first.steps(5, 1.0).bytes(), Matching::new()), &[], &[]);
            assert_close(&run.x(0), &first.x(0), 2e-4);
            assert_close(&run.steps(1, 0.0).x(0), &first.steps(1, 0.0).x(0), 0.02);
        }
    }
}

#[test]
fn a_saved_loss_scale_is_taken_only_where_it_goes_with_the_settings() {
    let dynamic = |initial| Some(LossScale::Dynamic { initial, growth: 2.0, backoff: 0.5, interval: 100 });
    for place in fast_places() {
        let file = Recipe { loss_scale: dynamic(64.0), ..PLAIN }.make(place).steps(1, f32::NAN).bytes();
        let fixed = Recipe { loss_scale: Some(LossScale::Fixed(2.0)), ..PLAIN }.saved(place);
        let keeping = || Matching::new().keep_settings();
        for (file, loss_scale, matching, expected) in [
            (&file, Some(LossScale::Fixed(4.0)), Matching::new(), 32.0),
            (&file, Some(LossScale::Fixed(4.0)), keeping(), 4.0),
            (&file, Some(LossScale::None), keeping(), 1.0),
            (&file, dynamic(8.0), keeping(), 32.0),
            (&file, None, Matching::new(), 1.0),
            (&fixed, dynamic(8.0), keeping(), 8.0),
        ] {
            let mut run = Recipe { loss_scale, ..PLAIN }.make(place);
            assert!(run.take(file, matching).unwrap().missing.is_empty());
            assert_eq!(block_on(run.rig.report()).unwrap().loss_scale, expected);
            let id = run.params.id("head").unwrap();
            let mean = |run: &mut Run| block_on(run.rig.values(id, "exp_avg", 0..1)).unwrap()[0];
            let before = mean(&mut run);
            assert_close(&[mean(run.steps(1, expected as f32))], &[0.9 * before + 0.1], 1e-6);
        }
    }
}

#[test]
fn a_files_weights_and_guard_are_left_out_only_if_asked() {
    let guarded = Recipe { loss_scale: Some(LossScale::Fixed(1.0)), ..PLAIN };
    for place in fast_places() {
        assert_unmatched(
            PLAIN.make(place).resume(&guarded.saved(place), Matching::new()),
            &[],
            &[Item::Guard],
        );
        assert_unmatched(
            guarded.make(place).resume(&PLAIN.saved(place), Matching::new()),
            &[Item::Guard],
            &[],
        );

        let (params, mut file) = (PLAIN.make(place).params, Cursor::new(PLAIN.saved(place)));
        let mut on_cpu = cpu::Optimizer::new(adam(), &params).unwrap();
        let mut on_gpu = fusestep::Optimizer::new(gpu().device(), adam(), &params).unwrap();
        for state in [on_cpu.state(), on_gpu.state(gpu().queue())] {
            let mut checkpoint = Checkpoint::new(state);
            assert_refused(checkpoint.read(&mut file), &["the weights of `body.w`", "load_matching"]);
            assert_unmatched(
                checkpoint.read_matching(&mut file, &Matching::new()).unwrap(),
                &[],
                &each(Item::Weights),
            );
        }
        assert_eq!(on_gpu.state(gpu().queue()).next_step().unwrap(), 5);
    }
}

#[test]
fn a_thawed_tensor_takes_the_weights_that_were_saved_without_state() {
    for place in fast_places() {
        let mut file = Opened::new(&PLAIN.saved(place));
        file.arrays.insert("param/frozen".into(), (safetensors::Dtype::BF16, Dtype::Bf16.encode(&[3.0; 3])));
        let mut run = Recipe { tensors: [MODEL[0], ("frozen", 3)], ..PLAIN }.make(place);
        let fresh = ["exp_avg", "exp_avg_sq"]
            .map(|value| Item::State { tensor: "frozen".into(), value: value.into() });
        assert_unmatched(run.resume(&file.sealed(), Matching::new()), &fresh, &head());
        run.assert_goes_on(RESUMED, 3.0);
    }
}

#[test]
fn one_optimizers_tensors_go_on_under_two() {
    let mut optimizers = MODEL.map(|(name, len)| {
        let mut params = Params::new();
        (
            params.add(name, len, Dtype::F32),
            cpu::Optimizer::new(Adam::default(), &params).unwrap(),
            vec![0.0f32; len as usize],
        )
    });
    let [body, head] = optimizers
        .each_mut()
        .map(|(id, adam, x)| adam.state_with_weights([(*id, x.as_mut_slice().into())]).unwrap());
    let unmatched =
        Checkpoint::new(head).and(body).read_matching(Cursor::new(PLAIN.saved(Place::Cpu)), &Matching::new());
    assert_unmatched(unmatched.unwrap(), &[], &[]);
    for (_, mut adam, mut x) in optimizers {
        let zeros = vec![0.0f32; x.len()];
        adam.step_vector(&mut x, &zeros).unwrap();
        assert_close(&x[..3], &[RESUMED; 3], 2e-6);
    }
}
