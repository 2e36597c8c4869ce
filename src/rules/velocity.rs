use super::{Declaration, Kind, MAX_STATE, Number, Rule};

rule_options! {
    /// Momentum in the velocity form: Polyak's heavy ball.
    ///
    /// The learning rate is inside the velocity, so a change of rate takes hold gradually.
    ///
    /// ```text
    /// v = βv − αg
    /// x += v
    /// ```
    ///
    /// At a constant rate it is [`Sgd`](super::Sgd) with momentum; the two part once α varies. PyTorch
    /// lacks this form. Q. Zhu's lecture "Numerical Optimization 06" prints it with +αg, which climbs.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Velocity};
    /// let rule = Velocity { lr: 0.1, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Polyak, "Some methods of speeding up the convergence of iteration methods", 1964.
    Velocity as "Velocity" {
        lr = 1e-3, weight_decay = 0.0, decoupled = false;
        /// β.
        momentum: f64 = 0.9,
    }
}

impl Rule for Velocity {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/velocity.wgsl"))
            .number_in("momentum", self.momentum, 0.0..=1.0)
            .state("velocity", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [velocity, ..]) = (k, state);
        *velocity = *velocity * self.momentum - g * lr;
        x + *velocity
    }
}
