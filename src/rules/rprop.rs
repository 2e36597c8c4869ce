use super::{Declaration, Kind, MAX_STATE, Number, Rule};

rule_options! {
    /// Rprop: each weight has a step size that grows while its gradient keeps its sign.
    ///
    /// It ignores the gradient's size, and is fast on exact, full-batch gradients. Noise defeats it.
    ///
    /// ```text
    /// Δ starts at α, and is multiplied by η⁺ if g·p > 0 and by η⁻ if g·p < 0, within its bounds
    /// p = 0 if g·p < 0, else g
    /// x −= sign(p)·Δ
    /// ```
    ///
    /// This is `torch.optim.Rprop`, which unlike the paper does not undo a step after a change of sign.
    /// `step_size` reads 0 before the first step. Weight decay is an addition to PyTorch's options.
    ///
    /// ```
    /// # use fusestep::{Params, cpu, rules::Rprop};
    /// let rule = Rprop { etas: (0.5, 1.1), ..Default::default() };
    /// let mut x = [1.0f32];
    /// cpu::Optimizer::new(rule, &Params::vector(1))?.step_vector(&mut x, &[2.0f32])?;
    /// assert!(x[0] < 1.0);
    /// # Ok::<(), fusestep::Error>(())
    /// ```
    ///
    /// Riedmiller and Braun, "A direct adaptive method for faster backpropagation learning: the RPROP
    /// algorithm", 1993.
    Rprop as "Rprop" {
        lr = 1e-2, weight_decay = 0.0, decoupled = false;
        /// η⁻ and η⁺.
        etas: (f64, f64) = (0.5, 1.2),
        /// The least and the largest Δ.
        step_sizes: (f64, f64) = (1e-6, 50.0),
    }
}

impl Rule for Rprop {
    fn declare(&self) -> Declaration {
        self.shared_options(include_str!("../../shaders/rules/rprop.wgsl"))
            .number_in("eta_minus", self.etas.0, 1e-6..=1.0)
            .number_in("eta_plus", self.etas.1, 1.0..=1e6)
            .number_in("min_step_size", self.step_sizes.0, 1e-30..=1e18)
            .number_in("max_step_size", self.step_sizes.1, self.step_sizes.0..=1e18)
            .state("prev", Kind::Plain)
            .state("step_size", Kind::Plain)
    }

    #[inline(always)]
    fn update<N: Number>(&self, k: [f64; 4], x: N, g: N, state: &mut [N; MAX_STATE]) -> N {
        let ([lr, ..], [prev, step_size, ..]) = (k, state);
        let (zero, agreement) = (g.constant(0.0), g.sign() * *prev);
        let size = N::select(g.constant(lr), *step_size, zero.less(*step_size));
        let grown = N::select(size, size * self.etas.1, zero.less(agreement));
        *step_size = N::select(grown, size * self.etas.0, agreement.less(zero)).clamp(self.step_sizes.0, self.step_sizes.1);
        *prev = N::select(g, zero, agreement.less(zero));
        x - prev.sign() * *step_size
    }
}
