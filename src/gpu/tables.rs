use wgpu::{Buffer, BufferSlice, BufferUsages};

use super::device::{ALIGNMENT, Resources};
use crate::Result;

/// Many small tables, uploaded in as few buffers as hold them.
#[derive(Default)]
pub(super) struct Tables(Vec<Vec<u8>>);

pub(super) struct TableRange {
    page: usize,
    bytes: std::ops::Range<u64>,
}

impl Tables {
    pub fn add(&mut self, resources: &Resources, table: &[impl bytemuck::Pod]) -> TableRange {
        let table: &[u8] = bytemuck::cast_slice(table);
        if self.0.last().is_none_or(|page| (page.len() + table.len()) as u64 > resources.window) {
            self.0.push(Vec::new());
        }
        let page = self.0.len() - 1;
        let start = self.0[page].len();
        self.0[page].extend_from_slice(table);
        self.0[page].resize((start + table.len()).next_multiple_of(ALIGNMENT as usize), 0);
        TableRange { page, bytes: start as u64..(start + table.len()) as u64 }
    }

    pub fn upload(self, resources: &Resources) -> Result<Vec<Buffer>> {
        self.0.iter().map(|page| resources.table("fusestep jobs", page, BufferUsages::empty())).collect()
    }
}

impl TableRange {
    pub fn slice<'a>(&self, pages: &'a [Buffer]) -> BufferSlice<'a> {
        pages[self.page].slice(self.bytes.clone())
    }
}
