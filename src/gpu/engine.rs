//! A GPU optimizer's memory and pipelines, apart from its rule's type.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferUsages, ComputePipeline};

use super::arena::{Arena, Placement};
use super::binding::{Prepare, kept};
use super::device::{Access, Resources};
use super::dispatch::Cached;
use super::kernels::{Kernels, SPARE_BYTES};
use super::layouts::Action;
use super::marks::Marks;
use super::source::{AVERAGE_BINDING, LEDGER_BINDING, RECORDS_BINDING, Subject};
use super::{layouts, source};
use crate::formats::noise::seed_key;
use crate::guard::Scaler;
use crate::plan::{Numbers, Plan};
use crate::{Config, Dtype, Error, GuardConfig, Report, Result, Rule};

/// A number that is unique in the process.
pub(super) fn next_serial() -> u64 {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    SERIAL.fetch_add(1, Relaxed)
}

pub(super) struct Engine {
    /// So that another optimizer's binding is caught.
    pub serial: u64,
    pub resources: Resources,
    pub plan: Plan,
    pub classes: Vec<ClassEngine>,
    pub tensors: Vec<Seat>,
    pub ledger: Buffer,
    pub spare: Buffer,
    pub prepare_layout: BindGroupLayout,
    /// The layout of any one read-only buffer.
    pub single_layout: BindGroupLayout,
    pub unguarded: BindGroup,
    pub marks: Marks,
    /// The serial of the binding that a guard has measured since the last step, and that of the last
    /// step's binding if its sums of squares are that step's. 0 stands for none.
    pub measured: AtomicU64,
    pub with_norms: AtomicU64,
    /// Made when they are first needed.
    pub tensor_norms: OnceLock<ComputePipeline>,
    stashes: OnceLock<Vec<Vec<Buffer>>>,
}

pub(super) struct ClassEngine {
    pub arena: Arena,
    pub kernels: Kernels,
    pub prepare: ComputePipeline,
    pub records: Buffer,
}

/// A tensor's place within its class.
pub(super) struct Seat {
    pub record: u32,
    pub placement: Placement,
}

impl Engine {
    pub async fn new<R: Rule>(resources: Resources, plan: Plan, config: &Config<R>) -> Result<Self> {
        let needed = plan.footprint().state;
        let out_of_memory = |fits: &dyn Fn(u64) -> bool| Error::OutOfMemory {
            needed,
            advice: config.memory_advice(&plan.params, fits),
        };
        if !resources.may_hold(needed) {
            return Err(out_of_memory(&|bytes| resources.software && resources.may_hold(bytes)));
        }

        let mut arenas: Vec<_> =
            (0..plan.classes.len()).map(|class| Arena::new(&plan, class, resources.window)).collect();
        // For each class, its number of tensors and one of its groups.
        let mut members = vec![(0, 0); arenas.len()];
        let mut tensors = Vec::new();
        for (index, param) in plan.params.list.iter().enumerate() {
            let (class, record) = (plan.class_of[index], members[plan.class_of[index]].0);
            let placement = arenas[class].place(param.len);
            tensors.push(Seat { record, placement });
            members[class] = (record + 1, plan.group_of[index]);
        }

        let prepare_layout = resources.layout([(0, Access::Read), (1, Access::Write), (2, Access::Write)]);
        let single_layout = resources.layout([(0, Access::Read)]);
        let (mut classes, mut granted) = (Vec::new(), 0);
        for ((class, mut arena), (count, group)) in plan.classes.iter().zip(arenas).zip(members) {
            let structure = &class.structure;
            let subject =
                Subject { class: class.clone(), tiling: arena.tiling.clone(), averaged: plan.averaged };
            let module =
                resources.checked_module(structure.name, structure.wgsl, &source::prepare(&subject)).await?;
            let kernels = Kernels::new(&resources, subject, config.launch).await?;
            let prepare = resources.caught(|| {
                Ok(resources.pipeline(&module, "main", &[&prepare_layout, &single_layout, &single_layout]))
            })?;
            let bytes =
                u64::from(count) * layouts::record_size(plan.group_numbers(config, group)?.hyper.len());
            resources.check_fits(&format!("the records of {count} tensors"), bytes)?;
            let has_room = arena.allocate(&resources, plan.averaged, &mut granted).await?;
            let Some(records) = resources.allocate("fusestep records", bytes).await?.filter(|_| has_room)
            else {
                return Err(out_of_memory(&|bytes| bytes <= granted));
            };
            classes.push(ClassEngine { arena, kernels, prepare, records });
        }

        let mut ledger = bytemuck::bytes_of(&layouts::Ledger::from(Report::default())).to_vec();
        ledger.resize(Self::counters_offset(tensors.len()) as usize, 0);
        resources.check_fits(&format!("the counters of {} tensors", tensors.len()), ledger.len() as u64)?;
        let (ledger, spare, unguarded) = resources.caught(|| {
            let guard = layouts::Guard::from(Scaler::new(&GuardConfig::default()));
            let guard =
                resources.table("fusestep guard", bytemuck::bytes_of(&guard), BufferUsages::empty())?;
            Ok((
                resources.table(
                    "fusestep ledger",
                    &ledger,
                    BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
                )?,
                resources.buffer("fusestep spare", SPARE_BYTES, BufferUsages::STORAGE),
                resources.bind_group(&single_layout, [(0, guard.slice(..))]),
            ))
        })?;
        Ok(Self {
            serial: next_serial(),
            marks: Marks::new(tensors.len()),
            resources,
            plan,
            classes,
            tensors,
            ledger,
            spare,
            prepare_layout,
            single_layout,
            unguarded,
            measured: AtomicU64::new(0),
            with_norms: AtomicU64::new(0),
            tensor_norms: OnceLock::new(),
            stashes: OnceLock::new(),
        })
    }

