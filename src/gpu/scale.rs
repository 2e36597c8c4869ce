//! A GPU guard's settings, and the buffer that has its loss scale and its verdict.
//!
//! The caller's loss kernel reads the scale before the guard records anything, so a new setting cannot
//! be written into the buffer in time. It gets a new buffer instead.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use wgpu::{BindGroup, Buffer, BufferSlice, BufferUsages};

use super::binding::kept;
use super::device::{Access, Resources};
use super::dispatch::Cached;
use super::layouts;
use super::transfer::Transfer;
use crate::checkpoint::{GuardState, ScalerPlace};
use crate::guard::{Scaler, Watched};
use crate::state::Task;
use crate::{Error, GuardConfig, LossScale, Result};

pub(super) struct Scale {
    settings: Watched,
    current: Memory,
    /// For a new setting, once the caller has asked for its scale.
    next: OnceLock<Memory>,
}

pub(super) struct Memory {
    pub buffer: Buffer,
    /// `buffer`, as the optimizers read it, and as the guard's kernels do beside their settings.
    pub verdict: BindGroup,
    pub settings: Cached,
    /// Whether the caller has been given the scale in it.
    shown: AtomicBool,
}

impl Memory {
    fn new(resources: &Resources, scaler: Scaler) -> Result<Self> {
        resources.caught(|| {
            let usage = BufferUsages::UNIFORM | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
            let buffer = resources.table(
                "fusestep guard",
                bytemuck::bytes_of(&layouts::Guard::from(scaler)),
                usage,
            )?;
            let verdict =
                resources.bind_group(&resources.layout([(0, Access::Read)]), [(0, buffer.slice(..))]);
            Ok(Self { buffer, verdict, settings: Cached::default(), shown: false.into() })
        })
    }
}

impl Scale {
    pub fn new(resources: &Resources, config: GuardConfig) -> Result<Self> {
        let settings = Watched::new(config)?;
        Ok(Self { settings, current: Memory::new(resources, Scaler::new(&config))?, next: OnceLock::new() })
    }

    pub fn config(&self) -> &GuardConfig {
        &self.settings.config
    }

    pub fn config_mut(&mut self) -> &mut GuardConfig {
        self.take_next();
        self.settings.edit()
    }

    pub fn current(&self) -> &Memory {
        &self.current
    }

    pub fn current_mut(&mut self) -> &mut Memory {
        &mut self.current
    }

    /// If the new buffer cannot be made, the next step says why.
    pub fn show(&self, resources: &Resources) -> BufferSlice<'_> {
        let next = self
            .settings
            .restart()
            .and_then(|scaler| kept(&self.next, || Memory::new(resources, scaler)).ok());
        let memory = next.unwrap_or(&self.current);
        memory.shown.store(true, Relaxed);
        memory.buffer.slice(..4)
    }

    /// Validates the settings, and lets a change of the loss scale's take effect.
    pub fn settle(&mut self, resources: &Resources) -> Result<()> {
        self.config().validate()?;
        self.take_next();
        if let Some(scaler) = self.settings.restart() {
            let next = Memory::new(resources, scaler)?;
            if self.current.shown.load(Relaxed) {
                return Err(Error::Setting(
                    "`loss_scale` has changed since `Guard::loss_scale` was called, so the loss may have had the old scale; \
                     call it again before the forward pass, and bind what it gives"
                        .into(),
                ));
            }
            self.current = next;
        }
        self.settings.followed = None;
        Ok(())
    }

    pub fn state<'a>(&'a mut self, resources: &'a Resources, queue: &'a wgpu::Queue) -> GuardState<'a> {
        self.take_next();
        let (restart, Watched { config, followed }) = (self.settings.restart(), &mut self.settings);
        let transfer = Transfer::new(resources, queue);
        GuardState::new(config, GpuScaler { buffer: &self.current.buffer, transfer, restart, followed })
    }

    fn take_next(&mut self) {
        if let Some(next) = self.next.take() {
            (self.current, self.settings.followed) = (next, None);
        }
    }
}

struct GpuScaler<'a> {
    buffer: &'a Buffer,
    transfer: Transfer<'a>,
    /// What a new setting has made of the scale, which the buffer does not show.
    restart: Option<Scaler>,
    followed: &'a mut Option<LossScale>,
}

impl ScalerPlace for GpuScaler<'_> {
    fn read(&mut self) -> Task<'_, Scaler> {
        Box::pin(async {
            let mut guard = layouts::Guard::default();
            self.transfer.read([self.buffer.slice(..)], 0, bytemuck::bytes_of_mut(&mut guard)).await?;
            Ok(self
                .restart
                .unwrap_or(Scaler { loss_scale: guard.loss_scale, clean_steps: guard.clean_steps }))
        })
    }

    fn write(&mut self, scaler: Scaler) -> Task<'_, ()> {
        Box::pin(async move {
            self.transfer
                .write([self.buffer.slice(..)], bytemuck::bytes_of(&layouts::Guard::from(scaler)))
                .await?;
            (self.restart, *self.followed) = (None, None);
            self.transfer.finish().await
        })
    }
}
