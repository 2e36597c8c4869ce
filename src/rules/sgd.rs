use super::{Declaration, Kind, MAX_STATE, Number, Rule};

rule_options! {
    /// Gradient descent, with optional momentum and Nesterov's look-ahead.
    ///
    /// The cheapest rule: without momentum it keeps no state. Momentum crosses flat ground faster and
    /// damps oscillation across a valley; Nesterov's form overshoots less.
    ///
    /// ```text
    /// b = βb + (1 − τ)g, but b = g at t = 1
    /// x −= αg           without momentum
    /// x −= αb           with momentum
    /// x −= α(g + βb)    with nesterov
    /// ```
    ///
    /// This is `torch.optim.SGD`. Textbooks take Nesterov's gradient at the look-ahead point x + βv;
    /// the form above is the same method with x stored at that point. For the other two common forms
    /// of momentum see [`Velocity`](super::Velocity) and [`AveragedMomentum`](super::AveragedMomentum).
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Sgd};
    /// let rule = Sgd { lr: 0.1, momentum: 0.9, nesterov: true, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Sutskever, Martens, Dahl and Hinton, "On the importance of initialization and momentum in deep
    /// learning", 2013.
    Sgd as "SGD" {
        lr = 1e-3, weight_decay = 0.0, decoupled = false;
        /// β. Whether it is 0, and so keeps no state, is fixed at construction.
        momentum: f64 = 0.0,
        /// τ.
        dampening: f64 = 0.0,
        /// Whether to look ahead. It needs momentum and no dampening.
        nesterov: bool = false,
    }
    presets {
        "Momentum": { momentum: 0.9 },
        "Nesterov": { momentum: 0.9, nesterov: true },
    }
}

impl Rule for Sgd {
    fn declare(&self) -> Declaration {
        let momentum = self.momentum != 0.0;
        self.shared_options(include_str!("../../shaders/rules/sgd.wgsl"))
            .number_in("momentum", self.momentum, 0.0..=1.0)
            .number_in("dampening", self.dampening, 0.0..=1.0)
            .require(!self.nesterov || (momentum && self.dampening == 0.0), "`nesterov` needs `momentum` above 0 and `dampening` of 0")
            .flag("MOMENTUM", momentum)
            .flag("NESTEROV", self.nesterov)
            .state_if(momentum, "momentum_buffer", Kind::Plain)
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        let gain = if t == 1.0 { 1.0 } else { 1.0 - self.dampening };
        [lr, gain, 0.0, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, gain, ..], [momentum_buffer, ..]) = (k, state);
        if self.momentum == 0.0 {
            return x - g * lr;
        }
        *momentum_buffer = *momentum_buffer * self.momentum + g * gain;
        if self.nesterov {
            return x - (g + *momentum_buffer * self.momentum) * lr;
        }
        x - *momentum_buffer * lr
    }
}
