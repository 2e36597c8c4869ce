use super::{Declaration, Kind, MAX_STATE, Number, Rule, bias_correction, moving_average};

rule_options! {
    /// AdEMAMix: Adam with a second, very slow average of the gradient.
    ///
    /// Gradients from thousands of steps ago still count, which pays in long runs.
    ///
    /// ```text
    /// m and v as in Adam
    /// n = β₃n + (1 − β₃)g
    /// x −= α·(m / (1 − β₁ᵗ) + a·n) / (√(v / (1 − β₂ᵗ)) + ε)
    /// ```
    ///
    /// This is `optax.contrib.ademamix`. PyTorch lacks it. The paper warms up a and β₃; to do so, set
    /// them before each step.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::AdEMAMix};
    /// let rule = AdEMAMix { alpha: 8.0, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Pagliardini, Ablin and Grangier, "The AdEMAMix optimizer: better, faster, older", 2024.
    AdEMAMix as "AdEMAMix" {
        lr = 1e-3, weight_decay = 0.0, decoupled = true;
        /// β₁, β₂ and β₃.
        betas: (f64, f64, f64) = (0.9, 0.999, 0.9999),
        /// The weight a of the slow average.
        alpha: f64 = 5.0,
        /// ε.
        eps: f64 = 1e-8,
    }
}

impl Rule for AdEMAMix {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/ademamix.wgsl"))
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .decay("beta3", self.betas.2)
            .number("alpha", self.alpha)
            .eps(self.eps)
            .moments(("exp_avg", self.betas.0), ("exp_avg_sq", self.betas.1))
            // Its increments are far below what bf16 resolves.
            .state("exp_avg_slow", Kind::Exact)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        let unbias = 1.0 / bias_correction(self.betas.1, t).sqrt();
        [lr / bias_correction(self.betas.0, t), lr * self.alpha, unbias, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([fast_step, slow_step, unbias, _], [exp_avg, exp_avg_sq, exp_avg_slow, _]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_avg_sq = moving_average(*exp_avg_sq, g * g, self.betas.1);
        *exp_avg_slow = moving_average(*exp_avg_slow, g, self.betas.2);
        x - (*exp_avg * fast_step + *exp_avg_slow * slow_step) / (exp_avg_sq.sqrt() * unbias + self.eps)
    }
}
