use super::{Declaration, Kind, MAX_STATE, Number, Rule, moving_average};

rule_options! {
    /// RMSProp: Adagrad with a moving average in place of the sum.
    ///
    /// Its steps do not shrink for good, so it follows a moving target.
    ///
    /// ```text
    /// s = γs + (1 − γ)g²
    /// s = γs + (1 − γ)γ(g − m)²,  m = γm + (1 − γ)g    if centered
    /// x −= αg / (√s + ε)
    /// b = βb + g / (√s + ε),  x −= αb                  with momentum
    /// ```
    ///
    /// This is `torch.optim.RMSprop`; lectures often leave out ε. Centered, PyTorch keeps the mean
    /// square and subtracts m², which rounding can turn negative. The `variance` kept here is the same
    /// number and cannot be.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::RmsProp};
    /// let rule = RmsProp { alpha: 0.9, centered: true, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6, 2012. Centered: Graves,
    /// "Generating sequences with recurrent neural networks", 2013.
    RmsProp as "RMSprop" {
        lr = 1e-2, weight_decay = 0.0, decoupled = false;
        /// γ.
        alpha: f64 = 0.99,
        /// ε.
        eps: f64 = 1e-8,
        /// β. Whether it is 0, and so keeps no state, is fixed at construction.
        momentum: f64 = 0.0,
        /// Whether to divide by the gradient's standard deviation instead of its root mean square.
        centered: bool = false,
    }
    presets {
        "RMSprop-momentum": { momentum: 0.9 },
        "RMSprop-centered": { centered: true },
        "RMSprop-centered-momentum": { centered: true, momentum: 0.9 },
    }
}

impl Rule for RmsProp {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/rmsprop.wgsl"))
            .decay("alpha", self.alpha)
            .eps(self.eps)
            .number_in("momentum", self.momentum, 0.0..=1.0)
            .flag("CENTERED", self.centered)
            .flag("MOMENTUM", self.momentum != 0.0)
            .state_if(!self.centered, "square_avg", Kind::Squares)
            .state_if(self.centered, "variance", Kind::Squares)
            // Rounding noise in the mean would pass for variance.
            .state_if(self.centered, "grad_avg", Kind::Exact)
            .state_if(self.momentum != 0.0, "momentum_buffer", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [square_avg, variance, grad_avg, momentum_buffer]) = (k, state);
        let spread = if self.centered {
            let deviation = g - *grad_avg;
            *grad_avg = moving_average(*grad_avg, g, self.alpha);
            *variance = moving_average(*variance, deviation * deviation * self.alpha, self.alpha);
            *variance
        } else {
            *square_avg = moving_average(*square_avg, g * g, self.alpha);
            *square_avg
        };
        let direction = g / (spread.sqrt() + self.eps);
        if self.momentum != 0.0 {
            *momentum_buffer = *momentum_buffer * self.momentum + direction;
            return x - *momentum_buffer * lr;
        }
        x - direction * lr
    }
}
