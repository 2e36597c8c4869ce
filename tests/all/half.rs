//! 16-bit weights and gradients.

use fusestep::{Adam, Config, Dtype, Sgd, StateFormat, bf16, f16};

use crate::common::*;

fn sgd(lr: f64) -> Sgd {
    Sgd { lr, ..Default::default() }
}

#[test]
fn small_updates_are_not_lost() {
    for format in StateFormat::ALL {
        for place in fast_places() {
            let mut one = One::with(place, Config::new(sgd(1e-3)).state(format), 1001, Dtype::Bf16, None);
            assert_close(&one.steps(100, &[1.0]).stored(), &[0.9; 1001], 0.02);
            assert_close(&[mean(&one.x())], &[0.9], 2e-4);
        }
    }
}

#[test]
fn bf16_follows_the_f32_run_bit_for_bit() {
    let rounded = |seed| Dtype::Bf16.decode(&Dtype::Bf16.encode(&noise(seed, 333)));
    for place in fast_places() {
        let [mut narrow, mut full] =
            [Dtype::Bf16, Dtype::F32].map(|dtype| One::with(place, Adam::default(), 333, dtype, None));
        for one in [&mut narrow, &mut full] {
            (1..20).fold(one.set(&rounded(0)), |one, seed| one.step(&rounded(seed)));
        }
        assert_eq!(narrow.x(), full.x());
        let nearest = |(stored, x): (f64, f64)| (stored - x).abs() <= (bf16::from_f64(x).to_f64() - x).abs();
        assert!(narrow.stored().into_iter().zip(full.x()).all(nearest));
    }
}

#[test]
fn f16_adam_neither_divides_by_zero_nor_underflows() {
    for place in fast_places() {
        let mut one = One::with(place, Adam::default(), 2, Dtype::F16, None);
        assert_close(&one.step(&[0.0, 1e-3]).x(), &[1.0, 0.999], 1e-6);
    }
}

#[test]
fn every_finite_f16_is_read_and_written_exactly() {
    let all: Vec<_> =
        (0..=u16::MAX).map(|bits| f16::from_bits(bits).to_f32()).filter(|value| value.is_finite()).collect();
    let expected: Vec<_> = all.iter().map(|value| -f64::from(*value)).collect();
    for place in fast_places() {
        let mut one = One::with(place, sgd(1.0), all.len() as u64, Dtype::F16, None);
        assert_eq!(one.set(&[0.0]).step(&all).stored(), expected);
        assert!(one.step(&all.iter().map(|g| -g).collect::<Vec<_>>()).x().iter().all(|x| *x == 0.0));
    }
}

#[test]
fn f16_weights_gather_updates_from_zero() {
    for place in fast_places() {
        let mut one = One::with(place, sgd(1e-8), 1, Dtype::F16, None);
        assert_close(&one.set(&[0.0]).steps(100, &[1.0]).stored(), &[-1e-6], 4e-8);
    }
}

#[test]
fn the_caller_may_overwrite_weights() {
    for (dtype, largest, half_ulp) in
        [(Dtype::Bf16, bf16::MAX.to_f32(), 2f64.powi(-8)), (Dtype::F16, f16::MAX.to_f32(), 2f64.powi(-11))]
    {
        for (format, place) in
            StateFormat::ALL.into_iter().flat_map(|format| fast_places().map(|place| (format, place)))
        {
            let mut one = One::with(place, Config::new(sgd(0.1)).state(format), 64, dtype, None);
            assert_close(&one.step(&noise(1, 64)).set(&[5.0]).step(&[1.0]).x(), &[4.9; 64], 10.0 * half_ulp);

            for value in [0.0, -0.0, largest, -largest] {
                let mut one = One::with(place, Config::new(adam()).state(format), 64, dtype, None);
                one.step(&noise(1, 64)).step(&noise(2, 64)).rig.config_mut().lr_factor = 0.0;
                let value64 = f64::from(value);
                assert_close(
                    &one.set(&[value]).step(&[0.0]).x(),
                    &[value64; 64],
                    (value64.abs() * half_ulp).max(3e-8),
                );
                assert_eq!((one.stored(), one.report().non_finite), (vec![value64; 64], 0));
            }
        }
    }
}

#[test]
fn a_weight_that_would_overflow_its_type_stays_finite() {
    for place in fast_places() {
        let mut one = One::with(place, sgd(1.0), 1, Dtype::F16, None);
        assert_eq!(
            (one.set(&[60_000.0]).step(&[-10_000.0]).stored(), one.report().non_finite),
            (vec![60_000.0], 1)
        );
    }
}
