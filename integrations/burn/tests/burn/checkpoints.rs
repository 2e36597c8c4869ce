use burn::module::{Module, ParamGroup};
use fusestep_burn::OptimizerConfig;
use fusestep_burn::fusestep::checkpoint::{Item, Matching};
use fusestep_burn::fusestep::{AdamW, StateFormat};

use crate::support::*;

#[test]
fn a_fresh_model_resumes_with_the_same_bits() {
    let folder = empty_folder("resume");
    let (model_file, state_file) = (folder.join("model.bpk"), folder.join("state.safetensors"));
    for format in [StateFormat::Full, StateFormat::Compact] {
        let config = OptimizerConfig::new(adamw())
            .group(ParamGroup::from_predicate("bias"), AdamW { weight_decay: 0.0, ..adamw() })
            .clip_norm(0.5)
            .state(format);
        let mut model = Net::new(0);
        let mut optimizer = config.init(&GPU, &model).unwrap();
        model.train_on(&mut optimizer, 0..4);
        model.clone().save_file(&model_file).unwrap();
        optimizer.save(&state_file).unwrap();
        model.train_on(&mut optimizer, 4..8);

        // Loading the weights changes the parameters' ids under the new optimizer.
        let fresh = Net::new(9);
        let mut optimizer = config.init(&GPU, &fresh).unwrap();
        let mut resumed = fresh.load_file(&model_file);
        optimizer.load(&state_file).unwrap();
        resumed.train_on(&mut optimizer, 4..8);
        assert_eq!(weights(&resumed), weights(&model));
        assert_eq!(optimizer.report().unwrap().steps_taken, 8);
        std::fs::remove_file(&model_file).unwrap();
    }
}

#[test]
fn another_models_checkpoint_is_refused_by_path() {
    let file = empty_folder("other-model").join("state.safetensors");
    plain_sgd(&Net::new(0)).save(&file).unwrap();
    let error = plain_sgd(&Net::new(0).hidden).load(&file).unwrap_err().to_string();
    assert!(error.contains("`hidden.weight`"), "{error}");
}

#[test]
fn a_layer_goes_on_alone_under_other_paths() {
    let (file, config) = (empty_folder("layer").join("state.safetensors"), OptimizerConfig::new(adamw()));
    let mut model = Net::new(0);
    let mut optimizer = config.init(&GPU, &model).unwrap();
    model.train_on(&mut optimizer, 0..4);
    optimizer.save(&file).unwrap();

    let mut layer = model.hidden.clone();
    let mut alone = config.init(&GPU, &layer).unwrap();
    let unmatched =
        alone.load_matching(&file, &Matching::new().rename(|path| path.replace("hidden.", ""))).unwrap();
    assert_eq!(unmatched.left_over, ["output.bias", "output.weight"].map(|path| Item::Tensor(path.into())));
    assert_eq!((unmatched.missing.len(), alone.next_step().unwrap()), (0, 4));
    let [ours, theirs] = [(); 2].map(|()| gradient_of(&layer.weight, tensor([5, 7], 1)));
    alone.step(RATE, &mut layer, ours).unwrap();
    optimizer.step(RATE, &mut model, theirs).unwrap();
    assert_eq!(weights(&layer), weights(&model.hidden));
}
