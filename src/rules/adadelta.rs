use super::{Declaration, Kind, MAX_STATE, Number, Rule, moving_average};

rule_options! {
    /// Adadelta: RMSProp whose learning rate is the root mean square of its own recent steps.
    ///
    /// It needs no learning rate to be chosen. It starts slowly, with steps near √(ε / (1 − ρ)).
    ///
    /// ```text
    /// s = ρs + (1 − ρ)g²
    /// d = g·√(u + ε) / √(s + ε)
    /// u = ρu + (1 − ρ)d²
    /// x −= αd
    /// ```
    ///
    /// This is `torch.optim.Adadelta`, which adds α to the paper. Lectures that leave ε out of the
    /// numerator describe a method that never leaves its start.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Adadelta};
    /// let rule = Adadelta { rho: 0.95, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Zeiler, "ADADELTA: An adaptive learning rate method", 2012.
    Adadelta as "Adadelta" {
        lr = 1.0, weight_decay = 0.0, decoupled = false;
        /// ρ.
        rho: f64 = 0.9,
        /// ε.
        eps: f64 = 1e-6,
    }
}

impl Rule for Adadelta {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/adadelta.wgsl"))
            .decay("rho", self.rho)
            .eps(self.eps)
            .state("square_avg", Kind::Squares)
            .state("acc_delta", Kind::Squares)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [square_avg, acc_delta, ..]) = (k, state);
        *square_avg = moving_average(*square_avg, g * g, self.rho);
        let delta = g * (*acc_delta + self.eps).sqrt() / (*square_avg + self.eps).sqrt();
        *acc_delta = moving_average(*acc_delta, delta * delta, self.rho);
        x - delta * lr
    }
}
