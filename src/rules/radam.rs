use super::{Declaration, MAX_STATE, Number, Rule, bias_correction, moving_average};

rule_options! {
    /// RAdam: Adam that holds back its adaptive step while v rests on few samples.
    ///
    /// It does much of the work of a warm-up without one.
    ///
    /// ```text
    /// m and v as in Adam
    /// ρ∞ = 2 / (1 − β₂) − 1,  ρ = ρ∞ − 2tβ₂ᵗ / (1 − β₂ᵗ)
    /// r = √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ))
    /// x −= αm / (1 − β₁ᵗ) · r√(1 − β₂ᵗ) / (√v + ε)    if ρ > 5
    /// x −= αm / (1 − β₁ᵗ)                             otherwise
    /// ```
    ///
    /// This is `torch.optim.RAdam`; the paper's threshold is 4.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::RAdam};
    /// let rule = RAdam { lr: 0.01, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Liu, Jiang, He, Chen, Liu, Gao and Han, "On the variance of the adaptive learning rate and
    /// beyond", 2020.
    RAdam as "RAdam" {
        lr = 1e-3, weight_decay = 0.0, decoupled = false;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.999),
        /// ε.
        eps: f64 = 1e-8,
    }
}

impl Rule for RAdam {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/radam.wgsl"))
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .eps(self.eps)
            .number("rho_inf", self.rho_inf())
            // ρ at t = 0, which f32 would lose to cancellation.
            .number_in("rho_start", self.rho_inf() + 2.0 / self.betas.1.ln(), -1e18..=1e18)
            .moments(("exp_avg", self.betas.0), ("exp_avg_sq", self.betas.1))
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        let (step_size, correction) = (lr / bias_correction(self.betas.0, t), bias_correction(self.betas.1, t));
        let rho_inf = self.rho_inf();
        let rho = rho_inf - 2.0 * t * (1.0 - correction) / correction;
        // ρ < t always, so the first test only keeps rounding from deciding step 5.
        if t <= 5.0 || rho <= 5.0 {
            return [step_size, 0.0, 1.0, 0.0];
        }
        let rectifier = (rho - 4.0) / (rho_inf - 4.0) * ((rho - 2.0) / (rho_inf - 2.0)) * (rho_inf / rho);
        [step_size * (rectifier * correction).sqrt(), 1.0, self.eps, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([step_size, adaptive, offset, _], [exp_avg, exp_avg_sq, ..]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_avg_sq = moving_average(*exp_avg_sq, g * g, self.betas.1);
        x - *exp_avg / (exp_avg_sq.sqrt() * adaptive + offset) * step_size
    }
}

impl RAdam {
    fn rho_inf(&self) -> f64 {
        2.0 / (1.0 - self.betas.1) - 1.0
    }
}
