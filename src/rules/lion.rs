use super::{Declaration, Kind, MAX_STATE, Number, Rule, moving_average};

rule_options! {
    /// Lion: steps of a fixed size, along the sign of a blend of momentum and gradient.
    ///
    /// It keeps half of Adam's state. Use a learning rate 3 to 10 times smaller than AdamW's, and a
    /// weight decay as many times larger.
    ///
    /// ```text
    /// x −= α·sign(β₁m + (1 − β₁)g)
    /// m = β₂m + (1 − β₂)g
    /// ```
    ///
    /// This is the paper's form, and `timm.optim.Lion`. PyTorch lacks it.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Lion};
    /// let rule = Lion { weight_decay: 0.5, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Chen and others, "Symbolic discovery of optimization algorithms", 2023.
    Lion as "Lion" {
        lr = 1e-4, weight_decay = 0.0, decoupled = true;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.99),
    }
}

impl Rule for Lion {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/lion.wgsl"))
            .decay("beta1", self.betas.0)
            .decay("beta2", self.betas.1)
            .state("exp_avg", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [exp_avg, ..]) = (k, state);
        let direction = moving_average(*exp_avg, g, self.betas.0).sign();
        *exp_avg = moving_average(*exp_avg, g, self.betas.1);
        x - direction * lr
    }
}
