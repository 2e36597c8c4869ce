use super::{Declaration, Kind, MAX_STATE, Number, Rule, moving_average};

rule_options! {
    /// Momentum as a moving average of the gradient.
    ///
    /// The size of a steady step does not depend on β, so the two can be tuned apart.
    ///
    /// ```text
    /// m = βm + (1 − β)g
    /// x −= αm
    /// ```
    ///
    /// It differs from [`Sgd`](super::Sgd) with dampening β only at t = 1, where that takes the whole
    /// gradient. PyTorch lacks this form.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::AveragedMomentum};
    /// let rule = AveragedMomentum { lr: 0.1, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// B. V. Philip, "Methods for Stochastic Optimisation", a lecture.
    AveragedMomentum as "AveragedMomentum" {
        lr = 1e-3, weight_decay = 0.0, decoupled = false;
        /// β.
        momentum: f64 = 0.9,
    }
}

impl Rule for AveragedMomentum {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/averaged_momentum.wgsl"))
            .decay("momentum", self.momentum)
            .state("exp_avg", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [exp_avg, ..]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.momentum);
        x - *exp_avg * lr
    }
}
