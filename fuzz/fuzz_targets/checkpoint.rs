//! Loads any bytes into the optimizer that `tests/fixtures/` was saved from, and steps if that works.
//! Files of version 1 have no checksums, so their mutants reach furthest.
#![no_main]

mod budget;

use std::io::Cursor;

use fusestep::checkpoint::Matching;
use fusestep::{AnyRule, Checkpoint, Config, Dtype, GuardConfig, NAdam, Params, Sgd, StateFormat, bf16, cpu};

fn load(file: &[u8]) {
    let mut params = Params::new();
    let w = params.add("layer/w", 301, Dtype::Bf16);
    params.add("layer/b", 7, Dtype::F32);
    params.add("empty", 0, Dtype::F32);
    let head = params.add("head", 33, Dtype::F16);
    let momentum = Sgd { momentum: 0.9, ..Default::default() };
    let config = Config::new(AnyRule::from(NAdam::default())).group(momentum.into(), [head]).average(0.9);
    let mut optimizer = cpu::Optimizer::new(config.state(StateFormat::ALL[file.len() % 3]), &params).unwrap();
    let mut guard = cpu::Guard::new(GuardConfig::default()).unwrap();
    let mut weights = [bf16::ZERO; 301];
    budget::within_budget(file.len(), || {
        let state = optimizer.state_with_weights([(w, weights.as_mut_slice().into())]).unwrap();
        let mut checkpoint = Checkpoint::new(state).guard(guard.state());
        let loaded = checkpoint.read(Cursor::new(file)).is_ok()
            || checkpoint.read_matching(Cursor::new(file), &Matching::new()).is_ok();
        drop(checkpoint);
        if loaded {
            let tensors = [(w, weights.as_mut_slice().into(), [bf16::ONE; 301].as_slice().into())];
            guard.step([optimizer.on(tensors).unwrap()]).unwrap();
        }
    });
}

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    load(file);
    budget::with_header_length(file).inspect(|file| load(file));
});
