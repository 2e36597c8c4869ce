use super::{Declaration, Kind, MAX_STATE, Number, Rule};

rule_options! {
    /// Adagrad: each weight's step is divided by the root of all its squared gradients so far.
    ///
    /// It suits sparse gradients and is less sensitive to α than gradient descent. Its steps shrink
    /// for good, so it cannot follow a moving target.
    ///
    /// ```text
    /// s = max(s, s₀) + g²
    /// x −= α / (1 + (t − 1)η) · g / (√s + ε)
    /// ```
    ///
    /// This is `torch.optim.Adagrad`, which adds η and s₀ to the paper's diagonal form. The sum only
    /// grows, so the maximum acts once: `sum` reads 0 before the first step, where PyTorch shows s₀.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Adagrad};
    /// let rule = Adagrad { lr: 0.1, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Duchi, Hazan and Singer, "Adaptive subgradient methods for online learning and stochastic
    /// optimization", 2011.
    Adagrad as "Adagrad" {
        lr = 1e-2, weight_decay = 0.0, decoupled = false;
        /// η.
        lr_decay: f64 = 0.0,
        /// s₀.
        initial_accumulator_value: f64 = 0.0,
        /// ε.
        eps: f64 = 1e-10,
    }
}

impl Rule for Adagrad {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/adagrad.wgsl"))
            .number("lr_decay", self.lr_decay)
            .number("initial_accumulator_value", self.initial_accumulator_value)
            .eps(self.eps)
            .state("sum", Kind::Squares)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        [lr / (1.0 + (t - 1.0) * self.lr_decay), 0.0, 0.0, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([step_size, ..], [sum, ..]) = (k, state);
        *sum = sum.max(g.constant(self.initial_accumulator_value)) + g * g;
        x - g / (sum.sqrt() + self.eps) * step_size
    }
}
