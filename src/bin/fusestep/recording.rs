//! Reads a recording of `torch.optim`. `docs/pytorch.md` gives the format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use fusestep::{AnyRule, Config, Dtype, GuardConfig, LossScale, ParamId, Params};
use safetensors::tensor::TensorView;
use safetensors::{Dtype as FileDtype, SafeTensors};
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Run {
    optimizer: String,
    steps: u64,
    /// The keyword arguments of the optimizer's constructor.
    #[serde(default)]
    defaults: Map<String, Value>,
    groups: Vec<Group>,
    lr_factors: Option<Vec<f64>>,
    #[serde(default)]
    absent: BTreeMap<String, BTreeSet<u64>>,
    loss_scale: Option<f64>,
    max_grad_norm: Option<f64>,
    tolerance: Option<f64>,
}

#[derive(Deserialize)]
struct Group {
    params: Vec<String>,
    #[serde(flatten)]
    options: Map<String, Value>,
}

pub struct Recording<'a> {
    pub config: Config<AnyRule>,
    pub guard: Option<GuardConfig>,
    pub params: Params,
    pub tensors: Vec<Tensor<'a>>,
    pub steps: u64,
    pub lr_factors: Option<Vec<f64>>,
    pub tolerance: Option<f64>,
    /// What the user should know about how the file was read.
    pub notes: Vec<String>,
}

pub struct Tensor<'a> {
    pub id: ParamId,
    pub name: String,
    pub dtype: Dtype,
    pub view: TensorView<'a>,
    pub start: Vec<f32>,
    pub expected: Option<Vec<f64>>,
    pub absent: BTreeSet<u64>,
    gradient_dtype: Dtype,
    gradients: &'a [u8],
}

impl Tensor<'_> {
    pub fn gradient(&self, step: u64) -> Vec<f32> {
        let mut rows = self.gradients.chunks_exact((self.start.len() * self.gradient_dtype.size()).max(1));
        let row = step % rows.len().max(1) as u64;
        self.gradient_dtype.decode(rows.nth(row as usize).unwrap_or_default())
    }
}

fn dtype(key: &str, view: &TensorView<'_>) -> Result<Dtype> {
    Ok(match view.dtype() {
        FileDtype::F32 => Dtype::F32,
        FileDtype::BF16 => Dtype::Bf16,
        FileDtype::F16 => Dtype::F16,
        other => bail!("`{key}` is {other:?}; it must be F32, BF16 or F16"),
    })
}

/// The rule that PyTorch runs for a group with `options`, given a constructor with `defaults`.
fn group_rule(
    optimizer: &str,
    defaults: &Map<String, Value>,
    options: Map<String, Value>,
    notes: &mut Vec<String>,
) -> Result<AnyRule> {
    let parse = |mut options: Map<String, Value>| {
        ensure!(options.insert("optimizer".into(), optimizer.into()).is_none(), "unknown key `optimizer`");
        Ok(serde_json::from_value::<AnyRule>(options.into())?)
    };
    let mut rule = parse(defaults.clone().into_iter().chain(options).collect())?;
    // PyTorch fills Adagrad's sums from the constructor's argument, and never reads a group's.
    if let (AnyRule::Adagrad(group), AnyRule::Adagrad(constructor)) = (&mut rule, parse(defaults.clone())?) {
        let (given, used) = (group.initial_accumulator_value, constructor.initial_accumulator_value);
        if given != used {
            notes.push(format!("a group's `initial_accumulator_value` of {given} has no effect in PyTorch, which uses the constructor's {used}, and so does this replay; set it in `defaults`"));
        }
        group.initial_accumulator_value = used;
    }
    Ok(rule)
}

