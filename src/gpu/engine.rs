//! A GPU optimizer's memory and pipelines, apart from its rule's type.

use std::sync::atomic::{AtomicU64, Ordering};

use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferUsages, ComputePipeline};

use super::arena::{Arena, Placement};
use super::device::{Access, Resources};
use super::dispatch::Cached;
use super::kernels::{Kernels, SPARE_BYTES};
use super::source::Subject;
use super::{layouts, source};
use crate::formats::noise::seed_key;
use crate::guard::Scaler;
use crate::plan::{Numbers, Plan};
use crate::{Config, Error, GuardConfig, Report, Result, Rule};

pub(super) struct Engine {
    /// Unique in the process, so that another optimizer's binding is caught.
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
}

pub(super) struct ClassEngine {
    pub arena: Arena,
    pub kernels: Kernels,
    pub prepare: ComputePipeline,
    pub records: Buffer,
    /// The groups that have tensors of this class.
    groups: Vec<usize>,
}

/// A tensor's place within its class.
pub(super) struct Seat {
    pub record: u32,
    pub group: u32,
    pub placement: Placement,
}

impl Engine {
    pub async fn new<R: Rule>(resources: Resources, plan: Plan, config: &Config<R>) -> Result<Self> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let needed = plan.footprint().state;
        let out_of_memory = |fits: &dyn Fn(u64) -> bool| Error::OutOfMemory {
            needed,
            advice: config.memory_advice(&plan.params, fits),
        };
        if !resources.may_hold(needed) {
            return Err(out_of_memory(&|bytes| resources.may_hold(bytes)));
        }

        let mut arenas: Vec<_> =
            (0..plan.classes.len()).map(|class| Arena::new(&plan, class, resources.window)).collect();
        let mut members = vec![(0, Vec::new()); arenas.len()];
        let mut tensors = Vec::new();
        for (index, param) in plan.params.list.iter().enumerate() {
            let (count, groups) = &mut members[plan.class_of[index]];
            let group =
                groups.iter().rposition(|group| *group == plan.group_of[index]).unwrap_or_else(|| {
                    groups.push(plan.group_of[index]);
                    groups.len() - 1
                });
            tensors.push(Seat {
                record: *count,
                group: group as u32,
                placement: arenas[plan.class_of[index]].place(param.len),
            });
            *count += 1;
        }

        let prepare_layout = resources.layout([(0, Access::Read), (1, Access::Write), (2, Access::Write)]);
        let single_layout = resources.layout([(0, Access::Read)]);
        let numbers = plan.numbers(config)?;
        let (mut classes, mut granted) = (Vec::new(), 0);
        for ((class, mut arena), (count, groups)) in plan.classes.iter().zip(arenas).zip(members) {
            let structure = &class.structure;
            let module =
                resources.checked_module(structure.name, structure.wgsl, &source::prepare(class)).await?;
            let subject =
                Subject { class: class.clone(), tiling: arena.tiling.clone(), averaged: plan.averaged };
            let kernels = Kernels::new(&resources, subject, config.launch).await?;
            let prepare = resources.caught(|| {
                Ok(resources.pipeline(&module, "main", &[&prepare_layout, &single_layout, &single_layout]))
            })?;
            let bytes = u64::from(count) * layouts::record_size(numbers[groups[0]].hyper.len());
            resources.check_fits(&format!("the records of {count} tensors"), bytes)?;
            let has_room = arena.allocate(&resources, plan.averaged, &mut granted).await?;
            let Some(records) = resources.allocate("fusestep records", bytes).await?.filter(|_| has_room)
            else {
                return Err(out_of_memory(&|bytes| bytes <= granted));
            };
            classes.push(ClassEngine { arena, kernels, prepare, records, groups });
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
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            serial,
            resources,
            plan,
            classes,
            tensors,
            ledger,
            spare,
            prepare_layout,
            single_layout,
            unguarded,
        })
    }

    /// Where a tensor's counters are in the ledger.
    pub fn counters_offset(tensor: usize) -> u64 {
        (size_of::<layouts::Ledger>() + tensor * size_of::<layouts::Counters>()) as u64
    }

    pub fn arena(&self, tensor: usize) -> (&Arena, Placement) {
        (&self.classes[self.plan.class_of[tensor]].arena, self.tensors[tensor].placement)
    }

    /// Binds this step's numbers for the groups of one class.
    pub fn bind_numbers(
        &self,
        class: usize,
        numbers: &[Numbers],
        seed: u64,
        cache: &mut Cached,
    ) -> Result<BindGroup> {
        let mut bytes = Vec::new();
        for numbers in self.classes[class].groups.iter().map(|group| &numbers[*group]) {
            bytes.extend_from_slice(bytemuck::bytes_of(&layouts::Group {
                lr: numbers.lr as f32,
                sign: numbers.sign as f32,
                weight_decay: numbers.weight_decay as f32,
                average_rate: numbers.average_rate as f32,
                seed_key: seed_key(seed),
            }));
            bytes.extend_from_slice(bytemuck::cast_slice(&numbers.hyper));
        }
        cache.get(&self.resources, &bytes, |buffer| {
            self.resources.bind_group(&self.single_layout, [(0, buffer.slice(..))])
        })
    }
}
