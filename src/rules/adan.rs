use super::{Declaration, Kind, MAX_STATE, Number, Rule, bias_correction, moving_average};

rule_options! {
    /// Adan: adaptive Nesterov momentum, which looks ahead by the change in the gradient.
    ///
    /// It bears larger learning rates than Adam, for twice the state.
    ///
    /// ```text
    /// d = g − the previous g, and 0 at t = 1
    /// m = β₁m + (1 − β₁)g
    /// v = β₂v + (1 − β₂)d
    /// n = β₃n + (1 − β₃)(g + β₂d)²
    /// x −= α·(m / (1 − β₁ᵗ) + β₂v / (1 − β₂ᵗ)) / (√(n / (1 − β₃ᵗ)) + ε)
    /// x /= 1 + αλ
    /// ```
    ///
    /// This is `timm.optim.Adan`. The paper writes each β as 1 − β. PyTorch lacks it.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Adan};
    /// let rule = Adan { lr: 5e-3, weight_decay: 0.02, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Xie, Zhou, Li, Lin and Yan, "Adan: Adaptive Nesterov momentum algorithm for faster optimizing
    /// deep models", 2022.
    Adan as "Adan" {
        lr = 1e-3, weight_decay = 0.0, decoupled = true;
        /// β₁, β₂ and β₃.
        betas: (f64, f64, f64) = (0.98, 0.92, 0.99),
        /// ε.
        eps: f64 = 1e-8,
        /// Whether decoupled decay comes before the step, as in AdamW, instead of dividing after it.
        no_prox: bool = false,
    }
}

impl Rule for Adan {
    fn declare(&self) -> Declaration {
        let proximal_decay = self.proximal_decay();
        self.shared_options(include_str!("../../shaders/rules/adan.wgsl"))
            .weight_decay(self.weight_decay - proximal_decay, self.decoupled_weight_decay)
            .number("proximal_decay", proximal_decay)
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .decay("beta3", self.betas.2)
            .eps(self.eps)
            .state("exp_avg", Kind::Plain)
            .state("exp_avg_diff", Kind::Plain)
            .state("exp_avg_sq", Kind::Squares)
            .state("prev", Kind::Plain)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        let mean_step = lr / bias_correction(self.betas.0, t);
        let change_share = self.betas.1 * bias_correction(self.betas.0, t) / bias_correction(self.betas.1, t);
        let unbias = 1.0 / bias_correction(self.betas.2, t).sqrt();
        let shrink = lr * self.proximal_decay() / (1.0 + lr * self.proximal_decay());
        // A negative share marks the first step, which has no change of gradient.
        [mean_step, if t == 1.0 { -1.0 } else { change_share }, unbias, shrink]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([mean_step, change_share, unbias, shrink], [exp_avg, exp_avg_diff, exp_avg_sq, prev]) = (k, state);
        let change = if change_share < 0.0 { g.constant(0.0) } else { g - *prev };
        let ahead = g + change * self.betas.1;
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_avg_diff = moving_average(*exp_avg_diff, change, self.betas.1);
        *exp_avg_sq = moving_average(*exp_avg_sq, ahead * ahead, self.betas.2);
        *prev = g;
        let moved = x - (*exp_avg + *exp_avg_diff * change_share) / (exp_avg_sq.sqrt() * unbias + self.eps) * mean_step;
        moved - moved * shrink
    }
}

impl Adan {
    fn proximal_decay(&self) -> f64 {
        if self.decoupled_weight_decay && !self.no_prox { self.weight_decay } else { 0.0 }
    }
}
