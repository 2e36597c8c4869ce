//! Visits a module's float parameters with their paths, such as `layers.0.weight`.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::Tensor;

use crate::Result;

pub(crate) trait PathVisitor {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) -> Result<()>;
}

/// Stops at the first error.
pub(crate) fn walk(module: &impl Module, visitor: &mut impl PathVisitor) -> Result<()> {
    let mut walker = Walker { visitor, path: String::new(), parent_lengths: Vec::new(), result: Ok(()) };
    module.visit(&mut walker);
    walker.result
}

struct Walker<'a, V> {
    visitor: &'a mut V,
    path: String,
    parent_lengths: Vec<usize>,
    result: Result<()>,
}

impl<V: PathVisitor> ModuleVisitor for Walker<'_, V> {
    fn enter_module(&mut self, name: &str, _container: &str) {
        self.parent_lengths.push(self.path.len());
        if !self.path.is_empty() {
            self.path.push('.');
        }
        self.path.push_str(name);
    }

    fn exit_module(&mut self, _name: &str, _container: &str) {
        self.path.truncate(self.parent_lengths.pop().unwrap_or(0));
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if self.result.is_ok() {
            self.result = self.visitor.visit(&self.path, param);
        }
    }
}