impl<'a> Recording<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let (_, metadata) =
            SafeTensors::read_metadata(bytes).context("it is not a whole safetensors file")?;
        let run = metadata
            .metadata()
            .as_ref()
            .and_then(|entries| entries.get("run"))
            .context("it has no metadata key `run`")?;
        let mut json = serde_json::Deserializer::from_str(run.trim_start_matches('\u{feff}'));
        let mut run: Run = serde_path_to_error::deserialize(&mut json).context("in `run`")?;
        json.end().context("in `run`")?;
        let file = SafeTensors::deserialize(bytes)?;

        let (mut params, mut tensors, mut groups) = (Params::new(), Vec::new(), Vec::new());
        let mut unused: BTreeSet<_> = file.names().into_iter().map(str::to_owned).collect();
        let mut notes = Vec::new();
        for Group { params: names, options } in run.groups {
            let rule = group_rule(&run.optimizer, &run.defaults, options, &mut notes)
                .with_context(|| format!("in group {}", groups.len()))?;
            let first = tensors.len();
            for name in names {
                ensure!(
                    unused.remove(&format!("param/{name}")),
                    "a group names `{name}`, which is in two groups or has no `param/{name}`"
                );
                unused.remove(&format!("grad/{name}"));
                unused.remove(&format!("expected/{name}"));
                let absent = run.absent.remove(&name).unwrap_or_default();
                tensors.push(Self::tensor(&file, name, absent, &mut params)?);
            }
            groups.push((
                rule,
                tensors[first..].iter().map(|tensor: &Tensor<'_>| tensor.id).collect::<Vec<_>>(),
            ));
        }
        if let Some(key) = unused.first() {
            bail!("`{key}` is not the `param/`, `grad/` or `expected/` of a name in any group");
        }
        if let Some(name) = run.absent.keys().next() {
            bail!("`absent` names `{name}`, which is in no group");
        }
        let expected = tensors.iter().filter(|tensor| tensor.expected.is_some()).count();
        ensure!(expected == 0 || expected == tensors.len(), "only some tensors have an `expected/`");
        if let Some(factors) = &run.lr_factors {
            ensure!(
                factors.len() as u64 >= run.steps,
                "`lr_factors` has {} entries for {} steps",
                factors.len(),
                run.steps
            );
        }

        let mut groups = groups.into_iter();
        let (first, _) = groups.next().context("`groups` is empty")?;
        let guard = GuardConfig {
            loss_scale: run.loss_scale.map_or(LossScale::None, LossScale::Fixed),
            max_norm: run.max_grad_norm,
            ..Default::default()
        };
        Ok(Self {
            config: groups.fold(Config::new(first), |config, (rule, members)| config.group(rule, members)),
            guard: guard.measures().then_some(guard),
            params,
            tensors,
            steps: run.steps,
            lr_factors: run.lr_factors,
            tolerance: run.tolerance,
            notes,
        })
    }

    fn tensor(
        file: &SafeTensors<'a>,
        name: String,
        absent: BTreeSet<u64>,
        params: &mut Params,
    ) -> Result<Tensor<'a>> {
        let [param, grad, expected] = ["param", "grad", "expected"].map(|kind| format!("{kind}/{name}"));
        let (view, gradients) =
            (file.tensor(&param)?, file.tensor(&grad).with_context(|| format!("it has no `{grad}`"))?);
        let (weights, gradient_dtype) = (dtype(&param, &view)?, dtype(&grad, &gradients)?);
        let fits = matches!(gradients.shape(), [rows, rest @ ..] if *rows > 0 && rest == view.shape());
        ensure!(
            fits,
            "`{grad}` has the shape {:?}; it must be one or more rows of {:?}",
            gradients.shape(),
            view.shape()
        );
        let expected = file.tensor(&expected).ok().map(|values| {
            ensure!(
                values.dtype() == FileDtype::F64 && values.shape() == view.shape(),
                "`{expected}` must be F64 of the shape {:?}",
                view.shape()
            );
            Ok(bytemuck::pod_collect_to_vec(values.data()))
        });
        let start = weights.decode(view.data());
        let id = params.add_mixed(name.clone(), start.len() as u64, weights, gradient_dtype);
        Ok(Tensor {
            id,
            name,
            dtype: weights,
            view,
            start,
            expected: expected.transpose()?,
            absent,
            gradient_dtype,
            gradients: gradients.data(),
        })
    }
}
