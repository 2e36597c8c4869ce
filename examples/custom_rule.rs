//! Adds AdaBelief (Zhuang and others, 2020): Adam that divides by the gradient's surprise, not its size.

use fusestep::rules::{Declaration, Kind, MAX_STATE, Number, bias_correction, moving_average};
use fusestep::{Gpu, Rule, conformance};

const WGSL: &str = "
fn prepare(h: Hyper, lr: f32, t: f32, saved: ptr<function, vec4f>) -> vec4f {
    return vec4f(lr / bias_correction(h.beta1, t), inverseSqrt(bias_correction(h.beta2, t)), 0.0, 0.0);
}

fn update(h: Hyper, k: vec4f, x: f32, g: f32, s: ptr<function, State>) -> f32 {
    s.mean = moving_average(s.mean, g, h.beta1);
    s.surprise = moving_average(s.surprise, (g - s.mean) * (g - s.mean), h.beta2) + h.eps;
    return x - s.mean / (sqrt(s.surprise) * k.y + h.eps) * k.x;
}";

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct AdaBelief {
    pub lr: f64,
    pub betas: (f64, f64),
    pub eps: f64,
}

impl Rule for AdaBelief {
    fn declare(&self) -> Declaration {
        Declaration::new("AdaBelief", WGSL, self.lr)
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .eps(self.eps)
            .state("mean", Kind::Plain)
            .state("surprise", Kind::Squares)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        [lr / bias_correction(self.betas.0, t), 1.0 / bias_correction(self.betas.1, t).sqrt(), 0.0, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, [mean, surprise, ..]: &mut [N; MAX_STATE]) -> N {
        *mean = moving_average(*mean, g, self.betas.0);
        *surprise = moving_average(*surprise, (g - *mean) * (g - *mean), self.betas.1) + self.eps;
        x - *mean / (surprise.sqrt() * k[1] + self.eps) * k[0]
    }
}

fn main() -> fusestep::Result<()> {
    conformance::check_rule(&Gpu::new()?, AdaBelief { lr: 1e-3, betas: (0.9, 0.999), eps: 1e-16 })?;
    println!("AdaBelief's WGSL and Rust agree, in every format.");
    Ok(())
}
