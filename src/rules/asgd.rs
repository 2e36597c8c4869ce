use super::{Declaration, Kind, MAX_STATE, Number, Rule};

rule_options! {
    /// Averaged SGD: gradient descent with a falling rate, and the mean of its weights from step t₀ on.
    ///
    /// On a convex problem the mean, the state `ax`, converges faster than the weights do.
    ///
    /// ```text
    /// x = (1 − κη)x − ηg,  with η = α at t = 1
    /// a += (x − a) / max(1, t − 1 − t₀)
    /// η = α / (1 + καt)ᵖ,  for the next step
    /// ```
    ///
    /// This is `torch.optim.ASGD`, which adds the decay κ and the schedule for η to the paper.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Asgd};
    /// let rule = Asgd { t0: 100.0, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Polyak and Juditsky, "Acceleration of stochastic approximation by averaging", 1992.
    Asgd as "ASGD" {
        lr = 1e-2, weight_decay = 0.0, decoupled = false;
        /// κ.
        lambd: f64 = 1e-4,
        /// The power p.
        alpha: f64 = 0.75,
        /// The step t₀ from which to average.
        t0: f64 = 1e6,
    }
}

impl Rule for Asgd {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/asgd.wgsl"))
            .number("lambd", self.lambd)
            .number("alpha", self.alpha)
            .number("t0", self.t0)
            // Rounding noise would undo what averaging gains.
            .state("ax", Kind::Exact)
            .scalar("eta")
    }

    fn prepare(&self, lr: f64, t: f64, saved: &mut [f64; 4]) -> [f64; 4] {
        let eta = if t == 1.0 { lr } else { saved[0] };
        saved[0] = lr / (1.0 + self.lambd * lr * t).powf(self.alpha);
        [eta, self.lambd * eta, 1.0 / (t - 1.0 - self.t0).max(1.0), 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([eta, shrink, mu, _], [ax, ..]) = (k, state);
        let moved = x - (x * shrink + g * eta);
        *ax = if mu == 1.0 { moved } else { *ax + (moved - *ax) * mu };
        moved
    }
}
