use super::{Declaration, MAX_STATE, Number, Rule, bias_correction, moving_average};

rule_options! {
    /// NAdam: Adam with Nesterov's look-ahead and a momentum that warms up.
    ///
    /// It answers a turn of the gradient a step sooner than Adam.
    ///
    /// ```text
    /// μₜ = β₁(1 − 0.96^(tψ) / 2),  Πₜ = μ₁μ₂…μₜ
    /// m and v as in Adam
    /// x −= α·((1 − μₜ)g / (1 − Πₜ) + μₜ₊₁m / (1 − Πₜ₊₁)) / (√(v / (1 − β₂ᵗ)) + ε)
    /// ```
    ///
    /// This is `torch.optim.NAdam`. Its schedule for μ is from the author's earlier report; the paper's
    /// experiments hold μ constant.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::NAdam};
    /// let rule = NAdam { lr: 0.01, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Dozat, "Incorporating Nesterov momentum into Adam", 2016.
    NAdam as "NAdam" {
        lr = 2e-3, weight_decay = 0.0, decoupled = false;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.999),
        /// ε.
        eps: f64 = 1e-8,
        /// ψ.
        momentum_decay: f64 = 4e-3,
    }
}

impl Rule for NAdam {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/nadam.wgsl"))
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .eps(self.eps)
            .number("momentum_decay", self.momentum_decay)
            .moments(("exp_avg", self.betas.0), ("exp_avg_sq", self.betas.1))
            .scalar("mu_product")
    }

    fn prepare(&self, lr: f64, t: f64, saved: &mut [f64; 4]) -> [f64; 4] {
        let mu = |t: f64| self.betas.0 * (1.0 - 0.5 * 0.96f64.powf(t * self.momentum_decay));
        let mu_product = mu(t) * if t == 1.0 { 1.0 } else { saved[0] };
        saved[0] = mu_product;
        let gradient_step = lr * (1.0 - mu(t)) / (1.0 - mu_product);
        let mean_step = lr * mu(t + 1.0) / (1.0 - mu_product * mu(t + 1.0));
        [gradient_step, mean_step, 1.0 / bias_correction(self.betas.1, t).sqrt(), 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([gradient_step, mean_step, unbias, _], [exp_avg, exp_avg_sq, ..]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_avg_sq = moving_average(*exp_avg_sq, g * g, self.betas.1);
        x - (g * gradient_step + *exp_avg * mean_step) / (exp_avg_sq.sqrt() * unbias + self.eps)
    }
}