    /// Where a tensor's counters are in the ledger.
    pub fn counters_offset(tensor: usize) -> u64 {
        (size_of::<layouts::Ledger>() + tensor * size_of::<layouts::Counters>()) as u64
    }

    pub fn arena(&self, tensor: usize) -> (&Arena, Placement) {
        (&self.classes[self.plan.class_of[tensor]].arena, self.tensors[tensor].placement)
    }

    /// The buffer that a pass over one chunk of a class has as binding `number`.
    pub fn buffer(&self, class: usize, chunk: usize, number: u32) -> &Buffer {
        let own = &self.classes[class];
        let buffer = match number {
            LEDGER_BINDING => Some(&self.ledger),
            RECORDS_BINDING => Some(&own.records),
            AVERAGE_BINDING => own.arena.chunks[chunk].average.as_ref(),
            _ => own.arena.chunks[chunk].tiles.as_ref(),
        };
        buffer.expect("a pass binds only what its class has")
    }

    /// By class and chunk, where 16-bit weights wait while their average is swapped in.
    pub fn stashes(&self) -> Result<&Vec<Vec<Buffer>>> {
        let of_class = |class: usize| {
            let stash = |chunk| {
                let needed = self.plan.classes[class].layout.weights != Dtype::F32;
                let size = if needed { self.buffer(class, chunk, AVERAGE_BINDING).size() / 2 } else { 16 };
                self.resources.buffer("fusestep stash", size, BufferUsages::STORAGE)
            };
            (0..self.classes[class].arena.chunks.len()).map(stash).collect()
        };
        kept(&self.stashes, || self.resources.caught(|| Ok((0..self.classes.len()).map(of_class).collect())))
    }

    /// Binds the numbers that `prepare` needs. `numbers` is by group.
    pub fn bind_numbers(
        &self,
        prepare: &Prepare,
        numbers: &BTreeMap<usize, Numbers>,
        seed: u64,
        action: Action,
        cache: &mut Cached,
    ) -> Result<BindGroup> {
        let mut bytes = Vec::new();
        for numbers in prepare.groups.iter().map(|group| &numbers[group]) {
            bytes.extend_from_slice(bytemuck::bytes_of(&layouts::Group {
                lr: numbers.lr as f32,
                sign: numbers.sign as f32,
                weight_decay: numbers.weight_decay as f32,
                average_rate: numbers.average_rate as f32,
                seed_key: seed_key(seed),
                action: action as u32,
            }));
            bytes.extend_from_slice(bytemuck::cast_slice(&numbers.hyper));
        }
        cache.get(&self.resources, &bytes, |buffer| {
            self.resources.bind_group(&self.single_layout, [(0, buffer.slice(..))])
        })
    }
}
