//! The parameters that an optimizer serves. They are known by path, since Burn's ids differ in a
//! fresh model and change when a record is loaded.

use std::collections::HashMap;

use burn::module::{Module, Param, ParamGroup, ParamId};
use burn::optim::GradientsParams;
use burn::tensor::{DType, Device, Shape, Tensor};
use fusestep::{Dtype, Params};

use crate::fusion::{self, Lazy};
use crate::swap::Tracking;
use crate::walk::{PathVisitor, walk};
use crate::{Error, Result, tensor_error};

pub(crate) struct Parameters {
    device: Device,
    params: Params,
    by_path: HashMap<String, Parameter>,
}

pub(crate) struct Parameter {
    pub path: String,
    pub state: fusestep::ParamId,
    /// 0 for the default rule; groups count from 1.
    pub group: usize,
    shape: Shape,
    dtype: DType,
}

/// A parameter that has a gradient in this step.
pub(crate) struct Update<'a> {
    pub parameter: &'a Parameter,
    pub id: ParamId,
    pub tracking: Tracking,
}

/// One step's tensors, in the same order in each list.
#[derive(Default)]
pub(crate) struct Gathered<'a> {
    pub updates: Vec<Update<'a>>,
    pub weights: Vec<Lazy>,
    pub gradients: Vec<Lazy>,
}

impl Parameters {
    pub fn of(model: &impl Module, device: Device, groups: &[&ParamGroup]) -> Result<Self> {
        let mut parameters = Self { device, params: Params::new(), by_path: HashMap::new() };
        // Only in training mode does a parameter show whether it is frozen.
        let model = model.clone().train();
        walk(&model, &mut Lister { parameters: &mut parameters, groups, seen: HashMap::new() })?;
        if parameters.by_path.is_empty() {
            return Err(Error::Setting("the model has no trainable parameter; unfreeze some first".into()));
        }
        Ok(parameters)
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub fn params(&self) -> &Params {
        &self.params
    }

    pub fn in_group(&self, group: usize) -> Vec<fusestep::ParamId> {
        let members = self.by_path.values().filter(|parameter| parameter.group == group);
        members.map(|parameter| parameter.state).collect()
    }

    /// Pairs the parameters of `model` with their gradients, and checks both.
    pub fn gather(&self, model: &impl Module, grads: GradientsParams) -> Result<Gathered<'_>> {
        let mut gatherer = Gatherer { parameters: self, grads, gathered: Gathered::default() };
        walk(model, &mut gatherer)?;
        Ok(gatherer.gathered)
    }

    fn check_device<const D: usize>(&self, path: &str, role: &str, tensor: &Tensor<D>) -> Result<()> {
        let (theirs, ours) = (tensor.device(), &self.device);
        if theirs == *ours {
            return Ok(());
        }
        let problem =
            format!("its {role} are on {theirs:?}, not on {ours:?}; use `Gpu::device` for the model");
        Err(tensor_error(path, problem))
    }

    fn checked<const D: usize>(&self, parameter: &Parameter, role: &str, tensor: Tensor<D>) -> Result<Lazy> {
        let Parameter { path, shape, dtype, .. } = parameter;
        self.check_device(path, role, &tensor)?;
        if (&tensor.shape(), tensor.dtype()) != (shape, *dtype) {
            let problem = format!(
                "its {role} are {:?} {:?}, but the optimizer was made for {dtype:?} {:?}",
                tensor.dtype(),
                tensor.shape().as_slice(),
                shape.as_slice()
            );
            return Err(tensor_error(path, problem));
        }
        fusion::lazy(tensor)
    }
}

struct Lister<'a> {
    parameters: &'a mut Parameters,
    groups: &'a [&'a ParamGroup],
    seen: HashMap<ParamId, (String, Shape)>,
}

impl PathVisitor for Lister<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) -> Result<()> {
        let shape = param.shape();
        if !param.is_require_grad() || shape.num_elements() == 0 {
            return Ok(());
        }
        // Tied weights are one parameter, under the first of their paths.
        match self.seen.get(&param.id) {
            Some((_, first_shape)) if *first_shape == shape => return Ok(()),
            Some((first, _)) => {
                let problem =
                    format!("it has the id of `{first}` but another shape; reshape it in `forward`");
                return Err(tensor_error(path, problem));
            }
            None => self.seen.insert(param.id, (path.to_owned(), shape.clone())),
        };
        self.parameters.check_device(path, "weights", param)?;
        let dtype = param.dtype();
        let stored = match dtype {
            DType::F32 | DType::Flex32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::Bf16,
            other => return Err(tensor_error(path, format!("it is {other:?}; cast it to F32, F16 or BF16"))),
        };
        let state = self.parameters.params.add(path, shape.num_elements() as u64, stored);
        let matched = self.groups.iter().rposition(|group| group.matches(&param.id, Some(path)));
        let group = matched.map_or(0, |index| index + 1);
        let parameter = Parameter { path: path.to_owned(), state, group, shape, dtype };
        self.parameters.by_path.insert(path.to_owned(), parameter);
        Ok(())
    }
}

struct Gatherer<'a> {
    parameters: &'a Parameters,
    grads: GradientsParams,
    gathered: Gathered<'a>,
}

impl PathVisitor for Gatherer<'_> {
    fn visit<const D: usize>(&mut self, path: &str, param: &Param<Tensor<D>>) -> Result<()> {
        let Some(gradient) = self.grads.remove::<D>(param.id) else { return Ok(()) };
        let Some(parameter) = self.parameters.by_path.get(path) else {
            if param.shape().num_elements() == 0 {
                return Ok(());
            }
            return Err(tensor_error(
                path,
                "it has a gradient, but was frozen or absent when the optimizer was made; \
                 make the optimizer from the model before freezing",
            ));
        };
        self.gathered.weights.push(self.parameters.checked(parameter, "weights", param.base())?);
        self.gathered.gradients.push(self.parameters.checked(parameter, "gradients", gradient)?);
        self.gathered.updates.push(Update { parameter, id: param.id, tracking: Tracking::of(param) });
        Ok(())
    }
}
