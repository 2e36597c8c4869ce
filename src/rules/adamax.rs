use super::{Declaration, Kind, MAX_STATE, Number, Rule, bias_correction, moving_average};

rule_options! {
    /// Adamax: Adam that divides by a decaying maximum of the gradient's size.
    ///
    /// One huge gradient cannot make a huge step, which suits sparse gradients such as embeddings'.
    ///
    /// ```text
    /// m = β₁m + (1 − β₁)g
    /// u = max(β₂u, |g| + ε)
    /// x −= α / (1 − β₁ᵗ) · m / u
    /// ```
    ///
    /// This is `torch.optim.Adamax`; the paper has no ε.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Adamax};
    /// let rule = Adamax { lr: 0.01, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Kingma and Ba, "Adam: A method for stochastic optimization", 2015, section 7.
    Adamax as "Adamax" {
        lr = 2e-3, weight_decay = 0.0, decoupled = false;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.999),
        /// ε.
        eps: f64 = 1e-8,
    }
}

impl Rule for Adamax {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/adamax.wgsl"))
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .eps(self.eps)
            .state("exp_avg", Kind::Plain)
            .state("exp_inf", Kind::Plain)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        [lr / bias_correction(self.betas.0, t), 0.0, 0.0, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([step_size, ..], [exp_avg, exp_inf, ..]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_inf = (*exp_inf - *exp_inf * (1.0 - self.betas.1)).max(g.abs() + self.eps);
        x - *exp_avg / *exp_inf * step_size
    }
}
