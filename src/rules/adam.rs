use super::{Declaration, Kind, MAX_STATE, Number, Rule, Visitor, bias_correction, moving_average};

rule_options! {
    /// Adam: momentum over RMSProp, with both averages corrected for their start at 0.
    ///
    /// The usual first choice for noisy, badly scaled gradients.
    ///
    /// ```text
    /// m = β₁m + (1 − β₁)g
    /// v = β₂v + (1 − β₂)g²
    /// x −= α·(m / (1 − β₁ᵗ)) / (√(v / (1 − β₂ᵗ)) + ε)
    /// ```
    ///
    /// This is `torch.optim.Adam`. The exponent t counts from 1; lectures that count from 0 divide by
    /// zero. The first step has size α. A lone gradient after a long run of zeros steps by
    /// α(1 − β₁)/√(1 − β₂), 3.16α at the defaults, which is often quoted as a bound; gradients that grow
    /// by β₂/β₁ a step reach 7.27α.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Adam};
    /// let rule = Adam { lr: 3e-4, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Kingma and Ba, "Adam: A method for stochastic optimization", 2015. AMSGrad: Reddi, Kale and
    /// Kumar, "On the convergence of Adam and beyond", 2018.
    Adam as "Adam" {
        lr = 1e-3, weight_decay = 0.0, decoupled = false;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.999),
        /// ε.
        eps: f64 = 1e-8,
        /// Whether to divide by the largest v so far.
        amsgrad: bool = false,
    }
    presets {
        "AMSGrad": { amsgrad: true },
    }
}

impl Rule for Adam {
    fn declare(&self) -> Declaration {
        self.with_own_options(self.shared_options(WGSL))
    }

    fn prepare(&self, lr: f64, t: f64, _: &mut [f64; 4]) -> [f64; 4] {
        let step_size = lr / bias_correction(self.betas.0, t);
        let unbias = 1.0 / bias_correction(self.betas.1, t).sqrt();
        [step_size, unbias, 0.0, 0.0]
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([step_size, unbias, ..], [exp_avg, exp_avg_sq, max_exp_avg_sq, ..]) = (k, state);
        *exp_avg = moving_average(*exp_avg, g, self.betas.0);
        *exp_avg_sq = moving_average(*exp_avg_sq, g * g, self.betas.1);
        let mut squares = *exp_avg_sq;
        if self.amsgrad {
            *max_exp_avg_sq = max_exp_avg_sq.max(squares);
            squares = *max_exp_avg_sq;
        }
        x - *exp_avg / (squares.sqrt() * unbias + self.eps) * step_size
    }
}

const WGSL: &str = include_str!("../../shaders/rules/adam.wgsl");

impl Adam {
    fn with_own_options(&self, shared: Declaration) -> Declaration {
        let numbers = shared.decay("beta1", self.betas.0).decay("beta2", self.betas.1).eps(self.eps).flag("AMSGRAD", self.amsgrad);
        let moments = if self.amsgrad {
            // The maximum would ratchet on any rounding noise in v.
            numbers.state("exp_avg", Kind::Plain).state("exp_avg_sq", Kind::Exact)
        } else {
            numbers.moments(("exp_avg", self.betas.0), ("exp_avg_sq", self.betas.1))
        };
        moments.state_if(self.amsgrad, "max_exp_avg_sq", Kind::Squares)
    }
}

rule_options! {
    /// AdamW: [`Adam`] with weight decay that bypasses the moments.
    ///
    /// The usual choice for transformers. Every weight decays at the same rate, whatever its gradients.
    ///
    /// ```text
    /// x *= 1 − αλ, then Adam's step
    /// ```
    ///
    /// This is `torch.optim.AdamW`. The paper multiplies λ by the schedule alone, not by α.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::AdamW};
    /// let rule = AdamW { lr: 3e-4, weight_decay: 0.1, ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
    AdamW as "AdamW" {
        lr = 1e-3, weight_decay = 1e-2, decoupled = true;
        /// β₁ and β₂.
        betas: (f64, f64) = (0.9, 0.999),
        /// ε.
        eps: f64 = 1e-8,
        /// Whether to divide by the largest v so far.
        amsgrad: bool = false,
    }
}

impl AdamW {
    #[inline(always)]
    fn adam(&self) -> Adam {
        let Self { lr, betas, eps, amsgrad, weight_decay, decoupled_weight_decay, maximize } = *self;
        Adam { lr, betas, eps, amsgrad, weight_decay, decoupled_weight_decay, maximize }
    }
}

impl Rule for AdamW {
    fn declare(&self) -> Declaration {
        self.adam().with_own_options(self.shared_options(WGSL))
    }

    fn prepare(&self, lr: f64, t: f64, saved: &mut [f64; 4]) -> [f64; 4] {
        self.adam().prepare(lr, t, saved)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        self.adam().update(k, x, g, state)
    }

    fn visit<V: Visitor>(&self, visitor: V) -> V::Output {
        visitor.visit(&self.adam())
    }
}
